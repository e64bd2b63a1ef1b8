#include "binding/weights.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "cpu/scratch.h"

namespace tlu::binding {
namespace {

using namespace nb::literals;
using MatrixHandle = Handle<Matrix>;
using LinearHandle = Handle<Linear>;
using OptionalArray = std::optional<Array>;

bool in_range(int64_t size) { return size > 0 && size <= kMaxSize; }

Matrix float_matrix(const Array& array) {
  require(array.ndim() == 2 && in_range(array.shape(0)) && in_range(array.shape(1)), "expected a matrix");
  return {array.data(), nullptr, float_format(array), int64_t(array.shape(0)), int64_t(array.shape(1))};
}

template <class View>
const float* adopt_vector(Handle<View>& handle, const OptionalArray& array, int64_t size) {
  if (!array) return nullptr;
  require_floats(*array, {size});
  handle.arrays.push_back(*array);
  return static_cast<const float*>(array->data());
}

Architecture make_architecture(int hidden, int inner, int heads, int kv_heads, int head_dim, float epsilon,
                               Activation activation, float attention_scale, float attention_softcap,
                               float logit_softcap) {
  for (int size : {hidden, inner, heads, kv_heads, head_dim})
    require(in_range(size), "a size is out of range");
  require(heads % kv_heads == 0 && heads / kv_heads <= kQueryRows,
          "a KV head must have 1 to 256 query heads");
  return {hidden,  inner,      heads,           kv_heads,          head_dim,
          epsilon, activation, attention_scale, attention_softcap, logit_softcap};
}

LinearHandle make_linear(const MatrixHandle& weight, const OptionalArray& a, const OptionalArray& b,
                         float scale, const OptionalArray& gain, const OptionalArray& bias) {
  LinearHandle handle;
  Linear& linear = handle.view;
  linear.weight = handle.adopt(weight);
  require(a.has_value() == b.has_value(), "a and b go together");
  if (a) {
    linear.a = handle.adopt(MatrixHandle{float_matrix(*a), {*a}});
    linear.b = handle.adopt(MatrixHandle{float_matrix(*b), {*b}});
    require(linear.a.columns == linear.weight.columns && linear.b.rows == linear.weight.rows &&
                linear.a.rows <= linear.b.columns,
            "a and b do not fit the weight");
  }
  linear.scale = scale;
  linear.gain = adopt_vector(handle, gain, linear.weight.rows);
  linear.bias = adopt_vector(handle, bias, linear.weight.rows);
  return handle;
}

LayerHandle make_layer(const Architecture& model, const std::array<LinearHandle, kProjections>& linears,
                       const std::array<OptionalArray, kNorms>& norms, const OptionalArray& frequencies,
                       float amplitude, int64_t window) {
  LayerHandle handle{{{}, model}, {}};
  Layer& layer = handle.view.part;
  const int64_t queries = int64_t{model.heads} * model.head_dim,
                keys = int64_t{model.kv_heads} * model.head_dim;
  const int64_t rows[] = {queries, keys, keys, model.hidden, model.inner, model.inner, model.hidden};
  for (int i = 0; i < kProjections; ++i) {
    layer.linears[i] = handle.adopt(linears[i]);
    const int64_t columns = i == kOutput ? queries : i == kDown ? model.inner : model.hidden;
    require(layer.linears[i].weight.rows == rows[i] && layer.linears[i].weight.columns == columns,
            "a projection does not fit the architecture");
  }
  require(norms[kBeforeAttention] && norms[kBeforeMlp], "attention and the MLP each need a norm before them");
  for (int i = 0; i < kNorms; ++i) {
    layer.norms[i] =
        adopt_vector(handle, norms[i], i == kQueryNorm || i == kKeyNorm ? model.head_dim : model.hidden);
  }
  const int64_t pairs = frequencies ? frequencies->size() : 0;
  require(2 * pairs <= model.head_dim && in_range(window), "the rope or the window is out of range");
  layer.rope = {adopt_vector(handle, frequencies, pairs), int(pairs), amplitude};
  layer.window = window;
  return handle;
}

StackHandle make_stack(const std::vector<LayerHandle>& layers) {
  require(!layers.empty(), "a stack needs a layer");
  StackHandle handle{{{}, layers[0].view.architecture}, {}};
  for (const LayerHandle& layer : layers) {
    require_same(layer.view.architecture, handle.view.architecture);
    handle.view.part.push_back(handle.adopt(layer).part);
  }
  return handle;
}

HeadHandle make_head(const Architecture& model, const Array& norm, const LinearHandle& linear) {
  require(linear.view.weight.columns == model.hidden, "the head does not fit the architecture");
  HeadHandle handle{{{}, model}, {}};
  handle.view.part = {adopt_vector(handle, norm, model.hidden), handle.adopt(linear)};
  return handle;
}

}  // namespace

Matrix quantized_matrix(const Array& codes, const Array& scales, int64_t rows, int64_t columns) {
  require(in_range(rows) && in_range(columns), "a size is out of range");
  require(codes.dtype() == nb::dtype<uint8_t>() && float_format(scales) == Format::kFloat16,
          "codes must be uint8, and scales float16");
  const int64_t blocks = ceiling_divide(rows, kBlockRows), groups = ceiling_divide(columns, kGroupColumns);
  const int bits = codes.ndim() == 5 && codes.shape(2) == 4 ? 4 : 8;
  require_shape(codes, {blocks, groups, bits, kBlockRows, 4});
  require(codes.data(), "the codes have no memory");
  require_shape(scales, {blocks, groups, kBlockRows});
  return {codes.data(), scales.data(), bits == 4 ? Format::kInt4 : Format::kInt8, rows, columns};
}

void bind_weights(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh);
  nb::class_<Architecture>(module, "Architecture");
  nb::class_<MatrixHandle>(module, "Matrix");
  nb::class_<LinearHandle>(module, "Linear");
  nb::class_<LayerHandle>(module, "Layer");
  nb::class_<StackHandle>(module, "Stack");
  nb::class_<HeadHandle>(module, "Head");

  module.def("architecture", make_architecture, "hidden"_a, "inner"_a, "heads"_a, "kv_heads"_a, "head_dim"_a,
             "epsilon"_a, "activation"_a, "attention_scale"_a, "attention_softcap"_a, "logit_softcap"_a);
  module.def(
      "float_matrix", [](const Array& data) { return MatrixHandle{float_matrix(data), {data}}; },
      "data"_a.noconvert());
  module.def(
      "quantized_matrix",
      [](const Array& codes, const Array& scales, int64_t rows, int64_t columns) {
        return MatrixHandle{quantized_matrix(codes, scales, rows, columns), {codes, scales}};
      },
      "codes"_a.noconvert(), "scales"_a.noconvert(), "rows"_a, "columns"_a);
  module.def("linear", make_linear, "weight"_a, "a"_a.none(), "b"_a.none(), "scale"_a, "gain"_a.none(),
             "bias"_a.none());
  module.def("layer", make_layer, "architecture"_a, "linears"_a, "norms"_a, "frequencies"_a.none(),
             "amplitude"_a, "window"_a);
  module.def("stack", make_stack, "layers"_a);
  module.def("head", make_head, "architecture"_a, "norm"_a, "linear"_a);
}

}  // namespace tlu::binding
