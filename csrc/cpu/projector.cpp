#include "cpu/projector.h"

namespace tlu {
namespace {

// The most tokens in one task: enough to pay for widening a strip, and few enough to share 512 between
// threads.
constexpr int kTaskTokens = 256;
static_assert(2 * kTaskTokens * kStripRows * sizeof(float) <= sizeof(TaskScratch::results));

}  // namespace

void Input::quantize(const Kernels& kernels, int64_t token, int64_t first, int64_t count) const {
  if (!groups) return;
  kernels.quantize_activations(row(token) + first, count, groups_of(token) + first / kGroupColumns);
  for (int64_t column = first; terms == 2 && column < first + count; column += kGroupColumns) {
    const Group& rounded = groups_of(token)[column / kGroupColumns];
    const int size = std::min<int64_t>(kGroupColumns, first + count - column);
    float lost[kGroupColumns];
    for (int i = 0; i < size; ++i) lost[i] = row(token)[column + i] - rounded.scale * rounded.codes[i];
    kernels.quantize_activations(lost, size, groups_of(token, 1) + column / kGroupColumns);
  }
}

Projector::Projector(Processor processor, const std::vector<Span>& spans, const Input& input, int first,
                     int count)
    : processor_(processor),
      spans_(spans),
      input_(input),
      first_(first),
      tokens_(spans.back().first + spans.back().tokens),
      token_blocks_(ceiling_divide(tokens_, kTaskTokens)) {
  for (const Span& span : spans) {
    for (int linear = first; linear < first + count; ++linear)
      rank_ = std::max(rank_, span.linears[linear].b.columns);
  }
  if (rank_ == 0) return;

  thread_local Scratch<float> scratch;
  reduced_ = scratch.reserve(count * rank_ * tokens_);
  const int64_t blocks = token_blocks_;
  parallel_for(processor.threads, spans.size() * blocks * count, [&](int64_t task) {
    const Span& span = spans[task / count / blocks];
    const int64_t block = task / count % blocks;
    const int begin = span.tokens * block / blocks, end = span.tokens * (block + 1) / blocks;
    if (begin < end) reduce(first + task % count, span, span.first + begin, end - begin);
  });
}

void Projector::reduce(int linear, const Span& span, int first_token, int tokens) const {
  const Linear& layer = span.linears[linear];
  for (int64_t row = 0; row < layer.a.rows; row += kStripRows) {
    const int rows = std::min<int64_t>(kStripRows, layer.a.rows - row);
    processor_.kernels.multiply({layer.a, row, rows, tokens, input_.row(first_token), input_.width, nullptr,
                                 reduced(linear, first_token) + row, rank_, false, task_scratch().panel});
  }
  for (int token = first_token; token < first_token + tokens; ++token) {
    float* values = reduced(linear, token);
    for (int64_t i = 0; i < layer.a.rows; ++i) values[i] *= layer.scale;
    std::fill(values + layer.a.rows, values + layer.b.columns, 0.0f);
  }
}

Patch Projector::patch(int linear, int64_t index) const {
  const int64_t strips = ceiling_divide(rows(linear), kStripRows);
  const int64_t first_row = index % strips * kStripRows, block = index / strips;
  const int begin = tokens_ * block / token_blocks_, end = tokens_ * (block + 1) / token_blocks_;
  return {first_row, int(std::min<int64_t>(kStripRows, rows(linear) - first_row)), begin, end - begin};
}

void Projector::compute(int linear, const Patch& patch, float* out) const {
  const int last = patch.first_token + patch.tokens;
  int done = patch.first_token;
  for (size_t index = 0; index < spans_.size(); ++index) {
    const Matrix& weight = spans_[index].linears[linear].weight;
    if (index + 1 < spans_.size() && spans_[index + 1].linears[linear].weight.data == weight.data) continue;
    const int end = std::min(last, spans_[index].first + spans_[index].tokens);
    if (end <= done) continue;
    multiply(weight, patch, done, end - done, out);
    done = end;
  }
  for (const Span& span : spans_) {
    const int begin = std::max(span.first, patch.first_token), end = std::min(last, span.first + span.tokens);
    if (begin < end) finish(linear, span, patch, begin, end - begin, out);
  }
}

void Projector::multiply(const Matrix& weight, const Patch& patch, int first_token, int tokens,
                         float* out) const {
  TaskScratch& scratch = task_scratch();
  const Group* groups = weight.scales ? input_.groups_of(first_token) : nullptr;
  out += first_token * weight.rows + patch.first_row;
  if (!groups || input_.terms == 1) {
    return processor_.kernels.multiply({weight, patch.first_row, patch.rows, tokens, input_.row(first_token),
                                        input_.width, groups, out, weight.rows, false, scratch.panel});
  }
  // A token's two terms go through as two tokens, so the weights are still read once.
  const float* terms = scratch.results;
  processor_.kernels.multiply({weight, patch.first_row, patch.rows, 2 * tokens, nullptr, 0, groups,
                               scratch.results, kStripRows, false, nullptr});
  for (int token = 0; token < tokens; ++token, terms += 2 * kStripRows, out += weight.rows) {
    for (int row = 0; row < patch.rows; ++row) out[row] = terms[row] + terms[kStripRows + row];
  }
}

void Projector::finish(int linear, const Span& span, const Patch& patch, int first_token, int tokens,
                       float* out) const {
  const Linear& layer = span.linears[linear];
  const int64_t stride = layer.weight.rows;
  out += first_token * stride + patch.first_row;
  if (layer.b.data) {
    processor_.kernels.multiply({layer.b, patch.first_row, patch.rows, tokens, reduced(linear, first_token),
                                 rank_, nullptr, out, stride, true, task_scratch().panel});
  }
  for (int token = 0; token < tokens && (layer.gain || layer.bias); ++token, out += stride) {
    for (int row = 0; layer.gain && row < patch.rows; ++row) out[row] *= layer.gain[patch.first_row + row];
    for (int row = 0; layer.bias && row < patch.rows; ++row) out[row] += layer.bias[patch.first_row + row];
  }
}

void Projector::compute_all(std::initializer_list<float*> outputs) const {
  int64_t tasks = 0;
  for (size_t i = 0; i < outputs.size(); ++i) tasks += patches(first_ + i);
  parallel_for(processor_.threads, tasks, [&](int64_t task) {
    int linear = first_;
    while (task >= patches(linear)) task -= patches(linear++);
    compute(linear, patch(linear, task), outputs.begin()[linear - first_]);
  });
}

}  // namespace tlu
