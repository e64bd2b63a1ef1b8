// Products of int8 and int4 matrices with int8 activations. Each lane is one row, and every tile adds up a
// row's groups in the same order, so a token's result is the same to the bit in any batch.
#pragma once

#include "cpu/kernels/float_product.h"

namespace tlu {
namespace {

// Where a row's first codes and first scale are. Those of the rows after it in its block follow them.
struct QuantizedRow {
  int64_t code;
  int64_t scale;
};

inline QuantizedRow locate(int64_t row, int64_t groups, int bits) {
  const int64_t first_group = row / kBlockRows * groups, lane = row % kBlockRows;
  return {first_group * bits * kRunBytes + lane * 4, first_group * kBlockRows + lane};
}

// The codes of columns 4 * step to 4 * step + 3 of a group, one to a byte.
template <int kBits>
inline Int load_codes(const uint8_t* group, int step) {
  if (kBits == 8) return read<Int>(group + step * kRunBytes);
  return Int(read<Unsigned>(group + step % 4 * kRunBytes) >> (step / 4 * 4) & 0x0f0f0f0f);
}

template <int kBits, int kTokens, int kVectors, bool kPrefetch>
void integer_tile(const Product& p, int token, int row) {
  using Sum = Dot<kBits>;
  constexpr int kGroupBytes = kBits * kRunBytes;
  const int64_t groups = divide_up(p.matrix.columns, kGroupColumns);
  const uint8_t* codes[kVectors];
  const Half* scales[kVectors];
  UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
    const QuantizedRow at = locate(p.first_row + row + v * kLanes, groups, kBits);
    codes[v] = static_cast<const uint8_t*>(p.matrix.data) + at.code;
    scales[v] = static_cast<const Half*>(p.matrix.scales) + at.scale;
  }

  Float totals[kTokens][kVectors] = {};
  const Group* x = p.groups + token * groups;
  for (int64_t g = 0; g < groups; ++g, ++x) {
    const auto cancel = [&](int t) { return kBits == 4 ? x[t * groups].cancel4 : x[t * groups].cancel8; };
    // One block at a time is one stream, which runs straight on into the next block.
    const int64_t ahead =
        kVectors * kLanes == kBlockRows ? kPrefetchBytes : lookahead(g * kGroupBytes, groups * kGroupBytes);
    Int sums[kTokens][kVectors];
    UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
      UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[t][v] = Sum::start(cancel(t));
    }
    UNROLLED_FOR (int step = 0; step < kGroupColumns / 4; ++step) {
      Int weights[kVectors];
      UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
        const uint8_t* group = codes[v] + g * kGroupBytes;
        if (kPrefetch && step < kBits && v * kLanes % kBlockRows == 0)
          prefetch(group + step * kRunBytes, ahead);
        weights[v] = load_codes<kBits>(group, step);
      }
      UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
        const Int input = Int{} + read<int32_t>(x[t * groups].codes + 4 * step);
        UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[t][v] = Sum::step(sums[t][v], weights[v], input);
      }
    }
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
      if (kPrefetch) prefetch(scales[v] + g * kBlockRows, ahead / kGroupBytes * kBlockRows * sizeof(Half));
      const Float scale = load(scales[v] + g * kBlockRows);
      UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
        const Float sum = to_float(Sum::finish(sums[t][v], cancel(t)));
        totals[t][v] = multiply_add(sum, scale * x[t * groups].scale, totals[t][v]);
      }
    }
  }

  store_tile(totals, p.out + token * p.out_stride + row, p.out_stride, kVectors == 1 ? p.rows - row : kLanes,
             p.add);
}

// A tile has two registers for each result: the group's sum and the row's total. Fewer tokens leave room for
// more rows, and so for more streams from memory.
constexpr int kIntegerTokens = kRegisters == 32 ? 6 : 4;
constexpr int integer_vectors(int tokens) {
  return tokens == 1 ? least(kStripRows / kLanes, 8) : tokens <= kIntegerTokens / 2 ? 4 : 2;
}

template <int kBits, int kTokens, int kVectors, bool kPrefetch>
void integer_tiles(const Product& p, int token) {
  int row = 0;
  for (; row + kVectors * kLanes <= p.rows; row += kVectors * kLanes) {
    integer_tile<kBits, kTokens, kVectors, kPrefetch>(p, token, row);
  }
  for (; row < p.rows; row += kLanes) integer_tile<kBits, kTokens, 1, kPrefetch>(p, token, row);
}

template <int kBits>
void multiply_integers(const Product& p) {
  for_tiles<kIntegerTokens>(p.tokens, [&](int token, auto size) {
    constexpr int kTokens = decltype(size)::value, kVectors = integer_vectors(kTokens);
    if constexpr (kTokens == 1 && kLanes == 8) {
      // Measured on Zen 3, which stands for AVX2: its own prefetcher follows four streams a fifth faster
      // without our help. Streams of up to two pages are too short for it, and go better as one.
      if (p.matrix.columns * kBits <= 4096)
        return integer_tiles<kBits, 1, kBlockRows / kLanes, true>(p, token);
      integer_tiles<kBits, 1, kVectors, false>(p, token);
    } else {
      integer_tiles<kBits, kTokens, kVectors, (kTokens < kIntegerTokens)>(p, token);
    }
  });
}

}  // namespace
}  // namespace tlu
