// Handles on blocks. Each checks that its linear layers and vectors fit each other.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "cpu/scratch.h"
#include "python/weights.h"

namespace tlu::python {
namespace {

using namespace nb::literals;
template <int kCount>
using Linears = std::array<Handle<Linear>, kCount>;
using OptionalLinear = std::optional<Handle<Linear>>;

int64_t rows_of(const Handle<Linear>& linear) { return linear.view.weight.rows; }
int64_t columns_of(const Handle<Linear>& linear) { return linear.view.weight.columns; }

// Every block's sizes start with that of the hidden rows.
Handle<Block> start_block(int64_t hidden, std::initializer_list<int64_t> settings = {}) {
  Handle<Block> handle;
  handle.sizes = {hidden};
  handle.sizes.insert(handle.sizes.end(), settings);
  return handle;
}

// A block's linear layer, which must have this size if it is there.
Linear adopt_linear(Handle<Block>& handle, const OptionalLinear& linear, int64_t rows, int64_t columns) {
  handle.sizes.push_back(linear ? rows : 0);
  if (!linear) return {};
  require(rows_of(*linear) == rows && columns_of(*linear) == columns, "a projection does not fit its block");
  return handle.adopt(*linear);
}

Taps adopt_taps(Handle<Block>& handle, const Array& weights, const OptionalArray& bias, int64_t channels) {
  require(weights.ndim() == 2 && weights.shape(0) >= 2 && weights.shape(0) <= kMaxTaps,
          "a convolution must have from 2 to 64 taps");
  const int count = weights.shape(0);
  require_floats(weights, {count, channels});
  handle.arrays.push_back(weights);
  handle.sizes.push_back(count);
  return {static_cast<const float*>(weights.data()), adopt_vector(handle, bias, channels), count, channels};
}

Handle<Block> make_attention(const std::array<OptionalLinear, Attention::kLinears>& linears, int kv_heads,
                             int head_dim, float scale, float softcap, const OptionalArray& query_norm,
                             const OptionalArray& key_norm, const OptionalArray& value_norm,
                             const OptionalArray& frequencies, float amplitude, float growth,
                             int64_t growth_period) {
  const auto& [query, key, value, gate, output] = linears;
  require(query && output && (key || !value), "a projection is missing");
  const int64_t hidden = rows_of(*output), queries = columns_of(*output), keys = int64_t{kv_heads} * head_dim;
  const int64_t pairs = frequencies ? frequencies->size() : 0;
  require(in_range(kv_heads) && in_range(head_dim) && in_range(growth_period) && 2 * pairs <= head_dim,
          "a size is out of range");
  require(queries % keys == 0 && queries / head_dim <= kMaxHeads,
          "there must be at most 1,024 query heads, and the same number for each KV head");
  const bool has_channel_gates = !gate && rows_of(*query) == 2 * queries;
  Handle<Block> handle = start_block(hidden, {queries, kv_heads, head_dim});
  // A norm is over each head, or else over the whole projection.
  const auto norm = [&](const OptionalArray& gains, int64_t whole) {
    return adopt_norm(handle, gains, gains && int64_t(gains->size()) == whole ? whole : head_dim);
  };
  handle.view = Attention{
      {adopt_linear(handle, query, has_channel_gates ? 2 * queries : queries, hidden),
       adopt_linear(handle, key, keys, hidden), adopt_linear(handle, value, keys, hidden),
       adopt_linear(handle, gate, queries / head_dim, hidden), adopt_linear(handle, output, hidden, queries)},
      kv_heads,
      head_dim,
      scale,
      softcap,
      norm(query_norm, queries),
      norm(key_norm, keys),
      norm(value_norm, keys),
      {adopt_vector(handle, frequencies, pairs), int(pairs), amplitude},
      growth,
      growth_period};
  return handle;
}

Handle<Block> make_convolution(const Linears<Convolution::kLinears>& linears, const Array& weights,
                               const OptionalArray& bias) {
  const auto& [input, output] = linears;
  const int64_t hidden = columns_of(input);
  Handle<Block> handle = start_block(hidden);
  handle.view = Convolution{
      {adopt_linear(handle, input, 3 * hidden, hidden), adopt_linear(handle, output, hidden, hidden)},
      adopt_taps(handle, weights, bias, hidden)};
  return handle;
}

Handle<Block> make_delta_rule(const Linears<DeltaRule::kLinears>& linears, const Array& weights, int key_dim,
                              const Array& decay_scales, const Array& decay_biases, const Array& norm) {
  const auto& [mixed, gate, rate, decay, output] = linears;
  const int64_t hidden = columns_of(mixed), values = rows_of(gate), heads = rows_of(rate);
  const int64_t keys = rows_of(mixed) - values;
  require(key_dim > 0 && key_dim <= kMaxHeads && keys > 0 && keys % (2 * key_dim) == 0 &&
              heads % (keys / (2 * key_dim)) == 0 && values % heads == 0,
          "the heads do not fit the projections");
  Handle<Block> handle = start_block(hidden, {key_dim});
  handle.view =
      DeltaRule{{adopt_linear(handle, mixed, keys + values, hidden),
                 adopt_linear(handle, gate, values, hidden), adopt_linear(handle, rate, heads, hidden),
                 adopt_linear(handle, decay, heads, hidden), adopt_linear(handle, output, hidden, values)},
                adopt_taps(handle, weights, {}, keys + values),
                key_dim,
                adopt_vector(handle, decay_scales, heads),
                adopt_vector(handle, decay_biases, heads),
                adopt_norm(handle, norm, values / heads)};
  return handle;
}

Handle<Block> make_dense(const Linears<3>& linears, const OptionalLinear& output_gate,
                         Activation activation) {
  const auto& [gate, up, down] = linears;
  const int64_t hidden = columns_of(gate), width = rows_of(gate);
  Handle<Block> handle = start_block(hidden);
  handle.view =
      Dense{{adopt_linear(handle, gate, width, hidden), adopt_linear(handle, up, width, hidden),
             adopt_linear(handle, down, hidden, width), adopt_linear(handle, output_gate, 1, hidden)},
            activation};
  return handle;
}

Handle<Block> make_experts(const Handle<Linear>& router, const std::vector<Handle<Block>>& experts,
                           int chosen, bool renormalize, bool sigmoid, const OptionalArray& choice_bias,
                           const Array& scales, const OptionalArray& router_norm,
                           const OptionalArray& input_norm) {
  const int64_t hidden = columns_of(router), count = experts.size();
  require(chosen > 0 && chosen <= count && count <= kMaxExperts,
          "chosen or the number of experts is out of range");
  Handle<Block> handle = start_block(hidden, {chosen, router_norm.has_value(), input_norm.has_value()});
  Experts block{adopt_linear(handle, router, count, hidden),
                {},
                chosen,
                renormalize,
                sigmoid,
                adopt_vector(handle, choice_bias, count),
                adopt_vector(handle, scales, count),
                adopt_norm(handle, router_norm, hidden),
                adopt_norm(handle, input_norm, hidden)};
  const size_t own_sizes = handle.sizes.size();
  for (const Handle<Block>& expert : experts) {
    require(std::holds_alternative<Dense>(expert.view) && expert.sizes == experts[0].sizes &&
                expert.sizes[0] == hidden,
            "the experts must be MLPs of one size");
    handle.sizes.resize(own_sizes);  // One expert's are enough, and steps compare them.
    block.experts.push_back(std::get<Dense>(handle.adopt(expert)));
  }
  handle.view = std::move(block);
  return handle;
}

Handle<Block> make_parallel(const std::vector<Handle<Branch>>& branches) {
  require(!branches.empty(), "there must be a branch");
  Handle<Block> handle = start_block(branches[0].sizes[0], {int64_t(branches.size())});
  Parallel block;
  for (const Handle<Branch>& branch : branches) {
    const Block& inner = branch.view.block;
    require((std::holds_alternative<Dense>(inner) || std::holds_alternative<Experts>(inner)) &&
                branch.sizes[0] == handle.sizes[0],
            "the branches must be MLPs or experts on the same rows");
    block.branches.push_back(handle.adopt(branch));
  }
  handle.view = std::move(block);
  return handle;
}

Handle<Block> make_per_layer_gate(const Linears<PerLayerGate::kLinears>& linears, Activation activation) {
  const auto& [gate, output] = linears;
  const int64_t hidden = columns_of(gate), width = rows_of(gate);
  Handle<Block> handle = start_block(hidden);
  handle.view = PerLayerGate{
      {adopt_linear(handle, gate, width, hidden), adopt_linear(handle, output, hidden, width)}, activation};
  return handle;
}

// Notes how a block's linear layers read its input. Those of a Parallel block are in branches of their own.
struct Readers {
  Forms forms;

