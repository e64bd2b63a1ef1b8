// Products of quantised matrices with int8 activations. Each lane is one row, and every tile adds up a row's
// groups in the same order, so a token's result is the same to the bit in any batch.
//
// A short step unpacks the codes as they stream by. A long one unpacks a panel once, where that pays.
#pragma once

#include "cpu/kernels/float_product.h"
#include "cpu/kernels/layout.h"
#include "cpu/platform.h"

namespace tlu {
namespace {

// The index into a Group's sums and cancels.
constexpr int span_of(int parts, int part) { return parts == 1 ? 0 : 1 + part; }

// A sum starts at minus the zero point times its activations. So it ends as a sum of signed products, which
// fits in a short sum where the unsigned ones would not. That it wraps around on the way does no harm.
template <int kWidth>
inline Int start_sum(const Group& x, int span) {
  using Shorts = uint16_t __attribute__((vector_size(sizeof(Int))));
  if constexpr (kWidth == 8) return Int{} + (centres_codes(kWidth) ? 0 : x.cancel8);
  const Int cancel = Int{} + x.cancels[span];
  return has_short_sums(kWidth) ? Int(Shorts(cancel) << (kWidth - 4)) : Int(Unsigned(cancel) << (kWidth - 4));
}

#if defined(TLU_MATRIX_PRODUCT)
constexpr bool kMultipliesPairs = true;
#else
constexpr bool kMultipliesPairs = false;
#endif

// Adds the products with some steps of a group to the sums of an even number of tokens, two at a time.
template <int kTokens, int kSteps, int kVectors, class Weights, class Sum = Dot<Weights::width>>
__attribute__((always_inline)) inline void add_pairs_of_tokens(Int (*sums)[kVectors], const Weights& weights,
                                                               const Group* const* x, int64_t g, int first) {
  UNROLLED_FOR (int t = 0; t < kTokens; t += 2) {
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) Sum::pair(sums[t][v], sums[t + 1][v]);
  }
  UNROLLED_FOR (int step = first; step < first + kSteps; step += 2) {
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
      const Int codes = weights.codes(v, g, step), next = weights.codes(v, g, step + 1);
      UNROLLED_FOR (int t = 0; t < kTokens; t += 2) {
        Sum::step_pair(sums[t][v], sums[t + 1][v], codes, next, x[t][g].codes + 4 * step,
                       x[t + 1][g].codes + 4 * step);
      }
    }
  }
  UNROLLED_FOR (int t = 0; t < kTokens; t += 2) {
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) Sum::unpair(sums[t][v], sums[t + 1][v]);
  }
}

// Adds the products of `weights` with the first `groups` of each token's `x` to the totals.
template <int kTokens, int kVectors, class Weights>
__attribute__((always_inline)) inline void add_groups(Float (&totals)[kTokens][kVectors],
                                                      const Weights& weights,
                                                      const Group* const (&x)[kTokens], int64_t groups) {
  using Sum = Dot<Weights::width>;
  constexpr int kParts = Weights::parts, kSteps = kGroupColumns / 4 / kParts;
  constexpr int kPaired = kMultipliesPairs ? kTokens / 2 * 2 : 0;
  for (int64_t g = 0; g < groups; ++g) {
    UNROLLED_FOR (int part = 0; part < kParts; ++part) {
      const int span = span_of(kParts, part);
      Int sums[kTokens][kVectors];
      UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
        UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[t][v] = start_sum<Weights::width>(x[t][g], span);
      }
      if constexpr (kPaired > 0) add_pairs_of_tokens<kPaired, kSteps>(sums, weights, x, g, part * kSteps);
      UNROLLED_FOR (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
        weights.prefetch_ahead(g, step);
        Int codes[kVectors];
        UNROLLED_FOR (int v = 0; v < kVectors; ++v) codes[v] = weights.codes(v, g, step);
        UNROLLED_FOR (int t = kPaired; t < kTokens; ++t) {
          const Int input = Int{} + read<int32_t>(x[t][g].codes + 4 * step);
          UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[t][v] = Sum::step(sums[t][v], codes[v], input);
        }
      }
      UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
        const Float scale = weights.scale(v, g, part);
        UNROLLED_FOR (int t = 0; t < kTokens; ++t)
          totals[t][v] = multiply_add(to_float(Sum::finish(sums[t][v])), scale * x[t][g].scale, totals[t][v]);
        if (!weights.has_offsets()) continue;
        const Float offset = weights.offset(v, g, part, scale);
        UNROLLED_FOR (int t = 0; t < kTokens; ++t)
          totals[t][v] = multiply_add(offset, splat(x[t][g].sums[span]), totals[t][v]);
      }
    }
  }
}

// kVectors vectors of rows, read where they are stored.
template <class Kind, int kVectors, bool kPrefetch>
class Stored {
 public:
  static constexpr int width = Kind::width, parts = Kind::parts;

