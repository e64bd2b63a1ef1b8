#include "python/weights.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "cpu/scratch.h"

namespace tlu::python {
namespace {

using namespace nb::literals;

Handle<Matrix> make_float_matrix(const Array& array) {
  require(array.ndim() == 2 && in_range(array.shape(0)) && in_range(array.shape(1)), "expected a matrix");
  const int64_t rows = array.shape(0), columns = array.shape(1);
  return {{array.data(), nullptr, float_format(array), rows, columns}, {array}};
}

Handle<Matrix> make_quantized_matrix(const Array& codes, const Array& scales,
                                     const OptionalArray& multipliers, const std::vector<int>& layout,
                                     int64_t rows, int64_t columns, const OptionalArray& input_scales) {
  require(in_range(rows) && in_range(columns), "a size is out of range");
  const Matrix matrix = quantized_matrix(codes, scales, multipliers, read_layout(layout), rows, columns);
  Handle<Matrix> handle{matrix, {codes, scales, multipliers.value_or(codes)}};
  handle.view.input_scales = adopt_vector(handle, input_scales, columns);
  return handle;
}

Handle<Linear> make_linear(const Handle<Matrix>& weight, const OptionalArray& a, const OptionalArray& b,
                           float scale, const OptionalArray& gain, const OptionalArray& bias) {
  Handle<Linear> handle;
  Linear& linear = handle.view;
  linear.weight = handle.adopt(weight);
  require(a.has_value() == b.has_value(), "a and b go together");
  if (a) {
    linear.a = handle.adopt(make_float_matrix(*a));
    const int64_t rows = linear.weight.rows, rank = linear.a.rows;
    require(linear.a.columns == linear.weight.columns && b->ndim() == 3 && int64_t(b->shape(1)) == rank,
            "a and b do not fit the weight");
    require_shape(*b, {divide_up(rows, kStripRows), rank, kStripRows});
    linear.b = {b->data(), nullptr, float_format(*b), rows, rank};
    handle.arrays.push_back(*b);
  }
  linear.scale = scale;
  linear.gain = adopt_vector(handle, gain, linear.weight.rows);
  linear.bias = adopt_vector(handle, bias, linear.weight.rows);
  return handle;
}

Handle<Decoder> make_decoder(const Handle<Matrix>& embedding, float embedding_scale,
                             const std::vector<std::pair<std::vector<Handle<Branch>>, float>>& layers,
                             float epsilon, const Array& norm, const Handle<Linear>& head, float logit_scale,
                             float logit_softcap) {
  const int64_t hidden = embedding.view.columns;
  require(head.view.weight.columns == hidden, "the head does not fit the embedding");
  require(!embedding.view.input_scales && !head.view.weight.input_scales,
          "the embedding and the head cannot be turned");
  Handle<Decoder> handle;
  handle.sizes = {hidden, head.view.weight.rows};
  handle.view = {handle.adopt(embedding),          embedding_scale,    {},          epsilon,
                 adopt_norm(handle, norm, hidden), handle.adopt(head), logit_scale, logit_softcap};
  for (const auto& [branches, scale] : layers) {
    require(!branches.empty(), "a layer needs a mixer");
    handle.sizes.push_back(branches.size());
    Layer& layer = handle.view.layers.emplace_back(Layer{{}, scale});
    for (const Handle<Branch>& branch : branches) {
      require(branch.sizes[0] == hidden, "a layer does not fit the embedding");
      require(is_mixer(branch.view.block) == layer.branches.empty(),
              "a layer is a mixer and then other blocks");
      if (const auto* gate = std::get_if<PerLayerGate>(&branch.view.block)) {
        const int64_t size = gate->linears[PerLayerGate::kGate].weight.rows;
        require(!handle.view.per_layer_size || handle.view.per_layer_size == size,
                "per-layer inputs have one size");
        handle.view.per_layer_size = size;
      }
      layer.branches.push_back(handle.adopt(branch));
    }
  }
  return handle;
}

}  // namespace

void define_weights(nb::module_& module) {
  nb::class_<Handle<Matrix>>(module, "Matrix");
  nb::class_<Handle<Linear>>(module, "Linear");
  nb::class_<Handle<Decoder>>(module, "Decoder");

  module.attr("strip_rows") = kStripRows;
  module.def("float_matrix", make_float_matrix, "data"_a.noconvert());
  module.def("quantized_matrix", make_quantized_matrix, "codes"_a.noconvert(), "scales"_a.noconvert(),
             "multipliers"_a.noconvert().none(), "layout"_a, "rows"_a, "columns"_a,
             "input_scales"_a.noconvert() = nb::none());
  module.def("linear", make_linear, "weight"_a, "a"_a.none(), "b"_a.none(), "scale"_a, "gain"_a.none(),
             "bias"_a.none());
  module.def("decoder", make_decoder, "embedding"_a, "embedding_scale"_a, "layers"_a, "epsilon"_a, "norm"_a,
             "head"_a, "logit_scale"_a, "logit_softcap"_a);
}

}  // namespace tlu::python
