// Checks the arrays of a quantised matrix, on whatever device they are.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <vector>

#include "formats.h"
#include "python/module.h"

namespace tlu::python {

template <class Any>
void require_shape(const Any& array, std::initializer_list<int64_t> shape) {
  require(array.ndim() == shape.size() && std::equal(shape.begin(), shape.end(), array.shape_ptr()),
          "an array has the wrong shape");
}

template <class Any>
Format float_format(const Any& array) {
  const nb::dlpack::dtype type = array.dtype();
  const bool ieee = type.code == uint8_t(nb::dlpack::dtype_code::Float);
  const bool brain = type.code == uint8_t(nb::dlpack::dtype_code::Bfloat);
  require(type.lanes == 1 && ((ieee && type.bits == 32) || ((ieee || brain) && type.bits == 16)),
          "an array must be float32, float16 or bfloat16");
  require(array.data() || array.size() == 0, "an array has no memory");
  require(reinterpret_cast<uintptr_t>(array.data()) % array.itemsize() == 0, "an array is misaligned");
  return type.bits == 32 ? Format::kFloat32 : ieee ? Format::kFloat16 : Format::kBFloat16;
}

// From Python's Layout.numbers: bits, scale_columns, offsets, and then the table if there is one.
inline Layout read_layout(const std::vector<int>& numbers) {
  require(numbers.size() == 3 || numbers.size() == 19, "a layout has 3 numbers, or 19 with a table");
  const int bits = numbers[0];
  require(bits >= 2 && bits <= 8 && bits != 7, "the bits are out of range");
  Layout layout{uint8_t(bits), 0, numbers[2] != 0, numbers.size() > 3};
  while (layout.scale_shift < 3 && kGroupColumns << layout.scale_shift != numbers[1]) ++layout.scale_shift;
  require(kGroupColumns << layout.scale_shift == numbers[1], "a scale's columns are out of range");
  require(!layout.has_table || (bits == 4 && !layout.offsets), "a table goes with 4 bits and no offsets");
  std::copy(numbers.begin() + 3, numbers.end(), layout.table);
  return layout;
}

// The quantised matrix of this size that the arrays hold.
template <class Any>
Matrix quantized_matrix(const Any& codes, const Any& scales, const std::optional<Any>& multipliers,
                        const Layout& layout, int64_t rows, int64_t columns) {
  const int64_t blocks = divide_up(rows, kBlockRows), groups = divide_up(columns, kGroupColumns);
  const int64_t lanes = layout.offsets ? 2 * kBlockRows : kBlockRows;
  require(groups % (1 << layout.scale_shift) == 0, "a scale's columns must divide the width");
  require(codes.dtype() == nb::dtype<uint8_t>(), "codes must be uint8");
  require_shape(codes, {blocks, groups, layout.bits, kBlockRows, 4});
  require(codes.data() || codes.size() == 0, "the codes have no memory");
  require_shape(scales, {blocks, groups >> layout.scale_shift, lanes});
  Matrix matrix{codes.data(), scales.data(), float_format(scales), rows, columns, nullptr, layout};
  if (!multipliers) return matrix;
  require(multipliers->dtype() == nb::dtype<int8_t>(), "multipliers must be int8");
  require_shape(*multipliers, {blocks, groups * group_parts(layout.bits), lanes});
  require(multipliers->data() || multipliers->size() == 0, "the multipliers have no memory");
  matrix.multipliers = static_cast<const int8_t*>(multipliers->data());
  return matrix;
}

}  // namespace tlu::python
