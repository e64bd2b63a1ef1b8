#include <nanobind/stl/optional.h>

#include <algorithm>
#include <optional>

#include "cuda/kernels.h"
#include "python/buffers.h"

namespace tlu::python {
namespace {

constexpr int kCuda = nb::device::cuda::value;
constexpr int64_t kMaxSize = 1 << 28;  // Rows and columns: the kernel counts them in 32 bits.

constexpr nb::dlpack::dtype half_float(nb::dlpack::dtype_code code) {
  return {static_cast<uint8_t>(code), 16, 1};
}
constexpr auto kFloat16 = half_float(nb::dlpack::dtype_code::Float);
constexpr auto kBfloat16 = half_float(nb::dlpack::dtype_code::Bfloat);

bool has_shape(const Input& array, std::initializer_list<int64_t> shape) {
  return std::equal(shape.begin(), shape.end(), array.shape_ptr(), array.shape_ptr() + array.ndim());
}

Format dense_format(const Input& weight, int64_t rows, int64_t columns) {
  require(has_shape(weight, {rows, columns}), "weight must be [rows, columns]");
  if (weight.dtype() == kBfloat16) return Format::kBFloat16;
  if (weight.dtype() == kFloat16) return Format::kFloat16;
  require(weight.dtype() == nb::dtype<float>(), "weight must be bfloat16, float16 or float32");
  return Format::kFloat32;
}

Format quantized_format(const Input& codes, const Input& scales, int64_t rows, int64_t columns) {
  const int64_t blocks = (rows + kBlockRows - 1) / kBlockRows;
  const int64_t groups = (columns + kGroupColumns - 1) / kGroupColumns;
  require(scales.dtype() == kFloat16 && has_shape(scales, {blocks, groups, kBlockRows}),
          "scales must be float16 [blocks, groups, 16]");
  const auto has_bits = [&](int bits) { return has_shape(codes, {blocks, groups, bits, kBlockRows, 4}); };
  require(codes.dtype() == nb::dtype<uint8_t>() && (has_bits(8) || has_bits(4)),
          "codes must be uint8 [blocks, groups, 8 or 4, 16, 4]");
  return has_bits(8) ? Format::kInt8 : Format::kInt4;
}

void matvec(const Output& out, const Input& x, const Input& weight, const std::optional<Input>& scales,
            uintptr_t stream) {
  require_device(out, out, kCuda);
  require_device(x, out, kCuda);
  require_device(weight, out, kCuda);
  if (scales) require_device(*scales, out, kCuda);
  require(x.dtype() == nb::dtype<float>() && x.ndim() == 2 && x.shape(0) <= cuda::kMaxTokens,
          "x must be float32 [at most 8 tokens, columns]");
  require(out.dtype() == nb::dtype<float>() && out.ndim() == 2 && out.shape(0) == x.shape(0),
          "out must be float32 [tokens, rows]");
  const int64_t tokens = x.shape(0), rows = out.shape(1), columns = x.shape(1);
  require(rows <= kMaxSize && columns <= kMaxSize, "a matrix has at most 2^28 rows and 2^28 columns");
  const cuda::Matvec job{
      static_cast<float*>(out.data()),
      static_cast<const float*>(x.data()),
      weight.data(),
      scales ? scales->data() : nullptr,
      scales ? quantized_format(weight, *scales, rows, columns) : dense_format(weight, rows, columns),
      static_cast<int>(tokens),
      static_cast<int>(rows),
      static_cast<int>(columns),
  };
  nb::gil_scoped_release release;
  cuda::matvec(job, {out.device_id(), reinterpret_cast<void*>(stream)});
}

void join_rows(const Output& dst, const std::vector<Input>& sources, int64_t rows, uintptr_t stream) {
  const RowJoin join = checked_join(dst, sources, rows, kCuda);
  nb::gil_scoped_release release;
  cuda::join_rows(join, {dst.device_id(), reinterpret_cast<void*>(stream)});
}

}  // namespace

void define_cuda(nb::module_& module) {
  module.def("cuda_load", cuda::load, nb::arg("device"));
  module.def("cuda_join_rows", join_rows, nb::arg("dst").noconvert(), nb::arg("sources").noconvert(),
             nb::arg("rows"), nb::arg("stream"));
  module.def("cuda_matvec", matvec, nb::arg("out").noconvert(), nb::arg("x").noconvert(),
             nb::arg("weight").noconvert(), nb::arg("scales").noconvert().none(), nb::arg("stream"));
}

}  // namespace tlu::python
