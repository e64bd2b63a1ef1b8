#include "cpu/decoder.h"

#include <cstring>

#include "cpu/blocks.h"

namespace tlu {
namespace {

Buffer& input_buffer() {
  thread_local Buffer buffer;
  return buffer;
}

void multiply_by(float scale, float* x, int64_t size) {
  if (scale == 1) return;
  for (int64_t i = 0; i < size; ++i) x[i] *= scale;
}

// The input of the block that the batch stands at.
Activations block_input(const Batch& batch, const float* hidden) {
  Forms forms;
  for (size_t segment = 0; segment < batch.segments.size(); ++segment)
    forms.groups |= batch.residual(segment).quantized;
  const Activations x = input_buffer().reserve(batch.tokens(), batch.segments[0].decoder->hidden(), forms);
  for_each_token(batch.processor, batch.tokens(), [&](int token) {
    batch.normalize(batch.residual(batch.segment_of(token)).before, hidden + token * x.width, x.width,
                    x.row(token));
    x.quantize(batch.processor.kernels, token);
  });
  return x;
}

void run_residual(Batch& batch, float* hidden) {
  thread_local Buffer buffer;
  const Activations x = block_input(batch, hidden), update = buffer.reserve(batch.tokens(), x.width);
  const Block& block = batch.residual(0).block;
  if (std::holds_alternative<Attention>(block)) run_attention(batch, x, update.values);
  if (std::holds_alternative<Dense>(block)) run_dense(batch, x, update.values);
  if (std::holds_alternative<Experts>(block)) run_experts(batch, x, update.values);
  for_each_token(batch.processor, batch.tokens(), [&](int token) {
    const Residual& own = batch.residual(batch.segment_of(token));
    batch.normalize(own.after, update.row(token), x.width, update.row(token));
    batch.processor.kernels.add_scaled(update.row(token), own.scale, x.width, hidden + token * x.width);
  });
}

void run_layer(Batch& batch, int layer, float* hidden) {
  for (Residual Layer::* side : {&Layer::mixer, &Layer::feed_forward}) {
    batch.go_to(layer, side);
    run_residual(batch, hidden);
  }
}

}  // namespace

void embed(const Kernels& kernels, const Decoder& decoder, const int64_t* ids, int64_t count, float* hidden) {
  for (int64_t token = 0; token < count; ++token, hidden += decoder.hidden()) {
    kernels.widen_row(decoder.embedding, ids[token], hidden);
    multiply_by(decoder.embedding_scale, hidden, decoder.hidden());
  }
}

void run_layers(Processor processor, const std::vector<Segment>& segments, Outputs outputs, float* hidden) {
  Batch batch(processor, segments);
  const int last = segments[0].decoder->layers.size() - 1;
  for (int layer = 0; layer < last; ++layer) run_layer(batch, layer, hidden);
  const bool all_are_last = batch.tokens() == int(segments.size());
  if (outputs == Outputs::kAll || (outputs == Outputs::kLastOfEachSegment && all_are_last))
    return run_layer(batch, last, hidden);

  batch.go_to(last, &Layer::mixer);
  cache_keys_and_values(batch, block_input(batch, hidden));
  if (outputs == Outputs::kNone) return;
  const int64_t width = segments[0].decoder->hidden();
  for (size_t i = 0; i < segments.size(); ++i) {
    const int token = batch.first_token(i) + segments[i].tokens - 1;
    std::memmove(hidden + i * width, hidden + token * width, width * sizeof(float));
  }
  const std::vector<Segment> ends = last_tokens(segments);
  Batch rest(processor, ends);
  run_layer(rest, last, hidden);
}

void run_head(Processor processor, const std::vector<Segment>& segments, const float* hidden, float* logits) {
  const Batch batch(processor, segments);
  const Decoder& decoder = *segments[0].decoder;
  const auto routes = batch.routes([&](int segment) { return &segments[segment].decoder->head; });
  // Rounding here reaches the logits whole, and with one term would be a quarter of int8's error.
  const Forms forms{true, forms_read(routes, 0).groups};
  const Activations x = input_buffer().reserve(batch.tokens(), decoder.hidden(), forms, 2);
  for_each_token(processor, batch.tokens(), [&](int token) {
    batch.normalize(segments[batch.segment_of(token)].decoder->norm, hidden + token * x.width, x.width,
                    x.row(token));
    x.quantize(processor.kernels, token);
  });
  Projector(processor, routes, x, 0).compute_all({logits});
  if (decoder.logit_scale == 1 && decoder.logit_softcap == 0) return;
  const int64_t vocabulary = decoder.head.weight.rows;
  for_each_token(processor, batch.tokens(), [&](int token) {
    float* row = logits + token * vocabulary;
    multiply_by(decoder.logit_scale, row, vocabulary);
    if (decoder.logit_softcap != 0) processor.kernels.soften(row, decoder.logit_softcap, vocabulary);
  });
}

std::vector<Segment> last_tokens(std::vector<Segment> segments) {
  for (Segment& segment : segments) {
    segment.position += segment.tokens - 1;
    segment.tokens = 1;
  }
  return segments;
}

}  // namespace tlu
