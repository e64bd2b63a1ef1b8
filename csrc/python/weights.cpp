#include "python/weights.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "cpu/scratch.h"

namespace tlu::python {
namespace {

using namespace nb::literals;
using OptionalArray = std::optional<Array>;

Handle<Matrix> make_float_matrix(const Array& array) {
  require(array.ndim() == 2 && in_range(array.shape(0)) && in_range(array.shape(1)), "expected a matrix");
  const int64_t rows = array.shape(0), columns = array.shape(1);
  return {{array.data(), nullptr, float_format(array), rows, columns}, {array}};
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

// A block's linear layer, which must have this size.
const Linear& adopt_linear(Handle<Block>& handle, const Handle<Linear>& linear, int64_t rows,
                           int64_t columns) {
  require(linear.view.weight.rows == rows && linear.view.weight.columns == columns,
          "a projection does not fit its block");
  handle.sizes.insert(handle.sizes.end(), {rows, columns});
  return handle.adopt(linear);
}

// Every block's first projection reads the hidden rows.
int64_t hidden_size(const Handle<Block>& block) { return block.sizes[1]; }

Handle<Linear> make_linear(const Handle<Matrix>& weight, const OptionalArray& a, const OptionalArray& b,
                           float scale, const OptionalArray& gain, const OptionalArray& bias) {
  Handle<Linear> handle;
  Linear& linear = handle.view;
  linear.weight = handle.adopt(weight);
  require(a.has_value() == b.has_value(), "a and b go together");
  if (a) {
    linear.a = handle.adopt(make_float_matrix(*a));
    linear.b = handle.adopt(make_float_matrix(*b));
    require(linear.a.columns == linear.weight.columns && linear.b.rows == linear.weight.rows &&
                linear.a.rows <= linear.b.columns,
            "a and b do not fit the weight");
  }
  linear.scale = scale;
  linear.gain = adopt_vector(handle, gain, linear.weight.rows);
  linear.bias = adopt_vector(handle, bias, linear.weight.rows);
  return handle;
}

Handle<Block> make_attention(const std::array<Handle<Linear>, Attention::kLinears>& linears, int head_dim,
                             float scale, float softcap, const OptionalArray& query_norm,
                             const OptionalArray& key_norm, const OptionalArray& frequencies, float amplitude,
                             float growth, int64_t growth_period) {
  const int64_t queries = linears[Attention::kQuery].view.weight.rows;
  const int64_t keys = linears[Attention::kKey].view.weight.rows;
  const int64_t hidden = linears[Attention::kQuery].view.weight.columns;
  const int64_t pairs = frequencies ? frequencies->size() : 0;
  require(in_range(head_dim) && in_range(growth_period) && 2 * pairs <= head_dim, "a size is out of range");
  require(keys % head_dim == 0 && queries % keys == 0 && queries / head_dim <= kMaxHeads,
          "there must be at most 1,024 query heads, and the same number for each KV head");
  Handle<Block> handle;
  // A norm is over each head, or else over the whole projection.
  const auto norm = [&](const OptionalArray& gains, int64_t whole) {
    return adopt_norm(handle, gains, gains && int64_t(gains->size()) == whole ? whole : head_dim);
  };
  handle.view = Attention{{adopt_linear(handle, linears[Attention::kQuery], queries, hidden),
                           adopt_linear(handle, linears[Attention::kKey], keys, hidden),
                           adopt_linear(handle, linears[Attention::kValue], keys, hidden),
                           adopt_linear(handle, linears[Attention::kOutput], hidden, queries)},
                          head_dim,
                          scale,
                          softcap,
                          norm(query_norm, queries),
                          norm(key_norm, keys),
                          {adopt_vector(handle, frequencies, pairs), int(pairs), amplitude},
                          growth,
                          growth_period};
  handle.sizes.push_back(head_dim);
  return handle;
}

Handle<Block> make_dense(const std::array<Handle<Linear>, Dense::kLinears>& linears, Activation activation) {
  const Matrix& gate = linears[Dense::kGate].view.weight;
  Handle<Block> handle;
  handle.view = Dense{{adopt_linear(handle, linears[Dense::kGate], gate.rows, gate.columns),
                       adopt_linear(handle, linears[Dense::kUp], gate.rows, gate.columns),
                       adopt_linear(handle, linears[Dense::kDown], gate.columns, gate.rows)},
                      activation};
  return handle;
}

Handle<Block> make_experts(const Handle<Linear>& router, const std::vector<Handle<Block>>& experts,
                           int chosen, bool renormalize) {
  require(chosen > 0 && size_t(chosen) <= experts.size(), "chosen is out of range");
  Handle<Block> handle;
  Experts block{
      adopt_linear(handle, router, experts.size(), hidden_size(experts[0])), {}, chosen, renormalize};
  for (const Handle<Block>& expert : experts) {
    require(std::holds_alternative<Dense>(expert.view) && expert.sizes == experts[0].sizes,
            "the experts must be MLPs of one size");
    block.experts.push_back(std::get<Dense>(handle.adopt(expert)));
  }
  handle.view = std::move(block);
  handle.sizes = {int64_t(experts.size()), hidden_size(experts[0]), experts[0].sizes[0], chosen};
  return handle;
}

Handle<Residual> make_residual(const Handle<Block>& block, const OptionalArray& before,
                               const OptionalArray& after, float scale) {
  Handle<Residual> handle;
  handle.sizes = {hidden_size(block), int64_t(block.view.index())};
  handle.view = {handle.adopt(block), adopt_norm(handle, before, hidden_size(block)),
                 adopt_norm(handle, after, hidden_size(block)), scale, block.quantized};
  return handle;
}

Handle<Decoder> make_decoder(const Handle<Matrix>& embedding, float embedding_scale,
                             const std::vector<std::pair<Handle<Residual>, Handle<Residual>>>& layers,
                             float epsilon, const Array& norm, const Handle<Linear>& head, float logit_scale,
                             float logit_softcap) {
  const int64_t hidden = embedding.view.columns;
  require(head.view.weight.columns == hidden, "the head does not fit the embedding");
  Handle<Decoder> handle;
  handle.sizes = {hidden, head.view.weight.rows};
  handle.view = {handle.adopt(embedding),          embedding_scale,    {},          epsilon,
                 adopt_norm(handle, norm, hidden), handle.adopt(head), logit_scale, logit_softcap};
  for (const auto& [mixer, feed_forward] : layers) {
    require(mixer.sizes[0] == hidden && feed_forward.sizes[0] == hidden,
            "a layer does not fit the embedding");
    require(std::holds_alternative<Attention>(mixer.view.block) &&
                !std::holds_alternative<Attention>(feed_forward.view.block),
            "a layer is a mixer and then a feed-forward block");
    handle.view.layers.push_back({handle.adopt(mixer), handle.adopt(feed_forward)});
  }
  return handle;
}

}  // namespace

Matrix quantized_matrix(const Array& codes, const Array& scales, int64_t rows, int64_t columns) {
  require(in_range(rows) && in_range(columns), "a size is out of range");
  require(codes.dtype() == nb::dtype<uint8_t>() && float_format(scales) == Format::kFloat16,
          "codes must be uint8, and scales float16");
  const int64_t blocks = divide_up(rows, kBlockRows), groups = divide_up(columns, kGroupColumns);
  const int bits = codes.ndim() == 5 && codes.shape(2) == 4 ? 4 : 8;
  require_shape(codes, {blocks, groups, bits, kBlockRows, 4});
  require(codes.data(), "the codes have no memory");
  require_shape(scales, {blocks, groups, kBlockRows});
  return {codes.data(), scales.data(), bits == 4 ? Format::kInt4 : Format::kInt8, rows, columns};
}

void define_weights(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh);
  nb::class_<Handle<Matrix>>(module, "Matrix");
  nb::class_<Handle<Linear>>(module, "Linear");
  nb::class_<Handle<Block>>(module, "Block");
  nb::class_<Handle<Residual>>(module, "Residual");
  nb::class_<Handle<Decoder>>(module, "Decoder");

