// Transposing a window of a matrix, so that a backward pass can run on the forward pass's products.
#pragma once

#include "cpu/kernels/layout.h"
#include "cpu/kernels/quantize.h"

namespace tlu {
namespace {

template <class Element>
Matrix transpose_floats(const Element* data, int64_t stride, const Window& w, float* memory) {
  for (int row = 0; row < w.rows; row += kLanes) {
    for (int column = 0; column < w.columns; column += kLanes) {
      Float square[kLanes];
      load_columns(data + (w.first_row + row) * stride + w.first_column + column, stride, w.rows - row,
                   w.columns - column, square);
      UNROLLED_FOR (int i = 0; i < kLanes; ++i)
        store(memory + (column + i) * w.rows + row, square[i], w.rows - row);
    }
  }
  return {memory, nullptr, Format::kFloat32, w.columns, w.rows};
}

// The weights of kLanes rows in kLanes columns, one row to a vector. Each starts at a multiple of kLanes.
template <class Kind, int kFirstStep>
__attribute__((always_inline)) inline void load_rows(const Matrix& m, int64_t row, int64_t group,
                                                     Float* out) {
  const Rows<Kind> rows(m, row);
  Float square[kLanes];
  UNROLLED_FOR (int i = 0; i < kLanes; i += 4) {
    const int step = kFirstStep + i / 4, part = step * Kind::parts / 8;
    const Int codes = Kind::load(rows.codes(group), step, m.layout);
    const Float scale = rows.scale(m, group, part);
    const Float offset = rows.has_offsets(m) ? rows.factor(m, group, part, kBlockRows)
                                             : scale * -float(1 << (Kind::width - 1));
    UNROLLED_FOR (int byte = 0; byte < 4; ++byte)
      square[i + byte] = multiply_add(to_float(codes >> 8 * byte & 255), scale, offset);
  }
  transpose(square);
  UNROLLED_FOR (int i = 0; i < kLanes; ++i) out[i] = square[i];
}

// A window has only a few lines of each block, which no processor would fetch ahead by itself.
template <class Kind>
inline void prefetch_group(const Matrix& m, int64_t row, int64_t group) {
  if (row >= m.rows) return;
  const Rows<Kind> rows(m, row);
  for (int run = 0; run < Kind::bits; ++run) prefetch(rows.codes(group), run * kRunBytes);
  rows.prefetch_factors(m, group);
}

// Without a dot-product instruction, 6 bits would be faster, but a deep model's gradient would drift.
template <class Kind>
Matrix transpose_codes(const Matrix& m, const Window& w, float* memory) {
  constexpr int kBits = 8, kZero = 1 << (kBits - 1), kRowsAhead = 128;
  const int64_t groups = divide_up(w.rows, kGroupColumns);
  auto* codes = reinterpret_cast<uint8_t*>(memory);
  auto* scales = reinterpret_cast<Half*>(codes + kStripRows * groups * kGroupColumns);
  for (int64_t g = 0; g < groups; ++g) {
    const int64_t row = w.first_row + g * kGroupColumns;
    for (int column = 0; column < w.columns; column += kLanes) {
      const int64_t source = (w.first_column + column) / kGroupColumns;
      if (column % kBlockRows == 0)
        prefetch_group<Kind>(m, row + kRowsAhead + column % kGroupColumns, source);
      Float weights[kGroupColumns];
      with_constant<kGroupColumns / kLanes>(column % kGroupColumns / kLanes + 1, [&](auto vectors) {
        constexpr int kFirstStep = (decltype(vectors)::value - 1) * kLanes / 4;  // A constant unpacks faster.
        for (int first = 0; first < kGroupColumns && row + first < m.rows; first += kLanes)
          load_rows<Kind, kFirstStep>(m, row + first, source, weights + first);
      });
      for (int64_t i = m.rows - row; i < kGroupColumns; ++i) weights[i] = Float{};

      Int peaks[4] = {};
      UNROLLED_FOR (int i = 0; i < kGroupColumns; ++i)
        peaks[i % 4] = larger(peaks[i % 4], Int(weights[i]) & 0x7fffffff);
      const Float peak = Float(larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3])));
      // A subnormal scale must not be rounded down, or codes would overflow.
      const Float scale = round_to_half(peak * (1.0f / (kZero - 1)) + 0x1p-24f), inverse = 1 / scale;
      const auto code_of = [&](int i) {
        return Int(multiply_add(weights[i], inverse, splat(kRounder + kZero))) & 255;
      };
      const int64_t group = column / kBlockRows * groups + g, lane = column % kBlockRows;
      store(scales + group * kBlockRows + lane, scale);
      write_codes(code_of, kBits, codes + group * kBits * kRunBytes + lane * 4);
    }
  }
  return {codes, scales, Format::kFloat16, w.columns, w.rows, nullptr, {kBits}};
}

Matrix transpose_window(const Matrix& m, const Window& w, float* memory) {
  Matrix transposed = m;
  if (m.scales) {
    with_codes(m, [&](auto kind) { transposed = transpose_codes<decltype(kind)>(m, w, memory); });
  } else {
    with_elements(m.format, m.data,
                  [&](auto* data) { transposed = transpose_floats(data, m.columns, w, memory); });
  }
  return transposed;
}

}  // namespace
}  // namespace tlu
