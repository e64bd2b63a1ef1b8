#include "cpu/decoder.h"

#include <algorithm>
#include <cstring>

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
  Input reserve(int64_t tokens, int64_t width, bool quantized = false, int terms = 1) {
    const int64_t groups = tokens * terms * ceiling_divide(width, kGroupColumns);
    return {values_.reserve(tokens * width), quantized ? groups_.reserve(groups) : nullptr, width, terms};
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

  // Puts a layer's keys and values in the caches.
  void begin(int layer) {
    layer_ = layer;
    spans_.clear();
    int first = 0;
    for (const Segment& segment : segments_) {
      spans_.push_back({segment.layers[layer].linears, first, segment.tokens});
      first += segment.tokens;
    }
    remember(normalize(kBeforeAttention, kQuery, 3));
  }

  // Runs the rest of that layer.
  void finish() {
    add(kOutput, attend(), kAfterAttention);
    add(kDown, expand(normalize(kBeforeMlp, kGate, 2)), kAfterMlp);
  }

  int tokens() const { return tokens_; }
  float* copy_hidden(float* to) const { return std::copy(hidden_.row(0), hidden_.row(tokens_), to); }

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

  void remember(const Input& x) {
    const Input queries = output_of(buffers_.queries, kQuery), keys = output_of(buffers_.keys, kKey),
                values = output_of(buffers_.values, kValue);
    Projector(processor_, spans_, x, kQuery, 3).compute_all({queries.values, keys.values, values.values});
    attention_.plan(layer_);
    for_each_token(processor_, tokens_, [&](int token) {
      attention_.prepare(token, queries.row(token), keys.row(token), values.row(token));
    });
  }

  Input attend() const {
    const Input attended = input_of(buffers_.attended, kOutput, 1);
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
  Step step(processor, architecture, segments, hidden);
  for (int layer = 0; layer < segments[0].cache.layers; ++layer) {
    step.begin(layer);
    step.finish();
    if (trace) trace = step.copy_hidden(trace);
  }
}

void run_layers_for_last(Processor processor, const Architecture& architecture,
                         const std::vector<Segment>& segments, float* hidden) {
  const int last_layer = segments[0].cache.layers - 1;
  Step step(processor, architecture, segments, hidden);
  for (int layer = 0; layer < last_layer; ++layer) {
    step.begin(layer);
    step.finish();
  }
  if (step.tokens() > int(segments.size())) step.begin(last_layer);

  std::vector<Segment> ends = segments;
  int64_t row = -1;
  for (size_t i = 0; i < ends.size(); ++i) {
    row += ends[i].tokens;
    std::memmove(hidden + i * architecture.hidden, hidden + row * architecture.hidden,
                 architecture.hidden * sizeof(float));
    ends[i].slot += ends[i].tokens - 1;
    ends[i].position += ends[i].tokens - 1;
    ends[i].tokens = 1;
  }
  Step end(processor, architecture, ends, hidden);
  end.begin(last_layer);
  end.finish();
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
  // Rounding here reaches the logits whole, and with one term would be a quarter of int8's error.
  const Input x = workspace().normed.reserve(gains.size(), architecture.hidden, quantized, 2);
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
