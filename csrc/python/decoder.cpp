// The decoder's kernels, as methods of one instruction set.
#include "cpu/decoder.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "cpu/instruction_sets.h"
#include "cpu/platform.h"
#include "cpu/product.h"
#include "cpu/scratch.h"
#include "cpu/team.h"
#include "python/weights.h"

namespace tlu::python {
namespace {

using namespace nb::literals;

using States = Handle<std::vector<State>>;
// (decoder, states, position, tokens, source, target, per_layer)
using SegmentArguments =
    std::tuple<const Handle<Decoder>*, const States*, int64_t, int, int, int, OptionalArray>;

// (buffer, start, window, the buffer with the kept tokens, their number)
using StateArguments = std::tuple<OutputArray, int64_t, int64_t, std::optional<OutputArray>, int64_t>;

Format state_format(const OutputArray& buffer) {
  if (buffer.dtype() != nb::dtype<uint8_t>()) return float_format(buffer);
  require(buffer.data() || buffer.size() == 0, "an array has no memory");
  return Format::kInt8;
}

bool holds_entries(const OutputArray& first, int64_t count, const OutputArray& like) {
  return first.ndim() == 4 && state_format(first) == state_format(like) && first.shape(0) == 2 &&
         first.shape(1) == like.shape(1) && first.shape(3) == like.shape(3) && count > 0 &&
         count <= int64_t(first.shape(2));
}

// Its sizes are each layer's KV heads, or 0 for snapshots.
States make_states(const std::vector<StateArguments>& layers) {
  States handle;
  for (const auto& [buffer, start, window, first, kept] : layers) {
    const size_t axes = buffer.ndim();
    const bool is_cache = axes == 4 && buffer.shape(0) == 2 && buffer.shape(1) > 0;
    require(is_cache || (axes == 2 && float_format(buffer) == Format::kFloat32),
            "a state must be [2, kv_heads, capacity, head_dim], or float32 [slots, size]");
    require(!is_cache || (start >= 0 && start <= kMaxSize && window > 0 && window <= kMaxSize),
            "a cache's start or window is out of range");
    const Format format = state_format(buffer);
    const int64_t size = buffer.shape(axes - 1) - (format == Format::kInt8 ? int8_entry_bytes(0) : 0);
    require(format != Format::kInt8 || size <= kMaxInt8HeadDim, "the heads are too large for an int8 cache");
    handle.view.push_back({buffer.data(), format, int64_t(buffer.shape(axes - 2)), size, start, window});
    handle.arrays.push_back(Array(buffer));
    if (kept) {
      require(is_cache && first && holds_entries(*first, kept, buffer),
              "the kept tokens do not fit the cache");
      State& state = handle.view.back();
      state.kept = kept, state.kept_data = first->data(), state.kept_capacity = first->shape(2);
      handle.arrays.push_back(Array(*first));
    }
    handle.sizes.push_back(is_cache ? buffer.shape(1) : 0);
  }
  return handle;
}

void check_state(const Segment& segment, const Block& mixer, const State& state, int64_t kv_heads) {
  if (const auto* attention = std::get_if<Attention>(&mixer)) {
    require(kv_heads == attention->kv_heads && state.size == attention->head_dim,
            "a cache does not fit its layer");
    require(
        segment.position >= state.start && segment.position - state.start + segment.tokens <= state.capacity,
        "the tokens do not fit the cache");
    return;
  }
  const auto* rule = std::get_if<DeltaRule>(&mixer);
  require(!kv_heads && state.size == (rule ? rule->state_size() : std::get<Convolution>(mixer).state_size()),
          "the snapshots do not fit their layer");
  const auto [low, high] = std::minmax(segment.source, segment.target);
  require(0 <= low && low < high && high < state.capacity, "source and target must be two of the snapshots");
}

Segment check_segment(const SegmentArguments& arguments, const Handle<Decoder>* first) {
  const auto& [decoder, states, position, tokens, source, target, per_layer] = arguments;
  require(decoder && states, "a segment needs a decoder and states");
  require(decoder == first || decoder->sizes == first->sizes, "the decoders belong to different models");
  const std::vector<Layer>& layers = decoder->view.layers;
  require(!layers.empty() && states->view.size() == layers.size(), "there must be layers, each with a state");
  require(tokens > 0 && position >= 0 && position <= kMaxSize, "the position or the tokens are out of range");
  require(per_layer.has_value() == (decoder->view.per_layer_size > 0),
          "per-layer inputs do not fit the layers");
  if (per_layer) require_floats(*per_layer, {tokens, int64_t(layers.size()), decoder->view.per_layer_size});
  const Segment segment{&decoder->view,
                        states->view.data(),
                        position,
                        tokens,
                        source,
                        target,
                        per_layer ? static_cast<const float*>(per_layer->data()) : nullptr};
  for (size_t i = 0; i < layers.size(); ++i)
    check_state(segment, layers[i].branches[0].block, states->view[i], states->sizes[i]);
  return segment;
}

void check_ids(const Decoder& decoder, const int64_t* ids, int64_t count) {
  const auto is_token = [&](int64_t id) { return id >= 0 && id < decoder.embedding.rows; };
  require(std::all_of(ids, ids + count, is_token), "a token id is out of range");
}

// The inputs are `ids`, or else `hidden`, whose first rows then become the last layer's outputs: all of them
// with `all_rows`. `logits` has a row for each segment, or no row if they are not wanted.
void step(const Kernels& kernels, int threads, const std::vector<SegmentArguments>& arguments,
          const std::optional<std::vector<int64_t>>& ids, const std::optional<OutputArray>& hidden,
          const OutputArray& logits, bool all_rows) {
  require(!arguments.empty(), "a step needs a segment");
  std::vector<Segment> segments;
  int64_t tokens = 0;
  for (const SegmentArguments& segment : arguments) {
    segments.push_back(check_segment(segment, std::get<0>(arguments[0])));
    tokens += segments.back().tokens;
  }
  const Decoder& decoder = *segments[0].decoder;
  const bool has_logits = logits.size() > 0;
  require(tokens <= kMaxSize, "there are too many tokens");
  require(ids ? !hidden && int64_t(ids->size()) == tokens : hidden.has_value(), "each token needs one input");
  require(!(all_rows && has_logits), "logits are for each segment's last row alone");
  if (hidden) require_floats(*hidden, {tokens, decoder.hidden()});
  require_floats(logits, {has_logits ? int64_t(segments.size()) : 0, decoder.head.weight.rows});

  nb::gil_scoped_release release;
  thread_local Scratch<float> embedded;
  float* rows = hidden ? static_cast<float*>(hidden->data()) : embedded.reserve(tokens * decoder.hidden());
  for (int64_t i = 0, first = 0; ids && i < int64_t(segments.size()); first += segments[i++].tokens) {
    check_ids(*segments[i].decoder, &(*ids)[first], segments[i].tokens);
    embed(kernels, *segments[i].decoder, &(*ids)[first], segments[i].tokens, rows + first * decoder.hidden());
  }
  const Outputs outputs = all_rows     ? Outputs::kAll
                          : has_logits ? Outputs::kLastOfEachSegment
                                       : Outputs::kNone;
  run_layers({kernels, threads}, segments, outputs, rows);
  if (has_logits)
    run_head({kernels, threads}, last_tokens(segments), rows, static_cast<float*>(logits.data()));
}

void call_embed(const Kernels& kernels, const Handle<Decoder>& decoder, const std::vector<int64_t>& ids,
                const OutputArray& hidden) {
  require_floats(hidden, {int64_t(ids.size()), decoder.view.hidden()});
  check_ids(decoder.view, ids.data(), ids.size());
  embed(kernels, decoder.view, ids.data(), ids.size(), static_cast<float*>(hidden.data()));
}

void call_head(const Kernels& kernels, int threads, const Handle<Decoder>& decoder, const Array& hidden,
               const OutputArray& logits) {
  require(hidden.ndim() == 2 && in_range(hidden.shape(0)), "the number of tokens is out of range");
  const int tokens = hidden.shape(0);
  require_floats(hidden, {tokens, decoder.view.hidden()});
  require_floats(logits, {tokens, decoder.view.head.weight.rows});
  nb::gil_scoped_release release;
  run_head({kernels, threads}, {{&decoder.view, nullptr, 0, tokens}},
           static_cast<const float*>(hidden.data()), static_cast<float*>(logits.data()));
}

void call_project(const Kernels& kernels, int threads, const Handle<Linear>& linear, const Array& x,
                  const OutputArray& out) {
  require(x.ndim() == 2 && in_range(x.shape(0)), "the number of tokens is out of range");
  const int tokens = x.shape(0);
  require_floats(x, {tokens, linear.view.weight.columns});
  require_floats(out, {tokens, linear.view.weight.rows});
  nb::gil_scoped_release release;
  project({kernels, threads}, linear.view, static_cast<const float*>(x.data()), tokens,
          static_cast<float*>(out.data()));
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

void define_decoder(nb::module_& module) {
  define_weights(module);
  define_blocks(module);
  module.attr("exact_tokens") = kExactTokens;
  module.attr("few_tokens") = kFewTokens;
  nb::class_<States>(module, "States");
  module.def("states", make_states, "layers"_a.noconvert());
  nb::class_<Kernels> methods(module, "Kernels");
  define_converters(module, methods);
  define_operators(methods);
  define_sampling(methods);
  methods.def_prop_ro("name", [](const Kernels& kernels) { return kernels.name; })
      .def("step", step, "threads"_a, "segments"_a.noconvert(), "ids"_a.none(), "hidden"_a.noconvert().none(),
           "logits"_a.noconvert(), "all_rows"_a)
      .def("embed", call_embed, "decoder"_a, "ids"_a, "hidden"_a.noconvert())
      .def("head", call_head, "threads"_a, "decoder"_a, "hidden"_a.noconvert(), "logits"_a.noconvert())
      .def("project", call_project, "threads"_a, "linear"_a, "x"_a.noconvert(), "out"_a.noconvert())
      .def("probe_reading", probe_reading, "threads"_a, "data"_a.noconvert(), "streams"_a)
      .def("probe_arithmetic", probe_arithmetic, "threads"_a, "integers"_a);
  module.def(
      "prefer_huge_pages",
      [](const OutputArray& data) { platform::prefer_huge_pages(data.data(), data.nbytes()); },
      "data"_a.noconvert());
  module.def("supported_kernels", supported_kernels, nb::rv_policy::reference);
}

}  // namespace tlu::python