  Stored(const Matrix& m, int64_t row) : m_(m) {
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) rows_[v] = {m, row + v * kLanes};
  }

  bool has_offsets() const { return Rows<Kind>::has_offsets(m_); }
  Int codes(int v, int64_t g, int step) const { return Kind::load(rows_[v].codes(g), step, m_.layout); }
  Float scale(int v, int64_t g, int part) const { return rows_[v].scale(m_, g, part); }
  Float offset(int v, int64_t g, int part, Float scale) const { return rows_[v].offset(m_, g, part, scale); }

  __attribute__((always_inline)) void prefetch_ahead(int64_t g, int step) const {
    constexpr int kGroupBytes = Rows<Kind>::kGroupBytes;
    if (!kPrefetch || step >= Kind::bits) return;
    // One block at a time is one stream, which runs straight on into the next block.
    const int64_t ahead =
        kVectors * kLanes == kBlockRows
            ? 2 * kPrefetchBytes
            : lookahead(g * kGroupBytes, divide_up(m_.columns, kGroupColumns) * kGroupBytes);
    UNROLLED_FOR (int v = 0; v < kVectors; v += kBlockRows / kLanes) {
      prefetch(rows_[v].codes(g) + step * kRunBytes, ahead);
      if (step == 0) rows_[v].prefetch_factors(m_, g + ahead / kGroupBytes);
    }
  }

  // One group of as many rows again, which come next.
  void prefetch_rows_below(int64_t g) const {
    const int64_t below = g + divide_up(kVectors * kLanes, kBlockRows) * divide_up(m_.columns, kGroupColumns);
    UNROLLED_FOR (int v = 0; v < kVectors; v += kBlockRows / kLanes) {
      UNROLLED_FOR (int run = 0; run < Kind::bits; ++run)
        prefetch(rows_[v].codes(0), below * Rows<Kind>::kGroupBytes + run * kRunBytes);
      rows_[v].prefetch_factors(m_, below);
    }
  }

 private:
  const Matrix m_;
  Rows<Kind> rows_[kVectors];
};

template <class Kind, int kTokens, int kVectors, bool kPrefetch>
void stored_tile(const Product& p, int token, int row) {
  const int64_t groups = divide_up(p.matrix.columns, kGroupColumns);
  const Group* x[kTokens];
  UNROLLED_FOR (int t = 0; t < kTokens; ++t) x[t] = p.groups + (token + t) * groups;
  Float totals[kTokens][kVectors] = {};
  add_groups(totals, Stored<Kind, kVectors, kPrefetch>(p.matrix, p.first_row + row), x, groups);
  store_tile(totals, p.out + token * p.out_stride + row, p.out_stride, kVectors == 1 ? p.rows - row : kLanes,
             p.add);
}

// A tile has two registers for each result: the group's sum and the row's total.
constexpr int kPanelTokens = kRegisters == 32 ? 6 : 4, kPanelVectors = 2, kPanelRows = kPanelVectors * kLanes;

// Gives the first row that is left over.
template <class Kind, int kTokens, int kVectors, bool kPrefetch>
int stored_tiles(const Product& p, int token) {
  int row = 0;
  for (; row + kVectors * kLanes <= p.rows; row += kVectors * kLanes)
    stored_tile<Kind, kTokens, kVectors, kPrefetch>(p, token, row);
  return row;
}

// Few matrices have rows left over, so one small tile serves for all token counts.
template <class Kind>
void last_rows(const Product& p, int token, int tokens, int row) {
  for (; row < p.rows; row += kLanes) {
    for (int t = token; t < token + tokens; ++t) stored_tile<Kind, 1, 1, false>(p, t, row);
  }
}

// Whether one or two tokens read several blocks side by side, as most cores need to fill the memory bus. On
// Zen 5, one block at a time is 15% to 50% faster. On Zen 3, which stands for AVX2, several pay only if they
// are plain int4 or int8, and longer than 8 KiB.
template <class Kind>
bool reads_several_blocks(const Matrix& m) {
  if (kLanes == 8) return Kind::plain && Kind::bits == low_plane(Kind::bits) && m.columns * Kind::bits > 4096;
  return kLanes != 16 || !platform::is_amd();
}

template <class Kind>
void multiply_few(const Product& p) {
  for_tiles<kLanes == kBlockRows ? 8 : kPanelTokens>(p.tokens, [&](int token, auto size) {
    constexpr int kTokens = decltype(size)::value;
    constexpr int kVectors = least(kBlockRows / kLanes, kTokens <= kPanelTokens / 2 ? 4 : 2);
    if constexpr (kTokens <= 2) {
      // Zen 3's own prefetcher follows four streams a fifth faster without our help.
      constexpr bool kPrefetch = kLanes != 8 || kTokens > 1;
      constexpr int kWide = least(kStripRows / kLanes, 8 / kTokens);
      if (p.rows >= kWide * kLanes && reads_several_blocks<Kind>(p.matrix))
        return last_rows<Kind>(p, token, kTokens, stored_tiles<Kind, kTokens, kWide, kPrefetch>(p, token));
    }
    last_rows<Kind>(p, token, kTokens, stored_tiles<Kind, kTokens, kVectors, true>(p, token));
  });
}

