// Products with float32, float16 and bfloat16 matrices, read in place. All arithmetic is float32.
#pragma once

#include "cpu/simd/vector.h"

namespace tlu {
namespace {

// One core does not fill the memory bus from one stream of addresses; it does from four.
constexpr int kStreams = 4;
constexpr int kPrefetchBytes = 2048;
constexpr int kLineBytes = 64;

// How far ahead to prefetch, `done` bytes into one of a strip's streams. A thread usually takes the next
// strip next, so near its end a stream runs on into its counterpart there.
inline int64_t lookahead(int64_t done, int64_t stream_bytes, int64_t distance = kPrefetchBytes) {
  return done + distance < stream_bytes ? distance : distance + (kStreams - 1) * stream_bytes;
}

// Four rows that are read side by side, each from another quarter of a strip.
template <class Element>
struct Streams {
  const Element* rows[kStreams];
  int first;    // of the rows, in the strip
  int quarter;  // the rows in a stream
  // Each tile of tokens prefetches its own share of what comes next, so memory never waits for arithmetic.
  int64_t fetched;
  int64_t pace;  // bytes for each cache line that a tile reads
};

// Dot products of kTokens tokens with the four rows. The sums, the inputs and one weight fill the registers.
template <int kTokens, class Element>
void stream_tile(Streams<Element>& in, const Product& p, int first_token) {
  constexpr int kLine = most(kLineBytes / sizeof(Element), kLanes);
  const int64_t columns = p.matrix.columns, row_bytes = columns * sizeof(Element);
  const float* x = p.x + first_token * p.x_stride;
  Float sums[kTokens][kStreams] = {};
  const auto accumulate = [&](int64_t column, int64_t count) __attribute__((always_inline)) {
    Float inputs[kTokens];
    UNROLLED_FOR (int t = 0; t < kTokens; ++t) inputs[t] = load(x + t * p.x_stride + column, count);
    UNROLLED_FOR (int s = 0; s < kStreams; ++s) {
      const Float weight = load(in.rows[s] + column, count);
      UNROLLED_FOR (int t = 0; t < kTokens; ++t) sums[t][s] = multiply_add(weight, inputs[t], sums[t][s]);
    }
  };
  int64_t column = 0, fetched = in.fetched;
  const auto fetch = [&]() __attribute__((always_inline)) {
    const int64_t ahead = fetched + lookahead(in.first * row_bytes + fetched, in.quarter * row_bytes);
    UNROLLED_FOR (int s = 0; s < kStreams; ++s) prefetch(in.rows[s], ahead);
  };
  for (; column + kLine <= columns; column += kLine, fetched += in.pace) {
    fetch();
    UNROLLED_FOR (int i = 0; i < kLine; i += kLanes) accumulate(column + i, kLanes);
  }
  if (column < columns) fetch();  // An adapter's rows can be shorter than a line.
  for (; column < columns; column += kLanes) accumulate(column, columns - column);
  in.fetched = fetched;

  UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
    const Quad dots = sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
    float* out = p.out + (first_token + t) * p.out_stride;
    UNROLLED_FOR (int s = 0; s < kStreams; ++s) {
      const int row = in.first + s * in.quarter;
      if (row < p.rows) out[row] = p.add ? out[row] + dots[s] : dots[s];
    }
  }
}

// Runs all tokens over each four rows while those are in the nearest cache.
template <class Element>
void stream_rows(const Element* strip, const Product& p) {
  constexpr int kTokens = kRegisters * 3 / 4 / kStreams;
  const int quarter = divide_up(p.rows, kStreams);
  const int64_t pace = divide_up(kLineBytes, divide_up(p.tokens, kTokens));
  for (int first = 0; first < quarter; ++first) {
    Streams<Element> in{{}, first, quarter, 0, pace};
    UNROLLED_FOR (int s = 0; s < kStreams; ++s)
      in.rows[s] = strip + least(first + s * quarter, p.rows - 1) * p.matrix.columns;
    for_tiles<kTokens>(p.tokens,
                       [&](int token, auto size) { stream_tile<decltype(size)::value>(in, p, token); });
  }
}

// out[token][0, width) (+)= sum over k of x[token][k] * right[k][0, width).
template <class Element>
struct Mix {
  const float* x;
  int64_t x_stride;
  int tokens;
  const Element* right;
  int64_t right_stride;
  int depth;
  int width;
  float* out;
  int64_t out_stride;
  bool add;
  // Memory that will be needed next. It is prefetched a little at a time, behind the arithmetic.
  const void* upcoming;
  int64_t upcoming_bytes;
};

// Six tokens by this many vectors of sums fill three quarters of the registers.
constexpr int kTileTokens = 6;
constexpr int kTileVectors = kRegisters / 8;

// Writes or adds the first `count` lanes of each vector to out[token][...].
template <int kTokens, int kVectors>
__attribute__((always_inline)) inline void store_tile(const Float (&tile)[kTokens][kVectors], float* out,
                                                      int64_t stride, int count, bool add) {
  UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
      float* to = out + t * stride + v * kLanes;
      store(to, add ? tile[t][v] + load(to, count) : tile[t][v], count);
    }
  }
}

