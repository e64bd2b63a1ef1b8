// The Python module's parts. Each checks its arguments, releases the GIL and calls a kernel.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

namespace tlu::python {

namespace nb = nanobind;

// Raises ValueError unless `condition` holds.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void define_cuda(nb::module_& module);
void define_decoder(nb::module_& module);

}  // namespace tlu::python
