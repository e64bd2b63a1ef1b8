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
template <class Kind>
__attribute__((always_inline)) inline void load_rows(const Matrix& m, int64_t row, int64_t column,
                                                     Float (&out)[kLanes]) {
  const Rows<Kind> rows(m, row);
  const int64_t group = column / kGroupColumns;
  UNROLLED_FOR (int i = 0; i < kLanes; i += 4) {
    const int step = (column % kGroupColumns + i) / 4, part = step * Kind::parts / 8;
    const Int codes = Kind::load(rows.codes(group), step, m.layout);
    const Float scale = rows.scale(m, group, part);
    const Float offset = rows.has_offsets(m) ? rows.factor(m, group, part, kBlockRows)
                                             : scale * -float(1 << (Kind::width - 1));
    UNROLLED_FOR (int byte = 0; byte < 4; ++byte)
      out[i + byte] = multiply_add(to_float(codes >> 8 * byte & 255), scale, offset);
  }
  transpose(out);
}

// Where sums can be short, 6 bits multiply nearly twice as fast as 8, and lose little of narrow codes.
template <class Kind, int kBits = has_short_sums(6) && Kind::bits <= 5 ? 6 : 8>
Matrix transpose_codes(const Matrix& m, const Window& w, float* memory) {
  const int64_t groups = divide_up(w.rows, kGroupColumns);
  auto* codes = reinterpret_cast<uint8_t*>(memory);
  auto* scales = reinterpret_cast<Half*>(codes + kStripRows * groups * kGroupColumns);
  for (int64_t g = 0; g < groups; ++g) {
    for (int column = 0; column < w.columns; column += kLanes) {
      Float weights[kGroupColumns], peak = {};
      for (int first = 0; first < kGroupColumns; first += kLanes) {
        const int64_t row = w.first_row + g * kGroupColumns + first;
        Float square[kLanes] = {};
        if (row < m.rows) load_rows<Kind>(m, row, w.first_column + column, square);
        UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
          weights[first + i] = row + i < m.rows ? square[i] : Float{};  // A file's padding may hold anything.
          peak = larger(peak, Float(Int(weights[first + i]) & 0x7fffffff));
        }
      }
      const Float scale = round_to_half(peak * (1.0f / ((1 << (kBits - 1)) - 1)));
      const int64_t group = column / kBlockRows * groups + g, lane = column % kBlockRows;
      store(scales + group * kBlockRows + lane, scale);
      write_codes(weights, invert(scale), kBits, codes + group * kBits * kRunBytes + lane * 4);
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
