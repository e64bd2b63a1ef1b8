// Attention with a streaming softmax. The query heads that share a KV head are the rows of one small matrix
// product, so each key and value is read once for all of them.
#pragma once

#include "cpu/kernels/float_product.h"
#include "cpu/kernels/int8_block.h"
#include "cpu/kernels/rowwise.h"

namespace tlu {
namespace {

// `count` float keys and values, from slot `first` on.
struct FloatBlock {
  const AttentionTask& a;
  int64_t first;
  int count;

  static Float weight_of(Float x) { return exponential(x); }

  void score() const {
    const Matrix keys{a.keys, nullptr, a.format, a.end, a.head_dim};
    for (int key = 0; key < count; key += kStripRows) {
      multiply_floats({keys, first + key, int(least(kStripRows, count - key)), a.tokens * a.heads, a.queries,
                       a.head_dim, nullptr, a.scores + key, kKeyBlock, false, a.panel,
                       a.streams || a.tokens * a.heads <= kFewTokens});
    }
  }

  void add_values() const {
    with_elements(a.format, a.values, [&](auto* values) {
      using Element = std::remove_const_t<std::remove_pointer_t<decltype(values)>>;
      mix<Element>({a.scores, kKeyBlock, a.tokens * a.heads, values + first * a.head_dim, a.head_dim, count,
                    a.head_dim, a.out, a.head_dim, true, values + (first + count) * a.head_dim,
                    int64_t{sizeof(Element)} * count * a.head_dim});
    });
  }
};

inline void hide(float* scores, int64_t begin, int64_t end) {
  for (int64_t key = most(begin, 0); key < least(end, kKeyBlock); ++key) scores[key] = -kInfinity;
}

// Raises a row's peak to that of its scores, and brings its earlier sums to the same peak.
inline void raise_peak(const AttentionTask& a, int row) {
  const float* scores = a.scores + row * kKeyBlock;
  Float peak = splat(a.peaks[row]);
  UNROLLED_FOR (int key = 0; key < kKeyBlock; key += kLanes) peak = larger(peak, load(scores + key));
  peak = reduce(peak, larger);
  if (peak[0] == a.peaks[row]) return;
  const Float shrink = exponential(a.peaks[row] - peak);
  float* out = a.out + int64_t{row} * a.head_dim;
  for (int i = 0; i < a.head_dim; i += kLanes)
    store(out + i, load(out + i, a.head_dim - i) * shrink, a.head_dim - i);
  a.totals[row] *= shrink[0];
  a.peaks[row] = peak[0];
}

// Turns the scores of `count` keys from slot `first` on into weights. A token's peaks are found first, so
// that no row's exponentials wait for its peak. Its rows are then still in the nearest cache.
template <class Block>
void weigh(const AttentionTask& a, int64_t first, int count) {
  for (int token = 0; token < a.tokens; ++token) {
    const int64_t end = a.first_slot + token + 1 - first, seen = least(end, count);
    for (int row = token * a.heads; row < (token + 1) * a.heads; ++row) {
      float* scores = a.scores + row * kKeyBlock;
      if (a.softcap > 0) apply_softcap(scores, a.softcap, count);
      hide(scores, 0, end - a.window);
      hide(scores, seen, kKeyBlock);
      raise_peak(a, row);
    }
    for (int row = token * a.heads; row < (token + 1) * a.heads; ++row) {
      float* scores = a.scores + row * kKeyBlock;
      const Float peak = splat(a.peaks[row]);
      Float total = {};
      for (int key = 0; key < kKeyBlock; key += kLanes) {
        const Float weights = key < seen ? Block::weight_of(load(scores + key) - peak) : Float{};
        store(scores + key, weights);
        total += weights;
      }
      a.totals[row] += reduce(total, plus)[0];
    }
  }
}

template <class Block>
void attend_by_blocks(const AttentionTask& a) {
  for (int64_t first = a.begin; first < a.end;) {
    const int count = least(kKeyBlock - (a.start + first) % kKeyBlock, a.end - first);
    Block block{a, first, count};
    block.score();
    weigh<Block>(a, first, count);
    block.add_values();
    first += count;
  }
}

void attend(const AttentionTask& a) {
  const int rows = a.tokens * a.heads;
  __builtin_memset(a.out, 0, sizeof(float) * rows * a.head_dim);
  for (int row = 0; row < rows; ++row) {
    a.peaks[row] = -__FLT_MAX__;  // Finite, so that a row that has seen nothing yet subtracts no infinities.
    a.totals[row] = 0;
  }
  if (a.format == Format::kInt8) return attend_by_blocks<Int8Block>(a);
  attend_by_blocks<FloatBlock>(a);
}

}  // namespace
}  // namespace tlu