// kPanelRows rows with a byte for each code, and their factors as floats.
template <int kWidth, int kParts>
struct Panel {
  static constexpr int width = kWidth, parts = kParts;

  struct Unpacked {
    Int codes[kGroupColumns / 4][kPanelVectors];
    Float scales[kParts][kPanelVectors];
    Float offsets[kParts][kPanelVectors];
  };
  static constexpr int64_t kMostGroups = least(32, kPanelFloats * sizeof(float) / sizeof(Unpacked));

  bool has_offsets() const { return with_offsets; }
  Int codes(int v, int64_t g, int step) const { return groups[g].codes[step][v]; }
  Float scale(int v, int64_t g, int part) const { return groups[g].scales[part][v]; }
  Float offset(int v, int64_t g, int part, Float) const { return groups[g].offsets[part][v]; }
  void prefetch_ahead(int64_t, int) const {}

  template <class Stored>
  void unpack(const Stored& stored, int64_t first, int64_t count) {
    for (int64_t g = first; g < first + count; ++g) {
      Unpacked& to = groups[g - first];
      UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v) {
        Int codes[kGroupColumns / 4];
        UNROLLED_FOR (int step = 0; step < kGroupColumns / 4; ++step) codes[step] = stored.codes(v, g, step);
        UNROLLED_FOR (int step = 0; step < kGroupColumns / 4; ++step) to.codes[step][v] = codes[step];
        UNROLLED_FOR (int part = 0; part < kParts; ++part) {
          const Float scale = to.scales[part][v] = stored.scale(v, g, part);
          if (with_offsets) to.offsets[part][v] = stored.offset(v, g, part, scale);
        }
      }
    }
  }

  Unpacked* groups;
  bool with_offsets;
};

// Adds `count` groups from `first` on to the totals in `out`. A last tile that is short repeats its last
// token.
template <class Panel>
__attribute__((noinline)) void panel_tile(const Panel panel, const Product& p, int token, float* out,
                                          int64_t first, int64_t count) {
  const int64_t groups = divide_up(p.matrix.columns, kGroupColumns);
  const Group* x[kPanelTokens];
  Float totals[kPanelTokens][kPanelVectors];
  UNROLLED_FOR (int t = 0; t < kPanelTokens; ++t) {
    const int source = least(token + t, p.tokens - 1);
    x[t] = p.groups + source * groups + first;
    UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
      totals[t][v] = first || p.add ? load(out + source * p.out_stride + v * kLanes) : Float{};
  }
  add_groups(totals, panel, x, count);
  UNROLLED_FOR (int t = 0; t < kPanelTokens; ++t) {
    UNROLLED_FOR (int v = 0; v < kPanelVectors; ++v)
      store(out + least(token + t, p.tokens - 1) * p.out_stride + v * kLanes, totals[t][v]);
  }
}

template <class Kind>
void multiply_unpacked(const Product& p) {
  using Bytes = Panel<Kind::width, Kind::parts>;
  const Matrix& m = p.matrix;
  const int64_t groups = divide_up(m.columns, kGroupColumns), tiles = divide_up(p.tokens, kPanelTokens);
  const int64_t depth = divide_up(groups, divide_up(groups, Bytes::kMostGroups));
  Bytes panel{reinterpret_cast<typename Bytes::Unpacked*>(p.panel), Rows<Kind>::has_offsets(m)};
  int row = 0;
  for (; row + kPanelRows <= p.rows; row += kPanelRows) {
    const Stored<Kind, kPanelVectors, false> stored(m, p.first_row + row);
    for (int64_t first = 0; first < groups; first += depth) {
      const int64_t count = least(depth, groups - first);
      panel.unpack(stored, first, count);
      for (int64_t tile = 0; tile < tiles; ++tile) {
        for (int64_t g = count * tile / tiles; g < count * (tile + 1) / tiles; ++g)
          stored.prefetch_rows_below(first + g);
        panel_tile(panel, p, tile * kPanelTokens, p.out + row, first, count);
      }
    }
  }
  last_rows<Kind>(p, 0, p.tokens, row);
}

template <class Kind>
void multiply_integers(const Product& p) {
  constexpr bool kUnpacksFree = Kind::bits == 8 || (Kind::bits == 4 && Kind::plain && !has_short_sums(4));
  if (p.tokens <= kFewTokens) {
    multiply_few<Kind>(p);
  } else if constexpr (kUnpacksFree) {
    for_tiles<kPanelTokens>(p.tokens, [&](int token, auto size) {
      constexpr int kTokens = decltype(size)::value;
      last_rows<Kind>(p, token, kTokens, stored_tiles<Kind, kTokens, kPanelVectors, true>(p, token));
    });
  } else {
    multiply_unpacked<Kind>(p);
  }
}

}  // namespace
}  // namespace tlu
