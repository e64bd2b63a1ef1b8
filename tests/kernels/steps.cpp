// Whole steps of the layers and the head, for batches whose sequences have their own adapters.
#include <deque>
#include <thread>

#include "cpu/instruction_sets.h"
#include "scalar_model.h"

namespace tlu::test {
namespace {

constexpr int kVocabulary = 131, kPerLayer = 13;
constexpr int64_t kNoWindow = 1 << 20;
struct Shape {
  int hidden, inner, heads, kv_heads, head_dim;
  bool ornate;  // has every option
  int experts = 0;
  bool hybrid = false;  // has the four layers of make_hybrid_layer
  bool turned = false;  // has input scales for the layers' quantised matrices
};
// No size is a multiple of a vector. The second has more KV heads than most teams have threads.
constexpr Shape kPlain{38, 70, 6, 2, 10, false};
constexpr Shape kOrnate{67, 45, 3, 3, 22, true};
constexpr Shape kSparse{38, 70, 2, 1, 10, false, 5};
constexpr Shape kHybrid{38, 45, 4, 2, 10, false, 5, true};
constexpr Shape kTurned{38, 70, 4, 2, 10, false, 5, true, true};

struct Sequence {
  int tokens;
  int64_t slot;
  int rank;  // of its adapter; 0 for none
  int64_t window = kNoWindow;
  int64_t kept = 0;  // With no adapter the cache starts at position 0, so it holds these itself.
};

// Random weights, caches and inputs for one step.
class Step {
 public:
  Step(const Shape& shape, Storage format, Format cache_format, const std::vector<Sequence>& sequences)
      : shape_(shape), ornate_(shape.ornate), layers_(shape.hybrid ? 4 : 2) {
    Decoder base{make_matrix(format, kVocabulary, shape.hidden),
                 1,
                 {},
                 ornate_ ? 1e-5f : 1e-3f,
                 make_norm(shape.hidden),
                 make_linear(format, kVocabulary, shape.hidden),
                 ornate_ ? 1.5f : 1,
                 ornate_ ? 4.0f : 0,
                 kPerLayer};
    for (int depth = 0; depth < layers_; ++depth)
      base.layers.push_back(shape.hybrid ? make_hybrid_layer(format, depth) : make_layer(format, depth));
    for (const auto& [tokens, slot, rank, window, kept] : sequences) {
      adapt(decoders_.emplace_back(base), rank);
      for (int depth = 0; depth < layers_; ++depth) {
        const Block& mixer = base.layers[depth].branches[0].block;
        if (!std::holds_alternative<Attention>(mixer)) {
          const auto* rule = std::get_if<DeltaRule>(&mixer);
          const int64_t size = rule ? rule->state_size() : std::get<Convolution>(mixer).state_size();
          memory_.push_back(Stored::random(Format::kFloat32, 2, size));
          caches_.push_back({nullptr, Format::kFloat32, 2, size});
          continue;
        }
        memory_.push_back(Stored::random(cache_format, 2 * shape.kv_heads * (slot + tokens), shape.head_dim));
        const int64_t own_window = std::min(window, ornate_ && depth ? 9 : kNoWindow);
        caches_.push_back({nullptr, cache_format, slot + tokens, shape.head_dim, rank, own_window, kept,
                           nullptr, slot + tokens});
      }
      segments_.push_back({&decoders_.back(), nullptr, slot + rank, tokens, rank % 2, 1 - rank % 2,
                           values(tokens * layers_ * kPerLayer, 1)});
      tokens_ += tokens;
    }
    hidden_ = random_floats(tokens_ * shape.hidden, 2);
  }

