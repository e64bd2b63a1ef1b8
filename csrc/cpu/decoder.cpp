#include "cpu/decoder.h"

#include <cstring>

#include "cpu/blocks.h"
#include "cpu/deferred.h"

namespace tlu {
namespace {

Buffer& input_buffer() {
  thread_local Buffer buffer;
  return buffer;
}

// The input of the selected branch's block.
Activations block_input(const Batch& batch, const float* x, Buffer& buffer) {
  Forms forms;  // An adapter may have replaced quantised matrices by floats.
  for (size_t segment = 0; segment < batch.segments.size() && !forms.groups; ++segment)
    forms = batch.branch(segment).input;
  return batch.normalized(x, [&](int segment) { return batch.branch(segment).before; }, forms, buffer);
}

// Adds to `sum` what a branch of a layer makes of `x`, or with `inner`, one of that branch's parallel ones.
void add_branch(Batch& batch, int layer, int branch, int inner, const float* x, float* sum) {
  thread_local Buffer inner_input, updates[2];
  batch.select(layer, branch, inner);
  const Activations input = block_input(batch, x, inner < 0 ? input_buffer() : inner_input);
  const Activations update = updates[inner >= 0].reserve(batch.tokens(), input.width);
  const Block& block = batch.branch(0).block;
  static_assert(std::variant_size_v<Block> == 7, "Each kind of block needs its line below.");
  if (std::holds_alternative<Attention>(block)) run_attention(batch, input, update.values);
  if (std::holds_alternative<Convolution>(block)) run_convolution(batch, input, update.values);
  if (std::holds_alternative<DeltaRule>(block)) run_delta_rule(batch, input, update.values);
  if (std::holds_alternative<Dense>(block)) run_dense(batch, input, update.values);
  if (std::holds_alternative<Experts>(block)) run_experts(batch, input, update.values);
  if (std::holds_alternative<PerLayerGate>(block)) run_per_layer_gate(batch, input, update.values);
  if (const Parallel* parallel = std::get_if<Parallel>(&block)) {
    std::fill(update.row(0), update.row(batch.tokens()), 0.0f);
    for (size_t i = 0; i < parallel->branches.size(); ++i)
      add_branch(batch, layer, branch, i, input.values, update.values);
    batch.select(layer, branch);
  }
  for_each_token(batch.processor, batch.tokens(), [&](int token) {
    const Branch& adapted = batch.branch(batch.segment_of(token));
    batch.normalize(adapted.after, update.row(token), update.width, update.row(token));
    batch.processor.kernels.add_scaled(update.row(token), adapted.scale, update.width,
                                       sum + token * update.width);
  });
}

void run_layer(Batch& batch, int index, float* hidden, size_t first_branch = 0) {
  const Decoder& decoder = *batch.segments[0].decoder;
  const Layer& layer = decoder.layers[index];
  for (size_t branch = first_branch; branch < layer.branches.size(); ++branch)
    add_branch(batch, index, branch, -1, hidden, hidden);
  multiply_by(layer.scale, batch.tokens() * decoder.hidden(), hidden);
}

bool borrows(const Layer& layer) {
  const Attention* attention = std::get_if<Attention>(&layer.branches[0].block);
  return attention && attention->borrows();
}

}  // namespace

void embed(const Kernels& kernels, const Decoder& decoder, const int64_t* ids, int64_t count, float* hidden) {
  parallel_for(1, count, [&](int64_t token, TaskScratch& scratch) {
    const auto [table, row] = readable(kernels, decoder.embedding, ids[token], 1, scratch);
    kernels.widen_row(table, row, hidden + token * decoder.hidden());
    multiply_by(decoder.embedding_scale, decoder.hidden(), hidden + token * decoder.hidden());
  });
}

void run_layers(Processor processor, const std::vector<Segment>& segments, Outputs outputs, float* hidden) {
  Batch batch(processor, segments);
  const std::vector<Layer>& layers = segments[0].decoder->layers;
  const int count = layers.size();
  if (outputs == Outputs::kAll ||
      (outputs == Outputs::kLastOfEachSegment && batch.tokens() == int(segments.size()))) {
    for (int layer = 0; layer < count; ++layer) run_layer(batch, layer, hidden);
    return;
  }

  // All tokens go as far as the last mixer that has a state of its own.
  int last = count - 1;
  while (last > 0 && borrows(layers[last])) --last;
  for (int layer = 0; layer < last; ++layer) run_layer(batch, layer, hidden);
  const bool attends = std::holds_alternative<Attention>(layers[last].branches[0].block);
  batch.select(last, 0);
  attends ? cache_keys_and_values(batch, block_input(batch, hidden, input_buffer()))
          : add_branch(batch, last, 0, -1, hidden, hidden);
  if (outputs == Outputs::kNone) return;

  const int64_t width = segments[0].decoder->hidden();
  for (size_t i = 0; i < segments.size(); ++i) {
    const int token = batch.first_token(i) + segments[i].tokens - 1;
    std::memmove(hidden + i * width, hidden + token * width, width * sizeof(float));
  }
  const std::vector<Segment> ends = last_tokens(segments);
  Batch rest(processor, ends);
  for (int layer = last; layer < count; ++layer)
    run_layer(rest, layer, hidden, layer == last && !attends ? 1 : 0);
}

void run_head(Processor processor, const std::vector<Segment>& segments, const float* hidden, float* logits) {
  const Batch batch(processor, segments);
  const Decoder& decoder = *segments[0].decoder;
  const auto routes = batch.routes([&](int segment) { return &segments[segment].decoder->head; });
  // Rounding here reaches the logits whole, and with one term would be a quarter of int8's error.
  const auto norm_of = [&](int segment) { return segments[segment].decoder->norm; };
  const Activations x = batch.normalized(hidden, norm_of, forms_read(routes, 0), input_buffer(), 2);
  Projector(processor, routes, x, 0).compute_all({logits});
  if (decoder.logit_scale == 1 && decoder.logit_softcap == 0) return;
  const int64_t vocabulary = decoder.head.weight.rows;
  for_each_token(processor, batch.tokens(), [&](int token) {
    float* row = logits + token * vocabulary;
    multiply_by(decoder.logit_scale, vocabulary, row);
    if (decoder.logit_softcap != 0) processor.kernels.apply_softcap(row, decoder.logit_softcap, vocabulary);
  });
}

std::vector<Segment> last_tokens(std::vector<Segment> segments) {
  for (Segment& segment : segments) {
    segment.position += segment.tokens - 1;
    if (segment.per_layer)
      segment.per_layer +=
          (segment.tokens - 1) * segment.decoder->layers.size() * segment.decoder->per_layer_size;
    segment.tokens = 1;
  }
  return segments;
}

}  // namespace tlu
