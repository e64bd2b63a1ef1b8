// Whole steps of the layers and the head, for batches whose sequences have their own adapters.
#include <deque>
#include <thread>

#include "cpu/instruction_sets.h"
#include "scalar_model.h"

namespace tlu::test {
namespace {

constexpr int kLayers = 2, kVocabulary = 131;
constexpr int64_t kNoWindow = 1 << 20;
// No size is a multiple of a vector. The second has every option, and more KV heads than most teams have
// threads.
constexpr Architecture kPlain{38, 70, 6, 2, 10, 1e-3, Activation::kSilu, 0.4, 0, 0};
constexpr Architecture kOrnate{67, 45, 3, 3, 22, 1e-5, Activation::kGeluTanh, 0.3, 3, 4};

struct Sequence {
  int tokens;
  int64_t slot;
  int rank;  // of its adapter; 0 for none
  int64_t window = kNoWindow;
};

// Random weights, caches and inputs for one step.
class Batch {
 public:
  Batch(const Architecture& model, Format format, Format cache_format, const std::vector<Sequence>& sequences)
      : model_(model), ornate_(model.logit_softcap > 0) {
    const std::vector<Layer> base = {make_layer(format, kNoWindow),
                                     make_layer(format, ornate_ ? 9 : kNoWindow)};
    const Head head{gains(model.hidden), make_linear(format, kVocabulary, model.hidden)};
    for (const auto& [tokens, slot, rank, window] : sequences) {
      Layer* layers = stacks_.emplace_back(base).data();
      for (int i = 0; i < kLayers * kProjections; ++i) {
        if (i % 5 != rank % 5) adapt(layers[i / kProjections].linears[i % kProjections], rank);
      }
      adapt(heads_.emplace_back(head).linear, rank);
      caches_.push_back(
          Stored::random(cache_format, 2 * kLayers * model.kv_heads * (slot + tokens), model.head_dim));
      segments_.push_back(
          {layers, {nullptr, cache_format, kLayers, slot + tokens}, slot, slot + rank, window, tokens});
      tokens_ += tokens;
    }
    hidden_ = random_floats(tokens_ * model.hidden, 2);
  }

  // Each layer's output, the last one's again, the logits and the caches. Then the same step for the last
  // tokens alone: their outputs, and the caches.
  Floats run(Processor processor) const {
    std::vector<Stored> caches = caches_, other_caches = caches_;
    std::vector<HeadSegment> heads;
    for (size_t i = 0; i < segments_.size(); ++i) heads.push_back({&heads_[i], segments_[i].tokens});
    Floats hidden = hidden_, lasts = hidden_, found(kLayers * hidden.size()), logits(tokens_ * kVocabulary);
    // A new thread has no scratch memory left over from larger steps, in which an overrun could hide.
    std::thread([&] {
      run_layers(processor, model_, segments_on(caches), hidden.data(), found.data());
      run_head(processor, model_, heads, hidden.data(), logits.data());
      run_layers_for_last(processor, model_, segments_on(other_caches), lasts.data());
    }).join();
    lasts.resize(segments_.size() * model_.hidden);
    append(found, hidden);
    append(found, logits);
    for (const Stored& cache : caches) append(found, cache.values());
    append(found, lasts);
    for (const Stored& cache : other_caches) append(found, cache.values());
    return found;
  }

  // Each segment's last output, from a run that wants only those or from one that wants all.
  Floats last_rows(Processor processor, bool last_only) const {
    std::vector<Stored> caches = caches_;
    std::vector<Segment> segments = segments_;
    for (size_t i = 0; i < segments.size(); ++i) segments[i].cache.data = caches[i].bytes.data();
    Floats hidden = hidden_, found;
    last_only ? run_layers_for_last(processor, model_, segments, hidden.data())
              : run_layers(processor, model_, segments, hidden.data(), nullptr);
    auto end = hidden.begin();
    for (const Segment& segment : segments) {
      end += (last_only ? 1 : segment.tokens) * model_.hidden;
      found.insert(found.end(), end - model_.hidden, end);
    }
    return found;
  }

  // The same list, as the scalar model gives it.
  template <class Real>
  std::vector<Real> run_scalar() const {
    const ScalarModel<Real> scalar(model_, weights_);
    std::vector<Real> outputs[kLayers], logits, caches, lasts, found;
    auto input = hidden_.begin();
    for (size_t i = 0; i < segments_.size(); ++i) {
      std::vector<Real> cache;
      append(cache, caches_[i].values());
      for (int index = 0; index < segments_[i].tokens; ++index, input += model_.hidden) {
        std::vector<Real> hidden(input, input + model_.hidden);
        for (int depth = 0; depth < kLayers; ++depth) {
          hidden = scalar.run_layer(segments_[i], depth, index, cache, hidden);
          append(outputs[depth], hidden);
        }
        append(logits, scalar.run_head(heads_[i], hidden));
      }
      append(caches, cache);
      lasts.insert(lasts.end(), outputs[kLayers - 1].end() - model_.hidden, outputs[kLayers - 1].end());
    }
    for (const auto& output : outputs) append(found, output);
    for (const auto& part : {outputs[kLayers - 1], logits, caches, lasts, caches}) append(found, part);
    return found;
  }

 private:
  template <class To, class From>
  static void append(To& to, const From& from) {
    to.insert(to.end(), from.begin(), from.end());
  }

  std::vector<Segment> segments_on(std::vector<Stored>& caches) const {
    std::vector<Segment> segments = segments_;
    for (size_t i = 0; i < segments.size(); ++i) segments[i].cache.data = caches[i].bytes.data();
    return segments;
  }