// Only a tile of one vector may reach past the width.
template <int kTokens, int kVectors, class Element>
void mix_tile(const Mix<Element>& m, int token, int column, int64_t ahead, int64_t pace) {
  const int count = kVectors == 1 ? m.width - column : kLanes;
  const float* x = m.x + token * m.x_stride;
  const Element* right = m.right + column;
  Float sums[kTokens][kVectors] = {};
  for (int k = 0; k < m.depth; ++k, right += m.right_stride, ahead += pace) {
    prefetch(m.upcoming, ahead);
    if (kTokens < kTileTokens) prefetch(m.upcoming, ahead + pace / 2);
    Float row[kVectors];
    UNROLLED_FOR (int v = 0; v < kVectors; ++v) row[v] = load(right + v * kLanes, count);
    UNROLLED_FOR (int t = 0; t < kTokens; ++t) {
      const Float input = splat(x[t * m.x_stride + k]);
      UNROLLED_FOR (int v = 0; v < kVectors; ++v) sums[t][v] = multiply_add(row[v], input, sums[t][v]);
    }
  }
  store_tile(sums, m.out + token * m.out_stride + column, m.out_stride, count, m.add);
}

template <class Element>
void mix(const Mix<Element>& m) {
  constexpr int kWide = kTileVectors * kLanes;
  const int64_t tiles =
      divide_up(m.tokens, kTileTokens) * (m.width / kWide + divide_up(m.width % kWide, kLanes));
  const int64_t pace = divide_up(m.upcoming_bytes, tiles * m.depth);
  int64_t ahead = 0;
  for_tiles<kTileTokens>(m.tokens, [&](int token, auto size) {
    constexpr int kTokens = decltype(size)::value;
    for (int column = 0; column < m.width; ahead += pace * m.depth) {
      const bool wide = column + kWide <= m.width;
      (wide ? mix_tile<kTokens, kTileVectors, Element> : mix_tile<kTokens, 1, Element>)(m, token, column,
                                                                                        ahead, pace);
      column += wide ? kWide : kLanes;
    }
  });
}

// Loads a square of a matrix, one column to a vector. What lies past `rows` or `columns` is zero.
template <class Element>
inline void load_columns(const Element* from, int64_t stride, int64_t rows, int64_t columns,
                         Float (&out)[kLanes]) {
  if (rows >= kLanes && columns >= kLanes) {
    UNROLLED_FOR (int row = 0; row < kLanes; ++row) out[row] = load(from + row * stride);
  } else {
    UNROLLED_FOR (int row = 0; row < kLanes; ++row) {
      out[row] = row < rows && columns > 0 ? load(from + row * stride, columns) : Float{};
    }
  }
  transpose(out);
}

// Widens and transposes a panel of the strip once, and runs all tokens over it while it is in cache.
template <class Element>
void multiply_panels(const Element* strip, const Product& p) {
  const int64_t columns = p.matrix.columns;
  const int width = divide_up(p.rows, kLanes) * kLanes;
  for (int64_t first = 0; first < columns; first += kPanelDepth) {
    const int depth = least(kPanelDepth, columns - first);
    for (int row = 0; row < p.rows; row += kLanes) {
      for (int k = 0; k < depth; k += kLanes) {
        Float square[kLanes];
        load_columns(strip + row * columns + first + k, columns, p.rows - row, depth - k, square);
        UNROLLED_FOR (int i = 0; i < kLanes; ++i) store(p.panel + (k + i) * width + row, square[i]);
      }
    }
    mix<float>({p.x + first, p.x_stride, p.tokens, p.panel, width, depth, p.rows, p.out, p.out_stride,
                p.add || first > 0, strip + p.rows * columns + first * p.rows,
                int64_t{sizeof(Element)} * depth * p.rows});
  }
}

// Many tokens' inputs do not fit the nearest cache, so each few of them go over the whole strip in turn.
template <class Element>
void stream_in_parts(const Element* strip, const Product& p) {
  const bool fits = p.tokens <= kFewTokens || p.tokens * p.matrix.columns * sizeof(float) <= 32768;
  const int parts = fits ? 1 : divide_up(p.tokens, kTileTokens);
  for (int i = 0; i < parts; ++i) {
    const int first = p.tokens * i / parts;
    Product part = p;
    part.tokens = p.tokens * (i + 1) / parts - first;
    part.x += first * p.x_stride;
    part.out += first * p.out_stride;
    stream_rows(strip, part);
  }
}

void multiply_floats(const Product& p) {
  with_elements(p.matrix.format, p.matrix.data, [&](auto* matrix) {
    const auto* strip = matrix + p.first_row * p.matrix.columns;
    p.streams ? stream_in_parts(strip, p) : multiply_panels(strip, p);
  });
}

// An adapter's second half is too shallow to sum across lanes. Transposed, it has a row to each lane.
void add_update(const Product& p, const Matrix& upcoming, int64_t upcoming_strip) {
  const int64_t upcoming_bytes =
      upcoming.columns * kStripRows * (upcoming.format == Format::kFloat32 ? 4 : 2);
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(upcoming.data) + upcoming_strip * upcoming_bytes;
  with_elements(p.matrix.format, p.matrix.data, [&](auto* strips) {
    using Element = std::remove_const_t<std::remove_pointer_t<decltype(strips)>>;
    const int rank = p.matrix.columns;
    const Element* strip = strips + p.first_row / kStripRows * rank * kStripRows;
    mix<Element>({p.x, p.x_stride, p.tokens, strip + p.first_row % kStripRows, kStripRows, rank, p.rows,
                  p.out, p.out_stride, p.add, reinterpret_cast<const void*>(ahead), upcoming_bytes});
  });
}

}  // namespace
}  // namespace tlu