  // The outputs, their logits and the caches. Then the same step for the last tokens alone: their outputs and
  // the caches. Then the caches of a step that wants no output.
  Floats run(Processor processor) const {
    Floats found;
    // A new thread has no scratch memory left over from larger steps, in which an overrun could hide.
    std::thread([&] {
      for (Outputs outputs : {Outputs::kAll, Outputs::kLastOfEachSegment, Outputs::kNone}) {
        std::vector<Stored> memory = memory_;
        const std::vector<State> caches = caches_in(memory);
        Floats hidden = hidden_, logits(outputs == Outputs::kAll ? tokens_ * kVocabulary : 0);
        run_layers(processor, segments_on(caches), outputs, hidden.data());
        if (outputs == Outputs::kAll) run_head(processor, segments_, hidden.data(), logits.data());
        if (outputs == Outputs::kLastOfEachSegment) hidden.resize(segments_.size() * shape_.hidden);
        if (outputs != Outputs::kNone) append(found, hidden);
        append(found, logits);
        for (const Stored& cache : memory) append(found, cache.values());
      }
    }).join();
    return found;
  }

  // The last layer's outputs from steps that each have `size` of the sequences.
  Floats run_in_steps_of(size_t size, Processor processor) const {
    std::vector<Stored> memory = memory_;
    const std::vector<State> caches = caches_in(memory);
    const std::vector<Segment> segments = segments_on(caches);
    Floats hidden = hidden_;
    float* rows = hidden.data();
    for (size_t first = 0; first < segments.size(); first += size) {
      const std::vector<Segment> step(&segments[first],
                                      segments.data() + std::min(first + size, segments.size()));
      run_layers(processor, step, Outputs::kAll, rows);
      for (const Segment& segment : step) rows += segment.tokens * shape_.hidden;
    }
    return hidden;
  }

  // The same list, as the scalar model gives it.
  template <class Real>
  std::vector<Real> run_scalar() const {
    std::vector<Real> outputs, logits, caches, lasts, found;
    auto input = hidden_.begin();
    const std::vector<Segment> segments = segments_on(caches_);
    for (size_t i = 0; i < segments.size(); ++i) {
      const ScalarModel<Real> scalar(segments[i], weights_);
      std::vector<std::vector<Real>> own(layers_);
      for (int depth = 0; depth < layers_; ++depth) append(own[depth], memory_[i * layers_ + depth].values());
      for (int index = 0; index < segments[i].tokens; ++index, input += shape_.hidden) {
        std::vector<Real> hidden(input, input + shape_.hidden);
        for (int depth = 0; depth < layers_; ++depth)
          hidden = scalar.run_layer(depth, index, own[owner(depth)], hidden);
        append(outputs, hidden);
        append(logits, scalar.run_head(hidden));
      }
      for (const auto& cache : own) append(caches, cache);
      lasts.insert(lasts.end(), outputs.end() - shape_.hidden, outputs.end());
    }
    for (const auto& part : {outputs, logits, caches, lasts, caches, caches}) append(found, part);
    return found;
  }

 private:
  template <class To, class From>
  static void append(To& to, const From& from) {
    to.insert(to.end(), from.begin(), from.end());
  }

  std::vector<State> caches_in(std::vector<Stored>& memory) const {
    std::vector<State> caches = caches_;
    for (size_t i = 0; i < caches.size(); ++i)
      caches[i].data = caches[i].kept_data = memory[owner(i)].bytes.data();
    return caches;
  }

  std::vector<Segment> segments_on(const std::vector<State>& caches) const {
    std::vector<Segment> segments = segments_;
    for (size_t i = 0; i < segments.size(); ++i) segments[i].states = &caches[i * layers_];
    return segments;
  }

  // The last of four layers borrows the cache before its own.
  size_t owner(size_t index) const { return index - (shape_.hybrid && index % 4 == 3); }

  const float* values(int64_t size, float peak) {
    return vectors_.emplace_back(random_floats(size, peak)).data();
  }

  const float* gains(int64_t size) {
    values(size, 0.5);
    for (float& gain : vectors_.back()) gain += 1;
    return vectors_.back().data();
  }

  Matrix make_matrix(Storage format, int64_t rows, int64_t columns) {
    const Stored& stored =
        matrices_.emplace_back(Stored::random(format, rows, columns, 2 / std::sqrt(columns)));
    weights_[stored.bytes.data()] = stored.values();
    return stored.view();
  }

