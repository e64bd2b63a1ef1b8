// Python's handles on weights. Each is checked once, when it is made, and keeps its memory alive.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <vector>

#include "cpu/model.h"
#include "python/module.h"

namespace tlu::python {

using Array = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using OptionalArray = std::optional<Array>;
using OutputArray = nb::ndarray<nb::c_contig, nb::device::cpu>;

// A kernel's view of some arrays, and those arrays.
template <class View>
struct Handle {
  View view;
  std::vector<Array> arrays;
  // The kinds and sizes that a view must share with another to run in the same step, or a state to fit it.
  std::vector<int64_t> sizes;
  bool quantized = false;  // whether it has a quantised matrix

  template <class Part>
  const Part& adopt(const Handle<Part>& part) {
    arrays.insert(arrays.end(), part.arrays.begin(), part.arrays.end());
    sizes.insert(sizes.end(), part.sizes.begin(), part.sizes.end());
    quantized |= part.quantized;
    return part.view;
  }
};

constexpr int64_t kMaxSize = 1 << 24;

inline bool in_range(int64_t size) { return size > 0 && size <= kMaxSize; }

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

template <class Any>
void require_floats(const Any& array, std::initializer_list<int64_t> shape) {
  require(float_format(array) == Format::kFloat32, "an array must be float32");
  require_shape(array, shape);
}

template <class View>
const float* adopt_vector(Handle<View>& handle, const OptionalArray& array, int64_t size) {
  if (!array) return nullptr;
  require_floats(*array, {size});
  handle.arrays.push_back(*array);
  return static_cast<const float*>(array->data());
}

template <class View>
Norm adopt_norm(Handle<View>& handle, const OptionalArray& gains, int64_t size) {
  return {adopt_vector(handle, gains, size), size};
}

// The quantised matrix of this size that the two arrays hold.
Matrix quantized_matrix(const Array& codes, const Array& scales, int64_t rows, int64_t columns);

void define_weights(nb::module_& module);
void define_blocks(nb::module_& module);

}  // namespace tlu::python
