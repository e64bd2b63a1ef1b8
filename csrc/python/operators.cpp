// The kernels that run between torch's own operators, and so on torch's threads.
#include <nanobind/stl/optional.h>

#include "cpu/causal_attention.h"
#include "cpu/product.h"
#include "cpu/team.h"
#include "python/weights.h"

namespace tlu::python {
namespace {

using namespace nb::literals;

const float* floats(const Array& array, std::initializer_list<int64_t> shape) {
  require_floats(array, shape);
  return static_cast<const float*>(array.data());
}

float* floats(const OutputArray& array, std::initializer_list<int64_t> shape) {
  require_floats(array, shape);
  return static_cast<float*>(array.data());
}

// out = x @ matrix.T + bias, or x @ matrix if `transposed`.
void multiply(const Kernels& kernels, int threads, const Handle<Matrix>& matrix, const Array& x,
              const OutputArray& out, bool transposed, const OptionalArray& bias, int terms) {
  require(x.ndim() == 2 && in_range(x.shape(0)), "the number of tokens is out of range");
  require(!transposed || !matrix.view.input_scales, "the caller has to rotate a transposed product back");
  require(!matrix.view.deferred, "the matrix has to be repacked first");
  require(!transposed || !bias, "a transposed product has no bias");
  require(terms == 1 || (terms == 2 && !matrix.view.input_scales), "the input cannot have that many terms");
  const int tokens = x.shape(0);
  const int64_t rows = matrix.view.rows, columns = matrix.view.columns;
  Linear linear{matrix.view, {}, {}};
  if (bias) linear.bias = floats(*bias, {rows});
  const float* input = floats(x, {tokens, transposed ? rows : columns});
  float* output = floats(out, {tokens, transposed ? columns : rows});
  nb::gil_scoped_release release;
  const OnTorchThreads borrowed;
  if (transposed) return project_backward({kernels, threads}, matrix.view, input, tokens, output);
  project({kernels, threads}, linear, input, tokens, output, terms);
}

CausalAttention checked_attention(const Array& queries, const Array& keys, const Array& values, int window,
                                  float softcap, const OutputArray& out, const OutputArray& log_totals) {
  require(queries.ndim() == 4 && std::all_of(queries.shape_ptr(), queries.shape_ptr() + 4, in_range),
          "queries must be [kv_heads, tokens, heads, head_dim]");
  const int kv_heads = queries.shape(0), tokens = queries.shape(1), heads = queries.shape(2),
            size = queries.shape(3);
  require(kv_heads <= kMaxHeads && heads <= kMaxHeads && size <= kMaxHeadDim && in_range(window),
          "the heads or the window are out of range");
  return {floats(queries, {kv_heads, tokens, heads, size}),
          floats(keys, {kv_heads, tokens, size}),
          floats(values, {kv_heads, tokens, size}),
          kv_heads,
          tokens,
          heads,
          size,
          window,
          softcap,
          floats(out, {kv_heads, tokens, heads, size}),
          floats(log_totals, {kv_heads, tokens, heads})};
}

void attend(const Kernels& kernels, int threads, const Array& queries, const Array& keys, const Array& values,
            int window, float softcap, const OutputArray& out, const OutputArray& log_totals) {
  const CausalAttention a = checked_attention(queries, keys, values, window, softcap, out, log_totals);
  nb::gil_scoped_release release;
  const OnTorchThreads borrowed;
  attend_causally({kernels, threads}, a);
}

// `entry_gradients` are the keys' and then the values', each in parts.
void attend_backward(const Kernels& kernels, int threads, const Array& queries, const Array& keys,
                     const Array& values, int window, float softcap, const OutputArray& out,
                     const OutputArray& log_totals, const Array& out_gradients,
                     const OutputArray& query_gradients, const OutputArray& entry_gradients) {
  const CausalAttention a = checked_attention(queries, keys, values, window, softcap, out, log_totals);
  require(entry_gradients.ndim() == 5 && in_range(entry_gradients.shape(1)), "the parts are out of range");
  const int parts = entry_gradients.shape(1);
  float* entries = floats(entry_gradients, {2, parts, a.kv_heads, a.tokens, a.head_dim});
  const AttentionGradients gradients{floats(out_gradients, {a.kv_heads, a.tokens, a.heads, a.head_dim}),
                                     floats(query_gradients, {a.kv_heads, a.tokens, a.heads, a.head_dim}),
                                     entries, entries + entry_gradients.size() / 2, parts};
  nb::gil_scoped_release release;
  const OnTorchThreads borrowed;
  attend_causally_backward({kernels, threads}, a, gradients);
}

}  // namespace

void define_operators(nb::class_<Kernels>& kernels) {
  kernels
      .def("multiply", multiply, "threads"_a, "matrix"_a, "x"_a.noconvert(), "out"_a.noconvert(),
           "transposed"_a, "bias"_a.noconvert() = nb::none(), "terms"_a = 1)
      .def("attend", attend, "threads"_a, "queries"_a.noconvert(), "keys"_a.noconvert(),
           "values"_a.noconvert(), "window"_a, "softcap"_a, "out"_a.noconvert(), "log_totals"_a.noconvert())
      .def("attend_backward", attend_backward, "threads"_a, "queries"_a.noconvert(), "keys"_a.noconvert(),
           "values"_a.noconvert(), "window"_a, "softcap"_a, "out"_a.noconvert(), "log_totals"_a.noconvert(),
           "out_gradients"_a.noconvert(), "query_gradients"_a.noconvert(), "entry_gradients"_a.noconvert());
}

}  // namespace tlu::python
