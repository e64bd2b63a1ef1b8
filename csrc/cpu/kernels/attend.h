// Attention with a streaming softmax. The query heads that share a KV head are the rows of one small matrix
// product, so each key and value is read once for all of them.
#pragma once

#include "cpu/kernels/float_product.h"
#include "cpu/kernels/rowwise.h"

namespace tlu {
namespace {

// Turns one row's scores of a block into weights, of which only [begin, end) are visible, and brings the
// row's earlier sums to the same peak.
inline void weigh(const AttentionTask& a, int row, int keys, int64_t begin, int64_t end) {
  float* scores = a.scores + row * kKeyBlock;
  const int padded = divide_up(keys, kLanes) * kLanes;
  if (a.softcap > 0) apply_softcap(scores, a.softcap, keys);
  for (int key = 0; key < least(begin, keys); ++key) scores[key] = -kInfinity;
  for (int key = most(least(end, keys), 0); key < padded; ++key) scores[key] = -kInfinity;

  Float peak = splat(a.peaks[row]), total = {};
  for (int key = 0; key < padded; key += kLanes) peak = larger(peak, load(scores + key));
  peak = reduce(peak, larger);
  for (int key = 0; key < padded; key += kLanes) {
    const Float weights = exponential(load(scores + key) - peak);
    store(scores + key, weights);
    total += weights;
  }
  if (peak[0] != a.peaks[row]) {
    const Float shrink = exponential(a.peaks[row] - peak);
    float* out = a.out + int64_t{row} * a.head_dim;
    for (int i = 0; i < a.head_dim; i += kLanes)
      store(out + i, load(out + i, a.head_dim - i) * shrink, a.head_dim - i);
    a.totals[row] *= shrink[0];
    a.peaks[row] = peak[0];
  }
  a.totals[row] += reduce(total, plus)[0];
}

void attend(const AttentionTask& a) {
  const int rows = a.tokens * a.heads;
  __builtin_memset(a.out, 0, sizeof(float) * rows * a.head_dim);
  for (int row = 0; row < rows; ++row) {
    a.peaks[row] = -__FLT_MAX__;  // Finite, so that a row that has seen nothing yet subtracts no infinities.
    a.totals[row] = 0;
  }

  const Matrix all_keys{a.keys, nullptr, a.format, a.end, a.head_dim};
  for (int64_t first = a.begin, keys; first < a.end; first += keys) {
    keys = least(kKeyBlock - (a.start + first) % kKeyBlock, a.end - first);
    for (int key = 0; key < keys; key += kStripRows) {
      multiply_floats({all_keys, first + key, int(least(kStripRows, keys - key)), rows, a.queries, a.head_dim,
                       nullptr, a.scores + key, kKeyBlock, false, a.panel},
                      a.streams);
    }
    for (int token = 0; token < a.tokens; ++token) {
      const int64_t end = a.first_slot + token + 1 - first;
      for (int head = 0; head < a.heads; ++head) weigh(a, token * a.heads + head, keys, end - a.window, end);
    }
    with_elements(a.format, a.values, [&](auto* values) {
      using Element = std::remove_const_t<std::remove_pointer_t<decltype(values)>>;
      mix<Element>({a.scores, kKeyBlock, rows, values + first * a.head_dim, a.head_dim, int(keys), a.head_dim,
                    a.out, a.head_dim, true, values + (first + keys) * a.head_dim,
                    int64_t{sizeof(Element)} * keys * a.head_dim});
    });
  }
}

}  // namespace
}  // namespace tlu