  // An adapter's `b`, which is stored as [strips][columns][kStripRows].
  Matrix make_strips(Storage format, int64_t rows, int64_t columns) {
    const Stored& stored = matrices_.emplace_back(
        Stored::random(format, divide_up(rows, kStripRows) * columns, kStripRows, 2 / std::sqrt(columns)));
    Floats& values = weights_[stored.bytes.data()];
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int64_t row = i / columns;
      values.push_back(stored.at(row / kStripRows * columns + i % columns, row % kStripRows));
    }
    return {stored.bytes.data(), nullptr, stored.view().format, rows, columns};
  }

  // A turned matrix multiplies its padding too. All that read hidden rows share their input scales.
  Linear make_linear(Storage format, int64_t rows, int64_t columns) {
    const bool turned = shape_.turned && is_quantized(format) && rows != kVocabulary;
    Matrix weight = make_matrix(format, rows, turned ? (columns + 31) / 32 * 32 : columns);
    weight.columns = columns;
    if (turned) weight.input_scales = columns == shape_.hidden ? hidden_scales_ : gains(columns);
    return {weight, {}, {}, 1, nullptr, ornate_ ? values(rows, 0.5) : nullptr};
  }

  Forms input_forms(Storage format) const {
    return {true, is_quantized(format), shape_.turned ? hidden_scales_ : nullptr};
  }

  Norm make_norm(int size, bool present = true) { return {present ? gains(size) : nullptr, size}; }

  Dense make_dense(Storage format) {
    const int hidden = shape_.hidden, inner = shape_.inner;
    return {{make_linear(format, inner, hidden),
             make_linear(format, inner, hidden),
             make_linear(format, hidden, inner),
             {}},
            ornate_ ? Activation::kGeluTanh : Activation::kSilu};
  }

  // An ornate model's first layer norms each head, and its second the whole projections and nothing before.
  Layer make_layer(Storage format, int depth) {
    const int hidden = shape_.hidden, size = shape_.head_dim;
    const int queries = shape_.heads * size, keys = shape_.kv_heads * size, pairs = ornate_ ? 7 : size / 2;
    const Attention attention{{make_linear(format, queries, hidden),
                               make_linear(format, keys, hidden),
                               make_linear(format, keys, hidden),
                               {},
                               make_linear(format, hidden, queries)},
                              shape_.kv_heads,
                              size,
                              0.35f,
                              ornate_ ? 3.0f : 0,
                              make_norm(depth ? queries : size, ornate_),
                              make_norm(depth ? keys : size, ornate_),
                              {},
                              {values(pairs, 1), pairs, ornate_ ? 1.2f : 1},
                              ornate_ ? 0.2f : 0,
                              7};
    Experts experts{make_linear(Format::kFloat32, std::max(shape_.experts, 1), hidden), {}, 2, depth == 0};
    for (int i = 0; i < shape_.experts; ++i) experts.experts.push_back(make_dense(format));
    const auto branch = [&](const Block& block) {
      return Branch{block, make_norm(hidden, !(ornate_ && depth)), make_norm(hidden, ornate_),
                    ornate_ ? 0.7f : 1, input_forms(format)};
    };
    return {{branch(attention), shape_.experts ? branch(experts) : branch(make_dense(format))}};
  }

