// The tokens of one step, as each block sees them.
#pragma once

#include <map>
#include <vector>

#include "cpu/activations.h"
#include "cpu/projector.h"

namespace tlu {

// The segments' tokens are its rows, one segment after another. Blocks run the branch that is selected.
class Batch {
 public:
  Batch(Processor processor, const std::vector<Segment>& segments);

  const Processor processor;
  const std::vector<Segment>& segments;

  int tokens() const { return segment_of_.size(); }
  int segment_of(int token) const { return segment_of_[token]; }
  int first_token(int segment) const { return first_tokens_[segment]; }
  int64_t position(int token) const {
    return segments[segment_of(token)].position + token - first_token(segment_of(token));
  }

  bool is_last(int token) const {
    return token + 1 == tokens() || segment_of(token + 1) != segment_of(token);
  }

  // Selects a branch of a layer or, with `inner`, one of those in that branch's Parallel block.
  void select(int layer, int branch, int inner = -1);
  const Branch& branch(int segment) const { return *branches_[segment]; }
  // Sizes may be read from any segment's block. Its weights differ with its adapter.
  template <class Kind>
  const Kind& block(int segment = 0) const {
    return std::get<Kind>(branch(segment).block);
  }

  const State& state(int segment) const { return segments[segment].states[layer_]; }
  const float* state_before(int segment) const { return snapshot(segment, segments[segment].source); }
  float* state_after(int segment) const { return snapshot(segment, segments[segment].target); }
  const float* per_layer_input(int token) const;

  // Sends each segment's rows through the array of linear layers that linears_of(segment) points to.
  template <class Linears>
  std::vector<Route> routes(const Linears& linears_of) const {
    std::vector<Route> routes(segments.size());
    for (size_t i = 0; i < routes.size(); ++i)
      routes[i] = {linears_of(i), first_token(i), segments[i].tokens};
    return joined(std::move(routes));
  }

  // Applies `norm` to `count` values. `out` may be `x`.
  void normalize(const Norm& norm, const float* x, int64_t count, float* out) const;

  // Each token's row of `x` through norm_of(its segment), in `buffer`, as floats and in these forms.
  template <class NormOf>
  Activations normalized(const float* x, const NormOf& norm_of, Forms forms, Buffer& buffer,
                         int terms = 1) const {
    const Activations out =
        buffer.reserve(tokens(), segments[0].decoder->hidden(), forms.with_floats(), terms);
    prefetch_floats(norm_of(0).gains, out.width);
    prefetch_floats(out.input_scales, out.width);
    for_each_token(processor, tokens(), [&](int token) {
      normalize(norm_of(segment_of(token)), x + token * out.width, out.width, out.row(token));
      out.quantize(processor.kernels, token);
    });
    return out;
  }

  // The tokens' cosines and sines, [tokens][2][pairs]. Layers with the same rope share them.
  const float* rotary(const Rope& rope);

 private:
  float* snapshot(int segment, int slot) const {
    return static_cast<float*>(state(segment).data) + slot * state(segment).size;
  }

  std::vector<int> segment_of_, first_tokens_;
  std::map<std::pair<const float*, int>, std::vector<float>> rotary_;
  int layer_ = 0;
  std::vector<const Branch*> branches_;  // each segment's own
};

}  // namespace tlu