  const float* values(int64_t size, float peak) {
    return vectors_.emplace_back(random_floats(size, peak)).data();
  }

  const float* gains(int64_t size) {
    values(size, 0.5);
    for (float& gain : vectors_.back()) gain += 1;
    return vectors_.back().data();
  }

  Matrix make_matrix(Format format, int64_t rows, int64_t columns) {
    const Stored& stored =
        matrices_.emplace_back(Stored::random(format, rows, columns, 2 / std::sqrt(columns)));
    weights_[stored.bytes.data()] = stored.values();
    return stored.view();
  }

  Linear make_linear(Format format, int64_t rows, int64_t columns) {
    return {make_matrix(format, rows, columns), {}, {}, 1, nullptr, ornate_ ? values(rows, 0.5) : nullptr};
  }

  Layer make_layer(Format format, int64_t window) {
    const int hidden = model_.hidden, inner = model_.inner, size = model_.head_dim;
    const int queries = model_.heads * size, keys = model_.kv_heads * size, pairs = ornate_ ? 7 : size / 2;
    const auto optional = [&](int count) { return ornate_ ? gains(count) : nullptr; };
    return {
        {make_linear(format, queries, hidden), make_linear(format, keys, hidden),
         make_linear(format, keys, hidden), make_linear(format, hidden, queries),
         make_linear(format, inner, hidden), make_linear(format, inner, hidden),
         make_linear(format, hidden, inner)},
        {gains(hidden), optional(hidden), gains(hidden), optional(hidden), optional(size), optional(size)},
        {values(pairs, 1), pairs, ornate_ ? 1.2f : 1},
        window};
  }

  // Odd ranks come with gains, as in DoRA, and with padding in `b`.
  void adapt(Linear& linear, int rank) {
    if (rank == 0) return;
    const Format format = kFloatFormats[rank % 3];
    linear.a = make_matrix(format, rank, linear.weight.columns);
    linear.b = make_matrix(format, linear.weight.rows, rank + rank % 2 * 3);
    linear.scale = 0.5;
    linear.gain = rank % 2 ? gains(linear.weight.rows) : nullptr;
  }

  const Architecture& model_;
  const bool ornate_;
  std::deque<Floats> vectors_;
  std::deque<Stored> matrices_;
  std::map<const void*, Floats> weights_;
  std::deque<std::vector<Layer>> stacks_;
  std::vector<Head> heads_;
  std::vector<Stored> caches_;
  std::vector<Segment> segments_;
  int64_t tokens_ = 0;
  Floats hidden_;
};

void check_step(const Architecture& model, Format format, Format cache,
                const std::vector<Sequence>& sequences) {
  const Batch batch(model, format, cache, sequences);
  const std::vector<double> exact = batch.run_scalar<double>();
  const Floats rounded = batch.run_scalar<float>();
  double noise = 0;
  for (size_t i = 0; i < exact.size(); ++i) noise = std::max(noise, std::abs(exact[i] - rounded[i]));
  const std::string what = text(format, "cache", cache, "hidden", model.hidden, "segments", sequences.size(),
                                "tokens", sequences[0].tokens);
  // Without coarser rounding the kernels' errors are their own, and only of the same order as the scalar
  // ones.
  const double margin = is_quantized(format) || cache != Format::kFloat32 ? 2 : 8;
  compare(what, {exact, std::vector<double>(exact.size(), margin * noise)}, [&](const Kernels& kernels) {
    const Floats alone = batch.run({kernels, 1});
    for (int threads : {2, 5}) {
      expect(batch.run({kernels, threads}) == alone,
             text(kernels.name, what, "changes with", threads, "threads"));
    }
    return alone;
  });
}

TEST(steps_of_one_sequence) {
  for (Format format : kFormats) {
    check_step(kPlain, format, Format::kFloat32, {{1, 0, 0}});
    check_step(kPlain, format, Format::kFloat16, {{1, 700, 4}});
    check_step(kOrnate, format, Format::kFloat32, {{kFewTokens, 253, 3}});
    check_step(kOrnate, format, Format::kBFloat16, {{kFewTokens + 1, 5, 0}});
  }
}

TEST(steps_of_sequences_with_different_adapters) {
  const std::vector<Sequence> sequences = {
      {1, 3, 0}, {3, 300, kStripRows + 1, 280}, {1, 0, 2}, {11, 40, 1, 6}};
  for (Format format : {Format::kBFloat16, Format::kInt8, Format::kInt4}) {
    for (const Architecture* model : {&kPlain, &kOrnate})
      check_step(*model, format, Format::kFloat32, sequences);
  }
}

TEST(steps_that_want_only_the_last_tokens) {
  const Batch batch(kOrnate, Format::kBFloat16, Format::kFloat32, {{20, 3, 2}, {1, 300, 0}, {3, 0, 1, 2}});
  const Floats whole = batch.last_rows({*supported_kernels().back(), 1}, false);
  compare("last tokens", {{whole.begin(), whole.end()}, std::vector<double>(whole.size(), 1e-4)},
          [&](const Kernels& kernels) { return batch.last_rows({kernels, 2}, true); });
}

TEST(steps_that_are_split_between_tasks_by_token) {
  check_step(kPlain, Format::kFloat16, Format::kFloat32, {{270, 0, 2}, {2, 9, 5}});
  check_step(kPlain, Format::kInt4, Format::kFloat16, {{2, 9, 0}, {270, 3, 3}});
}

}  // namespace
}  // namespace tlu::test
