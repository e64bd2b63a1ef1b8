#include "cpu/causal_attention.h"

#include <cmath>

#include "cpu/activations.h"

namespace tlu {

static_assert(2 * kMaxHeadDim * kStripRows * sizeof(float) <= sizeof(TaskScratch::results));

void attend_causally(Processor processor, const CausalAttention& a) {
  constexpr int kTaskRows = 128;  // Their scores should stay in cache.
  static_assert(kTaskRows <= kMaxHeads, "A task has a total for each row.");
  const int task_tokens = std::max(kTaskRows / a.heads, 1);
  const int64_t blocks = divide_up(a.tokens, task_tokens);
  parallel_for(processor.threads, a.kv_heads * blocks, [&](int64_t task, TaskScratch& scratch) {
    const int64_t kv_head = task / blocks, first = task % blocks * task_tokens;
    const int64_t first_row = kv_head * a.rows() + first * a.heads,
                  first_entry = kv_head * a.tokens * a.head_dim;
    const int tokens = std::min<int64_t>(task_tokens, a.tokens - first);
    float *out = a.out + first_row * a.head_dim, *peaks = a.log_totals + first_row, totals[kMaxHeads];
    processor.kernels.attend({
        .queries = a.queries + first_row * a.head_dim,
        .tokens = tokens,
        .heads = a.heads,
        .head_dim = a.head_dim,
        .keys = a.keys + first_entry,
        .values = a.values + first_entry,
        .format = Format::kFloat32,
        .first_slot = first,
        .window = a.window,
        .begin = std::max<int64_t>(first + 1 - a.window, 0),
        .end = first + tokens,
        .softcap = a.softcap,
        .out = out,
        .peaks = peaks,
        .totals = totals,
        .scores = scratch.results,
        .panel = scratch.panel,
    });
    for (int row = 0; row < tokens * a.heads; ++row) {
      multiply_by(1 / totals[row], a.head_dim, out + row * a.head_dim);
      peaks[row] += std::log(totals[row]);
    }
  });
}

void attend_causally_backward(Processor processor, const CausalAttention& a,
                              const AttentionGradients& gradients) {
  const int64_t entries = int64_t{a.tokens} * a.head_dim;
  parallel_for(processor.threads, gradients.parts * a.kv_heads, [&](int64_t task, TaskScratch& scratch) {
    const int64_t part = task / a.kv_heads, kv_head = task % a.kv_heads;
    float *key_gradients = gradients.keys + task * entries,
          *value_gradients = gradients.values + task * entries;
    std::fill_n(key_gradients, entries, 0.0f);
    std::fill_n(value_gradients, entries, 0.0f);
    // Later rows see more keys, so the parts take strips in turn.
    for (int64_t first_row = part * kStripRows; first_row < a.rows();
         first_row += gradients.parts * kStripRows) {
      const int64_t row = kv_head * a.rows() + first_row, offset = row * a.head_dim;
      processor.kernels.attend_backward({
          .queries = a.queries + offset,
          .out = a.out + offset,
          .out_gradients = gradients.out + offset,
          .log_totals = a.log_totals + row,
          .first_row = first_row,
          .rows = int(std::min<int64_t>(kStripRows, a.rows() - first_row)),
          .heads = a.heads,
          .head_dim = a.head_dim,
          .keys = a.keys + kv_head * entries,
          .values = a.values + kv_head * entries,
          .window = a.window,
          .softcap = a.softcap,
          .query_gradients = gradients.queries + offset,
          .key_gradients = key_gradients,
          .value_gradients = value_gradients,
          .columns = scratch.results,
          .panel = scratch.panel,
      });
    }
  });
}

}  // namespace tlu
