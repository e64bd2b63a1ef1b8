// The decoder's kernels, as methods of one instruction set.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "binding/weights.h"
#include "cpu/instruction_sets.h"
#include "cpu/platform.h"
#include "cpu/scratch.h"
#include "cpu/team.h"

namespace tlu::binding {
namespace {

using namespace nb::literals;

// (layers, cache, slot, position, window, tokens)
using SegmentArguments = std::tuple<const StackHandle*, OutputArray, int64_t, int64_t, int64_t, int>;

Segment check_segment(const SegmentArguments& arguments, const StackHandle& first) {
  const auto& [stack, cache, slot, position, window, tokens] = arguments;
  require(stack && cache.ndim() == 5, "a segment needs layers and a cache");
  const Architecture& model = first.view.architecture;
  require_same(stack->view.architecture, model);
  const int64_t layers = first.view.part.size(), capacity = cache.shape(3);
  require(stack->view.part.size() == first.view.part.size(), "the segments have different layers");
  require_shape(cache, {2, layers, model.kv_heads, capacity, model.head_dim});
  require(tokens > 0 && slot >= 0 && slot <= capacity - tokens, "the tokens do not fit the cache");
  require(position >= 0 && position <= kMaxSize && window > 0, "the position or the window is out of range");
  return {stack->view.part.data(),
          {cache.data(), float_format(cache), layers, capacity},
          slot,
          position,
          window,
          tokens};
}

void call_layers(const Kernels& kernels, int threads, const std::vector<SegmentArguments>& arguments,
                 const OutputArray& hidden, const std::optional<OutputArray>& trace, bool last_only) {
  require(!arguments.empty() && std::get<0>(arguments[0]), "there are no layers to run");
  const StackHandle& first = *std::get<0>(arguments[0]);
  std::vector<Segment> segments;
  int64_t tokens = 0;
  for (const SegmentArguments& segment : arguments) {
    segments.push_back(check_segment(segment, first));
    tokens += segments.back().tokens;
  }
  const Architecture& model = first.view.architecture;
  require(tokens <= kMaxSize, "there are too many tokens");
  require_floats(hidden, {tokens, model.hidden});
  if (trace) require_floats(*trace, {segments[0].cache.layers, tokens, model.hidden});
  require(!(trace && last_only), "a trace needs every token");
  float* rows = static_cast<float*>(hidden.data());
  nb::gil_scoped_release release;
  if (last_only) return run_layers_for_last({kernels, threads}, model, segments, rows);
  run_layers({kernels, threads}, model, segments, rows, trace ? static_cast<float*>(trace->data()) : nullptr);
}

void call_head(const Kernels& kernels, int threads,
               const std::vector<std::pair<const HeadHandle*, int>>& heads, const Array& hidden,
               const OutputArray& logits) {
  require(!heads.empty() && heads[0].first, "there is no head to run");
  const Architecture& model = heads[0].first->view.architecture;
  std::vector<HeadSegment> segments;
  int64_t tokens = 0;
  for (const auto& [head, count] : heads) {
    require(head && count > 0, "a segment needs a head and a token");
    require_same(head->view.architecture, model);
    segments.push_back({&head->view.part, count});
    tokens += count;
  }
  require(tokens <= kMaxSize, "there are too many tokens");
  require_floats(hidden, {tokens, model.hidden});
  for (const HeadSegment& segment : segments)
    require_floats(logits, {tokens, segment.head->linear.weight.rows});
  nb::gil_scoped_release release;
  run_head({kernels, threads}, model, segments, static_cast<const float*>(hidden.data()),
           static_cast<float*>(logits.data()));
}

void take_rows(const Kernels& kernels, const Handle<Matrix>& matrix, const std::vector<int64_t>& rows,
               const OutputArray& out) {
  require_floats(out, {int64_t(rows.size()), matrix.view.columns});
  for (int64_t row : rows) require(row >= 0 && row < matrix.view.rows, "a row is out of range");
  for (size_t i = 0; i < rows.size(); ++i) {
    kernels.widen_row(matrix.view, rows[i], static_cast<float*>(out.data()) + i * matrix.view.columns);
  }
}

void quantize(const Kernels& kernels, int threads, const Handle<Matrix>& matrix, const OutputArray& codes,
              const OutputArray& scales) {
  const Matrix& source = matrix.view;
  require(!source.scales, "the matrix is quantised already");
  const Matrix target = quantized_matrix(Array(codes), Array(scales), source.rows, source.columns);
  nb::gil_scoped_release release;
  parallel_for(threads, ceiling_divide(source.rows, kBlockRows), [&](int64_t block) {
    kernels.quantize_block(source, block, target.format == Format::kInt4 ? 4 : 8,
                           static_cast<uint8_t*>(codes.data()), scales.data());
  });
}

// Runs probe(task) in even shares on the team, and adds up the work done.
template <class Probe>
int64_t run_probe(int threads, const Probe& probe) {
  require(threads > 0 && threads <= 1024, "the thread count is out of range");
  nb::gil_scoped_release release;
  const int tasks = 8 * threads;
  std::vector<int64_t> done(tasks);
  parallel_for(threads, tasks, [&](int64_t task) { done[task] = probe(task, tasks); });
  return std::accumulate(done.begin(), done.end(), int64_t{0});
}

int64_t probe_reading(const Kernels& kernels, int threads, const Array& data, int streams) {
  require(streams > 0 && data.data(), "there must be a stream, and memory to read");
  return run_probe(threads, [&](int64_t task, int tasks) {
    const int64_t share = data.nbytes() / tasks / 64 * 64;
    return kernels.probe_reading(static_cast<const uint8_t*>(data.data()) + task * share, share, streams);
  });
}

int64_t probe_arithmetic(const Kernels& kernels, int threads, bool integers) {
  constexpr int64_t kRounds = 1 << 18;
  return run_probe(threads, [&](int64_t, int) {
    return (integers ? kernels.probe_integers : kernels.probe_floats)(kRounds);
  });
}

}  // namespace

void bind_decoder(nb::module_& module) {
  bind_weights(module);
  nb::class_<Kernels>(module, "Kernels")
      .def_prop_ro("name", [](const Kernels& kernels) { return kernels.name; })
      .def("run_layers", call_layers, "threads"_a, "segments"_a.noconvert(), "hidden"_a.noconvert(),
           "trace"_a.noconvert().none(), "last_only"_a = false)
      .def("run_head", call_head, "threads"_a, "heads"_a, "hidden"_a.noconvert(), "logits"_a.noconvert())
      .def("take_rows", take_rows, "matrix"_a, "rows"_a, "out"_a.noconvert())
      .def("quantize", quantize, "threads"_a, "matrix"_a, "codes"_a.noconvert(), "scales"_a.noconvert())
      .def("probe_reading", probe_reading, "threads"_a, "data"_a.noconvert(), "streams"_a)
      .def("probe_arithmetic", probe_arithmetic, "threads"_a, "integers"_a);
  module.def(
      "prefer_huge_pages",
      [](const OutputArray& data) { platform::prefer_huge_pages(data.data(), data.nbytes()); },
      "data"_a.noconvert());
  module.def("supported_kernels", supported_kernels, nb::rv_policy::reference);
}

}  // namespace tlu::binding
