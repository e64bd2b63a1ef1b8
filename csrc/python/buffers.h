// What the CPU and CUDA entry points of the buffer kernels share.
#pragma once

#include <nanobind/stl/vector.h>

#include <vector>

#include "cpu/buffers.h"
#include "python/module.h"

namespace tlu::python {

using Input = nb::ndarray<nb::ro, nb::c_contig>;
using Output = nb::ndarray<nb::c_contig>;

// Raises ValueError unless `array` has memory on the device of `dst`, a device of this DLPack type.
template <class Array>
void require_device(const Array& array, const Output& dst, int device_type) {
  require(array.device_type() == device_type && array.device_id() == dst.device_id(),
          "a tensor is on the wrong device for this kernel");
  require(array.data() != nullptr || array.size() == 0, "a tensor has no memory");
}

// Describes the tensors as `rows` rows each, or raises ValueError.
RowJoin checked_join(const Output& dst, const std::vector<Input>& sources, int64_t rows, int device_type);

void define_cuda(nb::module_& module);

}  // namespace tlu::python
