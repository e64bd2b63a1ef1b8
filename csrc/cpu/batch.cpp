#include "cpu/batch.h"

#include <cmath>

namespace tlu {

void Rope::write_row(int64_t position, float* row) const {
  for (int i = 0; i < pairs; ++i) {
    const float angle = float(position) * frequencies[i];
    row[i] = std::cos(angle) * amplitude;
    row[pairs + i] = std::sin(angle) * amplitude;
  }
}

Batch::Batch(Processor processor, const std::vector<Segment>& segments)
    : processor(processor), segments(segments), branches_(segments.size()) {
  for (const Segment& segment : segments) {
    first_tokens_.push_back(tokens());
    segment_of_.insert(segment_of_.end(), segment.tokens, first_tokens_.size() - 1);
  }
}

void Batch::select(int layer, int branch, int inner) {
  layer_ = layer;
  for (size_t i = 0; i < segments.size(); ++i) {
    const Branch& outer = segments[i].decoder->layers[layer].branches[branch];
    branches_[i] = inner < 0 ? &outer : &std::get<Parallel>(outer.block).branches[inner];
  }
}

const float* Batch::per_layer_input(int token) const {
  const Segment& segment = segments[segment_of(token)];
  const int64_t index = token - first_token(segment_of(token));
  return segment.per_layer +
         (index * segment.decoder->layers.size() + layer_) * segment.decoder->per_layer_size;
}

void Batch::normalize(const Norm& norm, const float* x, int64_t count, float* out) const {
  if (!norm.gains && x != out) std::copy_n(x, count, out);
  for (int64_t i = 0; norm.gains && i < count; i += norm.size) {
    processor.kernels.normalize(x + i, norm.gains, segments[0].decoder->epsilon, norm.size, out + i);
  }
}

const float* Batch::rotary(const Rope& rope) {
  std::vector<float>& values = rotary_[{rope.frequencies, rope.pairs}];
  if (!values.empty()) return values.data();
  values.resize(int64_t{tokens()} * 2 * rope.pairs);
  for_each_token(processor, tokens(), [&](int token) {
    rope.write_row(position(token), values.data() + int64_t{token} * 2 * rope.pairs);
  });
  return values.data();
}

}  // namespace tlu
