#include "cpu/decoder.h"

#include <algorithm>

#include "cpu/attention.h"
#include "cpu/projector.h"

namespace tlu {
namespace {

// Work on one token takes less than a hand-over between threads, so tokens go in bunches.
template <class Body>
void for_each_token(Processor processor, int tokens, const Body& body) {
  constexpr int kBunch = 4;
  parallel_for(processor.threads, ceiling_divide(tokens, kBunch), [&](int64_t bunch) {
    for (int token = bunch * kBunch; token < std::min<int64_t>(tokens, (bunch + 1) * kBunch); ++token)
      body(token);
  });
}

// Room for one batch of activations.
class Buffer {
 public:
  Input reserve(int64_t tokens, int64_t width, bool quantized = false) {
    return {values_.reserve(tokens * width),
            quantized ? groups_.reserve(tokens * ceiling_divide(width, kGroupColumns)) : nullptr, width};
  }

 private:
  Scratch<float> values_;
  Scratch<Group> groups_;
};

// Each calling thread keeps its own, so that steps after the first touch no new memory.
struct Workspace {
  Buffer normed, queries, keys, values, attended, gates, ups, update;
};

Workspace& workspace() {
  thread_local Workspace buffers;
  return buffers;
}

class Step {
 public:
  Step(Processor processor, const Architecture& architecture, const std::vector<Segment>& segments,
       float* hidden)
      : processor_(processor),
        architecture_(architecture),
        segments_(segments),
        places_(list_places(segments)),
        tokens_(places_.size()),
        hidden_{hidden, nullptr, architecture.hidden},
        attention_(processor, architecture, segments, places_) {}

  void run(float* trace) {
    for (layer_ = 0; layer_ < segments_[0].cache.layers; ++layer_) {
      spans_.clear();
      int first = 0;
      for (const Segment& segment : segments_) {
        spans_.push_back({segment.layers[layer_].linears, first, segment.tokens});
        first += segment.tokens;
      }
      add(kOutput, attend(normalize(kBeforeAttention, kQuery, 3)), kAfterAttention);
      add(kDown, expand(normalize(kBeforeMlp, kGate, 2)), kAfterMlp);
      if (trace) trace = std::copy(hidden_.row(0), hidden_.row(tokens_), trace);
    }
  }

 private:
  static std::vector<Place> list_places(const std::vector<Segment>& segments) {
    std::vector<Place> places;
    for (size_t segment = 0; segment < segments.size(); ++segment) {
      for (int index = 0; index < segments[segment].tokens; ++index) places.push_back({int(segment), index});
    }
    return places;
  }

  const float* gains(int token, Norm norm) const {
    return segments_[places_[token].segment].layers[layer_].norms[norm];
  }

  // Room for the input of `count` projections from `first`.
  Input input_of(Buffer& buffer, Projection first, int count) const {
    bool quantized = false;
    for (const Span& span : spans_) {
      for (int linear = first; linear < first + count; ++linear)
        quantized |= bool(span.linears[linear].weight.scales);
    }
    return buffer.reserve(tokens_, spans_[0].linears[first].weight.columns, quantized);
  }

  Input output_of(Buffer& buffer, Projection projection) const {
    return buffer.reserve(tokens_, spans_[0].linears[projection].weight.rows);
  }

  Input normalize(Norm norm, Projection first, int count) const {
    const Input x = input_of(buffers_.normed, first, count);
    for_each_token(processor_, tokens_, [&](int token) {
      processor_.kernels.normalize(hidden_.row(token), gains(token, norm), architecture_.epsilon, x.width,
                                   x.row(token));
      x.quantize(processor_.kernels, token, 0, x.width);
    });
    return x;
  }

  Input attend(const Input& x) {
    const Input queries = output_of(buffers_.queries, kQuery), keys = output_of(buffers_.keys, kKey),
                values = output_of(buffers_.values, kValue),
                attended = input_of(buffers_.attended, kOutput, 1);
    Projector(processor_, spans_, x, kQuery, 3).compute_all({queries.values, keys.values, values.values});
    attention_.plan(layer_);
    for_each_token(processor_, tokens_, [&](int token) {
      attention_.prepare(token, queries.row(token), keys.row(token), values.row(token));
    });
    attention_.run();
    for_each_token(processor_, tokens_, [&](int token) {
      attention_.gather(token, attended.row(token));
      attended.quantize(processor_.kernels, token, 0, attended.width);
    });
    return attended;
  }

  // activation(gate x) * up x. A task does the same patch of both, and finishes it while it is in cache.
  Input expand(const Input& x) const {
    const Input gates = input_of(buffers_.gates, kDown, 1), ups = output_of(buffers_.ups, kUp);
    const Projector projector(processor_, spans_, x, kGate, 2);
    parallel_for(processor_.threads, projector.patches(kGate), [&](int64_t index) {
      const Patch patch = projector.patch(kGate, index);
      projector.compute(kGate, patch, gates.values);
      projector.compute(kUp, patch, ups.values);
      for (int token = patch.first_token; token < patch.first_token + patch.tokens; ++token) {
        processor_.kernels.activate(architecture_.activation, gates.row(token) + patch.first_row,
                                    ups.row(token) + patch.first_row, patch.rows);
        gates.quantize(processor_.kernels, token, patch.first_row, patch.rows);
      }
    });
    return gates;
  }

  // hidden += norm(projection x), without the norm where the family has none.
  void add(Projection projection, const Input& x, Norm norm) const {
    const Input update = output_of(buffers_.update, projection);
    Projector(processor_, spans_, x, projection, 1).compute_all({update.values});
    for_each_token(processor_, tokens_, [&](int token) {
      float *from = update.row(token), *to = hidden_.row(token);
      const float* gain = gains(token, norm);
      if (gain) processor_.kernels.normalize(from, gain, architecture_.epsilon, update.width, from);
      for (int64_t i = 0; i < update.width; ++i) to[i] += from[i];
    });
  }

  Processor processor_;
  const Architecture& architecture_;
  const std::vector<Segment>& segments_;
  Workspace& buffers_ = workspace();
  const std::vector<Place> places_;
  const int tokens_;
  const Input hidden_;
  AttentionStage attention_;
  int layer_ = 0;
  std::vector<Span> spans_;
};

}  // namespace

void run_layers(Processor processor, const Architecture& architecture, const std::vector<Segment>& segments,
                float* hidden, float* trace) {
  Step(processor, architecture, segments, hidden).run(trace);
}

void run_head(Processor processor, const Architecture& architecture, const std::vector<HeadSegment>& segments,
              const float* hidden, float* logits) {
  std::vector<Span> spans;
  std::vector<const float*> gains;
  bool quantized = false;
  for (const auto& [head, tokens] : segments) {
    spans.push_back({&head->linear, int(gains.size()), tokens});
    gains.insert(gains.end(), tokens, head->norm);
    quantized |= bool(head->linear.weight.scales);
  }
  const Kernels& kernels = processor.kernels;
  const Input x = workspace().normed.reserve(gains.size(), architecture.hidden, quantized);
  for_each_token(processor, gains.size(), [&](int token) {
    kernels.normalize(hidden + token * x.width, gains[token], architecture.epsilon, x.width, x.row(token));
    x.quantize(kernels, token, 0, x.width);
  });
  const Projector projector(processor, spans, x, 0, 1);
  projector.compute_all({logits});
  if (architecture.logit_softcap == 0) return;
  for_each_token(processor, gains.size(), [&](int token) {
    kernels.soften(logits + token * projector.rows(0), architecture.logit_softcap, projector.rows(0));
  });
}

}  // namespace tlu