  // A delta rule, a convolution, attention that is gated by channel, and attention that borrows its cache.
  Layer make_hybrid_layer(Storage format, int depth) {
    const int hidden = shape_.hidden, queries = shape_.heads * shape_.head_dim;
    const auto reading = [&](int rows) { return make_linear(format, rows, hidden); };
    const auto writing = [&](int columns) { return make_linear(format, hidden, columns); };
    Layer layer = make_layer(format, 0);
    Branch &mixer = layer.branches[0], &second = layer.branches[1];
    Attention& attention = std::get<Attention>(mixer.block);
    Experts& experts = std::get<Experts>(second.block);
    if (depth == 0) {
      // Two key heads of 19, and four value heads of 35, which is over a task.
      static const float kDecays[] = {-0.01f, -0.3f, -2, -90};
      mixer.block = DeltaRule{{reading(216), reading(140), reading(4), reading(4), writing(140)},
                              {values(4 * 216, 1), nullptr, 4, 216},
                              19,
                              kDecays,
                              values(4, 1),
                              make_norm(35)};
      experts.scales = gains(shape_.experts), experts.router_norm = make_norm(hidden),
      experts.input_norm = make_norm(hidden);
      Dense shared = make_dense(format);
      shared.linears[Dense::kOutputGate] = make_linear(Format::kFloat32, 1, hidden);
      second.block = Parallel{{second, {shared, {}, make_norm(hidden), 1, input_forms(format)}}};
    } else if (depth == 1) {
      mixer.block = Convolution{{reading(3 * hidden), writing(hidden)},
                                {values(7 * hidden, 0.5), values(hidden, 1), 7, hidden}};
      experts.sigmoid = true, experts.choice_bias = values(shape_.experts, 0.2);
    } else if (depth == 2) {
      attention.linears[Attention::kQuery] = reading(2 * queries), attention.linears[Attention::kValue] = {};
      attention.value_norm = make_norm(shape_.head_dim);
    } else {
      attention.linears[Attention::kKey] = attention.linears[Attention::kValue] = {};
      attention.linears[Attention::kGate] = reading(shape_.heads);
    }
    const PerLayerGate gate{{reading(kPerLayer), writing(kPerLayer)}, Activation::kGeluTanh};
    layer.branches.push_back({gate, {}, make_norm(hidden), 1, input_forms(format)});
    layer.scale = 0.8f;
    return layer;
  }

  // Leaves out every fifth linear layer.
  void adapt(Decoder& decoder, int rank) {
    int count = 0;
    const auto adapt_all = [&](auto& block) {
      for (Linear& linear : block.linears) adapt(linear, count++ % 5 == rank % 5 ? 0 : rank);
    };
    for (Layer& layer : decoder.layers) {
      for (Branch& branch : layer.branches) {
        if (auto* attention = std::get_if<Attention>(&branch.block)) adapt_all(*attention);
        if (auto* convolution = std::get_if<Convolution>(&branch.block)) adapt_all(*convolution);
        if (auto* rule = std::get_if<DeltaRule>(&branch.block)) adapt_all(*rule);
        if (auto* dense = std::get_if<Dense>(&branch.block)) adapt_all(*dense);
        if (auto* experts = std::get_if<Experts>(&branch.block)) {
          adapt(experts->router, rank);
          for (Dense& expert : experts->experts) adapt_all(expert);
        }
      }
    }
    adapt(decoder.head, rank);
  }

  // Odd ranks come with gains, as in DoRA.
  void adapt(Linear& linear, int rank) {
    if (rank == 0 || !linear.weight.rows) return;
    const Storage format = kFloatFormats[rank % 3];
    linear.a = make_matrix(format, rank, linear.weight.columns);
    linear.b = make_strips(format, linear.weight.rows, rank);
    linear.scale = 0.5;
    linear.gain = rank % 2 ? gains(linear.weight.rows) : nullptr;
  }

