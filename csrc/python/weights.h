// Python's handles on weights. Each is checked once, when it is made, and keeps its memory alive.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <vector>

#include "cpu/model.h"
#include "python/quantized.h"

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
  std::vector<std::shared_ptr<Deferred>> deferred = {};  // what its matrices point to

  template <class Part>
  const Part& adopt(const Handle<Part>& part) {
    arrays.insert(arrays.end(), part.arrays.begin(), part.arrays.end());
    sizes.insert(sizes.end(), part.sizes.begin(), part.sizes.end());
    deferred.insert(deferred.end(), part.deferred.begin(), part.deferred.end());
    return part.view;
  }
};

constexpr int64_t kMaxSize = 1 << 24;

inline bool in_range(int64_t size) { return size > 0 && size <= kMaxSize; }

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

void define_weights(nb::module_& module);
void define_blocks(nb::module_& module);
void define_converters(nb::module_& module, nb::class_<Kernels>& kernels);
void define_operators(nb::class_<Kernels>& kernels);
void define_sampling(nb::class_<Kernels>& kernels);

}  // namespace tlu::python
