// The tokens of one step, as each block sees them.
#pragma once

#include <map>
#include <vector>

#include "cpu/activations.h"
#include "cpu/projector.h"

namespace tlu {

// The segments' tokens are its rows, one segment after another. It stands at one block of one layer.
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

  void go_to(int layer, Residual Layer::* side) { layer_ = layer, side_ = side; }
  const Residual& residual(int segment) const { return segments[segment].decoder->layers[layer_].*side_; }
  const Cache& cache(int segment) const { return segments[segment].caches[layer_]; }
  // Sizes may be read from any segment's block. Its weights differ with its adapter.
  template <class Kind>
  const Kind& block(int segment = 0) const {
    return std::get<Kind>(residual(segment).block);
  }

  // Sends each segment's rows through the array of linear layers that linears_of(segment) points to.
  template <class Linears>
  std::vector<Route> routes(const Linears& linears_of) const {
    std::vector<Route> found(segments.size());
    for (size_t i = 0; i < found.size(); ++i) found[i] = {linears_of(i), first_token(i), segments[i].tokens};
    return found;
  }

  // Applies `norm` to `count` values. `out` may be `x`.
  void normalize(const Norm& norm, const float* x, int64_t count, float* out) const;

  // The tokens' cosines and sines, [tokens][2][pairs]. Layers with the same rope share them.
  const float* turns(const Rope& rope);

 private:
  std::vector<int> segment_of_, first_tokens_;
  std::map<std::pair<const float*, int>, std::vector<float>> turns_;
  int layer_ = 0;
  Residual Layer::* side_ = &Layer::mixer;
};

}  // namespace tlu