  void add(const Linear& linear) {
    require(!forms.groups || !linear.weight.scales || linear.weight.input_scales == forms.input_scales,
            "matrices with one input must share their input scales");
    forms.add(linear);
  }
  template <class Kind>
  void operator()(const Kind& block) {
    for (int linear = 0; linear < Kind::kOutput; ++linear) add(block.linears[linear]);
  }
  void operator()(const Dense& block) {
    for (int linear : {Dense::kGate, Dense::kUp, Dense::kOutputGate}) add(block.linears[linear]);
  }
  void operator()(const Experts& block) {
    add(block.router);
    for (const Dense& expert : block.experts) (*this)(expert);
  }
  void operator()(const Parallel&) {}
};

Handle<Branch> make_branch(const Handle<Block>& block, const OptionalArray& before,
                           const OptionalArray& after, float scale) {
  const int64_t hidden = block.sizes[0];
  Readers readers;
  std::visit(readers, block.view);
  Handle<Branch> handle;
  handle.sizes = {hidden, int64_t(block.view.index())};
  handle.view = {handle.adopt(block), adopt_norm(handle, before, hidden), adopt_norm(handle, after, hidden),
                 scale, readers.forms};
  return handle;
}

}  // namespace

void define_blocks(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh);
  nb::class_<Handle<Block>>(module, "Block");
  nb::class_<Handle<Branch>>(module, "Branch");
  module.def("attention", make_attention, "linears"_a, "kv_heads"_a, "head_dim"_a, "scale"_a, "softcap"_a,
             "query_norm"_a.none(), "key_norm"_a.none(), "value_norm"_a.none(), "frequencies"_a.none(),
             "amplitude"_a, "growth"_a, "growth_period"_a);
  module.def("convolution", make_convolution, "linears"_a, "weights"_a, "bias"_a.none());
  module.def("delta_rule", make_delta_rule, "linears"_a, "weights"_a, "key_dim"_a, "decay_scales"_a,
             "decay_biases"_a, "norm"_a);
  module.def("dense", make_dense, "linears"_a, "output_gate"_a.none(), "activation"_a);
  module.def("experts", make_experts, "router"_a, "experts"_a, "chosen"_a, "renormalize"_a, "sigmoid"_a,
             "choice_bias"_a.none(), "scales"_a, "router_norm"_a.none(), "input_norm"_a.none());
  module.def("parallel", make_parallel, "branches"_a);
  module.def("per_layer_gate", make_per_layer_gate, "linears"_a, "activation"_a);
  module.def("branch", make_branch, "block"_a, "before"_a.none(), "after"_a.none(), "scale"_a);
}

}  // namespace tlu::python