  module.def("float_matrix", make_float_matrix, "data"_a.noconvert());
  module.def(
      "quantized_matrix",
      [](const Array& codes, const Array& scales, int64_t rows, int64_t columns) {
        return Handle<Matrix>{quantized_matrix(codes, scales, rows, columns), {codes, scales}, {}, true};
      },
      "codes"_a.noconvert(), "scales"_a.noconvert(), "rows"_a, "columns"_a);
  module.def("linear", make_linear, "weight"_a, "a"_a.none(), "b"_a.none(), "scale"_a, "gain"_a.none(),
             "bias"_a.none());
  module.def("attention", make_attention, "linears"_a, "head_dim"_a, "scale"_a, "softcap"_a,
             "query_norm"_a.none(), "key_norm"_a.none(), "frequencies"_a.none(), "amplitude"_a, "growth"_a,
             "growth_period"_a);
  module.def("dense", make_dense, "linears"_a, "activation"_a);
  module.def("experts", make_experts, "router"_a, "experts"_a, "chosen"_a, "renormalize"_a);
  module.def("residual", make_residual, "block"_a, "before"_a.none(), "after"_a.none(), "scale"_a);
  module.def("decoder", make_decoder, "embedding"_a, "embedding_scale"_a, "layers"_a, "epsilon"_a, "norm"_a,
             "head"_a, "logit_scale"_a, "logit_softcap"_a);
}

}  // namespace tlu::python
