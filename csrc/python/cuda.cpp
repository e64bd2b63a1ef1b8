#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "cuda/kernels.h"
#include "python/quantized.h"

namespace tlu::python {
namespace {

using Input = nb::ndarray<nb::ro, nb::c_contig>;
using Output = nb::ndarray<nb::c_contig>;

constexpr int64_t kMaxSize = 1 << 28;  // Rows and columns: the kernel counts them in 32 bits.

// Raises ValueError unless `array` has memory on the same card as `out`.
template <class Array>
void require_device(const Array& array, const Output& out) {
  require(array.device_type() == nb::device::cuda::value && array.device_id() == out.device_id(),
          "a tensor is on the wrong device for this kernel");
  require(array.data() != nullptr || array.size() == 0, "a tensor has no memory");
}

Matrix float_matrix(const Input& weight, int64_t rows, int64_t columns) {
  require_shape(weight, {rows, columns});
  return {weight.data(), nullptr, float_format(weight), rows, columns};
}

void matvec(const Output& out, const Input& x, const Input& weight, const std::optional<Input>& scales,
            const std::optional<Input>& multipliers, const std::vector<int>& layout, uintptr_t stream) {
  require_device(out, out);
  require_device(x, out);
  require_device(weight, out);
  if (scales) require_device(*scales, out);
  if (multipliers) require_device(*multipliers, out);
  require(x.dtype() == nb::dtype<float>() && x.ndim() == 2 && x.shape(0) <= cuda::kMaxTokens,
          "x must be float32 [at most 8 tokens, columns]");
  require(out.dtype() == nb::dtype<float>() && out.ndim() == 2 && out.shape(0) == x.shape(0),
          "out must be float32 [tokens, rows]");
  const int64_t tokens = x.shape(0), rows = out.shape(1), columns = x.shape(1);
  require(rows <= kMaxSize && columns <= kMaxSize, "a matrix has at most 2^28 rows and 2^28 columns");
  const Matrix matrix =
      scales ? quantized_matrix(weight, *scales, multipliers, read_layout(layout), rows, columns)
             : float_matrix(weight, rows, columns);
  const cuda::Matvec job{static_cast<float*>(out.data()), static_cast<const float*>(x.data()), matrix,
                         static_cast<int>(tokens)};
  nb::gil_scoped_release release;
  cuda::matvec(job, {out.device_id(), reinterpret_cast<void*>(stream)});
}

}  // namespace

void define_cuda(nb::module_& module) {
  module.def("cuda_load", cuda::load, nb::arg("device"));
  module.def("cuda_matvec", matvec, nb::arg("out").noconvert(), nb::arg("x").noconvert(),
             nb::arg("weight").noconvert(), nb::arg("scales").noconvert().none(),
             nb::arg("multipliers").noconvert().none(), nb::arg("layout"), nb::arg("stream"));
}

}  // namespace tlu::python
