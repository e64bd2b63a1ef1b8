// Products of quantised matrices with int8 activations. Each lane is one row, and every tile adds up a row's
// groups in the same order, so a token's result is the same to the bit in any batch.
#pragma once

#include "cpu/kernels/float_product.h"
#include "cpu/kernels/layout.h"

namespace tlu {
namespace {

// What takes the zero point out of the products with a part of a group.
template <class Kind>
inline int32_t cancel(const Group& x, int part) {
  if (Kind::parts == 2) return x.half_sums[part] * -(1 << (Kind::width - 1));
  return Kind::width == 4 ? x.cancel4 : x.cancel8;
}

#if defined(TLU_MATRIX_PRODUCT)
constexpr bool kMultipliesPairs = true;
#else
constexpr bool kMultipliesPairs = false;
#endif

// Adds the products with a part of a group to the sums of an even number of tokens, two at a time.
template <class Kind, int kTokens, int kVectors, class Sum = Dot<Kind::width>>
__attribute__((always_inline)) inline void add_pairs_of_tokens(Int (*sums)[kVectors], const Rows<Kind>* rows,
                                                               const Layout& layout, const Group* x,
                                                               int64_t groups, int64_t g, int part) {
  constexpr int kSteps = kGroupColumns / 4 / Kind::parts;
  UNROLLED_FOR (int t = 0; t < kTokens; t += 2) {
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) Sum::pair(sums[t][v], sums[t + 1][v]);
  }
  UNROLLED_FOR (int step = part * kSteps; step < (part + 1) * kSteps; step += 2) {
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
      const Int codes = Kind::load(rows[v].codes(g), step, layout),
                next = Kind::load(rows[v].codes(g), step + 1, layout);
      UNROLLED_FOR (int t = 0; t < kTokens; t += 2) {
        Sum::step_pair(sums[t][v], sums[t + 1][v], codes, next, x[t * groups].codes + 4 * step,
                       x[(t + 1) * groups].codes + 4 * step);
      }
    }
  }
  UNROLLED_FOR (int t = 0; t < kTokens; t += 2) {
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) Sum::unpair(sums[t][v], sums[t + 1][v]);
  }
}

template <class Kind, int kTokens, int kVectors, bool kPrefetch>
void integer_tile(const Product& p, int token, int row) {
  using Sum = Dot<Kind::width>;
  constexpr int kGroupBytes = Rows<Kind>::kGroupBytes, kSteps = kGroupColumns / 4 / Kind::parts;
  constexpr int kPaired = kMultipliesPairs ? kTokens / 2 * 2 : 0;
  const Matrix& m = p.matrix;
  const int64_t groups = divide_up(m.columns, kGroupColumns);
  Rows<Kind> rows[kVectors];
  UNROLLED_FOR (int v = 0; v < kVectors; ++v) rows[v] = {m, p.first_row + row + v * kLanes};
  const auto prefetches = [](int v) { return kPrefetch && v * kLanes % kBlockRows == 0; };

  Float totals[kTokens][kVectors] = {};
  const Group* x = p.groups + token * groups;
  for (int64_t g = 0; g < groups; ++g, ++x) {
    // One block at a time is one stream, which runs straight on into the next block.
    const int64_t ahead =
        kVectors * kLanes == kBlockRows ? kPrefetchBytes : lookahead(g * kGroupBytes, groups * kGroupBytes);
    UNROLLED_FOR (int part = 0; part < Kind::parts; ++part) {
      Int sums[kTokens][kVectors];
      UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
        UNROLLED_FOR (int v = 0; v < kVectors; ++v)
          sums[t][v] = Sum::start(cancel<Kind>(x[t * groups], part));
      }
      if constexpr (kPaired > 0)
        add_pairs_of_tokens<Kind, kPaired, kVectors>(sums, rows, m.layout, x, groups, g, part);
      UNROLLED_FOR (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
        Int weights[kVectors];
        UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
          if (prefetches(v) && step < Kind::bits) prefetch(rows[v].codes(g) + step * kRunBytes, ahead);
          weights[v] = Kind::load(rows[v].codes(g), step, m.layout);
        }
        UNROLLED_FOR (int t = kPaired; t < kTokens; ++t) {
          const Int input = Int{} + read<int32_t>(x[t * groups].codes + 4 * step);
          UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[t][v] = Sum::step(sums[t][v], weights[v], input);
        }
      }
      UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
        if (prefetches(v) && part == 0) rows[v].prefetch_factors(m, g + ahead / kGroupBytes);
        const Float scale = rows[v].scale(m, g, part);
        UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
          const Float sum = to_float(Sum::finish(sums[t][v], cancel<Kind>(x[t * groups], part)));
          totals[t][v] = multiply_add(sum, scale * x[t * groups].scale, totals[t][v]);
        }
        if (!Rows<Kind>::has_offsets(m)) continue;
        const Float offset = rows[v].offset(m, g, part, scale);
        UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
          const Group& own = x[t * groups];
          const float sum = Kind::parts == 1 ? own.sum : own.scale * own.half_sums[part];
          totals[t][v] = multiply_add(offset, splat(sum), totals[t][v]);
        }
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

template <class Kind, int kTokens, int kVectors, bool kPrefetch>
void integer_tiles(const Product& p, int token) {
  int row = 0;
  for (; row + kVectors * kLanes <= p.rows; row += kVectors * kLanes) {
    integer_tile<Kind, kTokens, kVectors, kPrefetch>(p, token, row);
  }
  // Few matrices have rows left over, so one small tile serves for all token counts.
  for (; row < p.rows; row += kLanes) {
    for (int t = token; t < token + kTokens; ++t) integer_tile<Kind, 1, 1, false>(p, t, row);
  }
}

template <class Kind>
void multiply_integers(const Product& p) {
  for_tiles<kIntegerTokens>(p.tokens, [&](int token, auto size) {
    constexpr int kTokens = decltype(size)::value, kVectors = integer_vectors(kTokens);
    if constexpr (kTokens == 1 && kLanes == 8) {
      // Measured on Zen 3, which stands for AVX2: its own prefetcher follows four streams a fifth faster
      // without our help. A block of 8 KiB or less is too short a stream for it, and those go better in turn.
      if (p.matrix.columns * Kind::bits <= 4096)
        return integer_tiles<Kind, 1, kBlockRows / kLanes, true>(p, token);
      integer_tiles<Kind, 1, kVectors, false>(p, token);
    } else if (token == 0 && p.tokens <= kFewTokens) {
      // In a short step the first tile waits for memory, however many tokens it has.
      integer_tiles<Kind, kTokens, kVectors, true>(p, token);
    } else {
      integer_tiles<Kind, kTokens, kVectors, (kTokens < kIntegerTokens)>(p, token);
    }
  });
}

}  // namespace
}  // namespace tlu