  const Shape shape_;
  const bool ornate_;
  const int layers_;
  std::deque<Floats> vectors_;
  const float* hidden_scales_ = gains(shape_.hidden);
  std::deque<Stored> matrices_;
  std::map<const void*, Floats> weights_;
  std::deque<Decoder> decoders_;
  std::vector<Stored> memory_;  // of each cache
  std::vector<State> caches_;   // [segments][layers]
  std::vector<Segment> segments_;
  int64_t tokens_ = 0;
  Floats hidden_;
};

void check_step(const Shape& model, Storage format, Format cache, const std::vector<Sequence>& sequences) {
  const Step step(model, format, cache, sequences);
  const std::vector<double> exact = step.run_scalar<double>();
  const Floats rounded = step.run_scalar<float>();
  double noise = 0;
  for (size_t i = 0; i < exact.size(); ++i) noise = std::max(noise, std::abs(exact[i] - rounded[i]));
  const std::string what = text(format, "cache", cache, "hidden", model.hidden, "segments", sequences.size(),
                                "tokens", sequences[0].tokens);
  // Without coarser rounding the kernels' errors are their own, and only of the same order as the scalar
  // ones.
  const double margin = is_quantized(format) || cache != Format::kFloat32 ? 2 : 8;
  compare(what, {exact, std::vector<double>(exact.size(), margin * noise)}, [&](const Kernels& kernels) {
    const Floats alone = step.run({kernels, 1});
    for (int threads : {2, 5, 64}) {
      expect(step.run({kernels, threads}) == alone,
             text(kernels.name, what, "changes with", threads, "threads"));
    }
    return alone;
  });
}

TEST(steps_of_one_sequence) {
  for (Storage format : kFormats) {
    check_step(kPlain, format, Format::kFloat32, {{1, 0, 0}});
    check_step(kPlain, format, Format::kFloat16, {{1, 700, 4}});
    check_step(kOrnate, format, Format::kFloat32, {{kFewTokens, 253, 3}});
    check_step(kOrnate, format, Format::kBFloat16, {{kFewTokens + 1, 5, 0}});
  }
}

TEST(steps_of_sequences_with_different_adapters) {
  const std::vector<Sequence> sequences = {
      {1, 3, 0}, {3, 300, kStripRows + 1, 280}, {1, 0, 2}, {11, 40, 1, 6}};
  for (Storage format : {Storage(Format::kBFloat16), kInt8, kInt4}) {
    for (const Shape* model : {&kPlain, &kOrnate}) check_step(*model, format, Format::kFloat32, sequences);
  }
}

TEST(a_sequence_has_the_same_bits_whatever_shares_its_step) {
  std::vector<Sequence> sequences = {{40, 0, 2}, {3, 300, 0}, {kFewTokens + 1, 5, 0}, {kFewTokens, 0, 3}};
  for (int i = 0; i < 20; ++i) sequences.push_back({1, i, i / 4});
  for (Storage format : {Storage(Format::kBFloat16), kInt4}) {
    for (const Shape* model : {&kOrnate, &kHybrid}) {
      const Step step(*model, format, Format::kFloat16, sequences);
      for (const Kernels* kernels : instruction_sets()) {
        expect(
            step.run_in_steps_of(sequences.size(), {*kernels, 3}) == step.run_in_steps_of(1, {*kernels, 1}),
            text(kernels->name, format, "hidden", model->hidden));
      }
    }
  }
}

TEST(steps_that_keep_the_first_tokens) {
  check_step(kPlain, Format::kFloat16, Format::kFloat32, {{1, 300, 0, 20, 4}, {2, 5, 0}, {3, 1, 0, 9, 2}});
  check_step(kOrnate, Format::kBFloat16, Format::kFloat16, {{70, 100, 0, 6, kKeyBlock + 3}});
}

TEST(steps_through_experts) {
  check_step(kSparse, Format::kBFloat16, Format::kFloat32, {{1, 3, 0}});
  check_step(kSparse, Format::kFloat16, Format::kFloat32, {{60, 0, 2}, {1, 9, 0}, {3, 4, 5}});
  for (Storage format : {kInt8, kInt4}) {
    check_step(kSparse, format, Format::kFloat32, {{1, 3, 0}});
    check_step(kSparse, format, Format::kFloat32, {{5, 0, 0}, {2, 9, 3}});
  }
}

TEST(steps_through_recurrent_gated_and_borrowing_layers) {
  check_step(kHybrid, Format::kBFloat16, Format::kFloat32, {{1, 3, 0}});
  check_step(kHybrid, Format::kFloat16, Format::kFloat32, {{30, 0, 2}, {1, 9, 0}, {3, 4, 5}});
  check_step(kHybrid, kInt8, Format::kFloat32, {{2, 9, 3}});
}

TEST(steps_through_turned_matrices) { check_step(kTurned, kInt4, Format::kFloat32, {{2, 9, 3}, {3, 0, 0}}); }

TEST(steps_that_are_split_between_tasks_by_token) {
  check_step(kPlain, Format::kFloat16, Format::kFloat32, {{270, 0, 2}, {2, 9, 5}});
  check_step(kPlain, kInt4, Format::kFloat16, {{2, 9, 0}, {270, 3, 3}});
}

}  // namespace
}  // namespace tlu::test
