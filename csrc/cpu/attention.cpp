// Attention: rope, the cache, and the split of the work into tasks.
#include <atomic>
#include <cmath>
#include <stdexcept>

#include "cpu/blocks.h"

namespace tlu {
namespace {

// With few tokens there are too few heads to keep threads busy, so the keys are cut into ranges. The cuts
// are at fixed positions, so that results depend neither on the number of threads nor on the step's other
// tokens.
constexpr int64_t kRangeKeys = 256;
// A task also scores the keys that only its later tokens see. Few tokens waste little that way.
constexpr int kTaskTokens = 64;
// A task's scores should stay in cache.
constexpr int kTaskRows = 256;

void rotate(float* head, const float* rotary, int pairs) {
  for (int i = 0; i < pairs; ++i) {
    const float first = head[i], second = head[pairs + i], cosine = rotary[i], sine = rotary[pairs + i];
    head[i] = first * cosine - second * sine;
    head[pairs + i] = second * cosine + first * sine;
  }
}

bool overflows_float16(const float* x, int size) {
  int overflows = 0;
  for (int i = 0; i < size; ++i) overflows |= std::abs(x[i]) >= 65520;  // The least that rounds to infinity.
  return overflows;
}

int64_t entry_bytes(const State& cache) {
  if (cache.format == Format::kInt8) return int8_entry_bytes(cache.size);
  return cache.size * (cache.format == Format::kFloat32 ? 4 : 2);
}

// One layer's attention for a whole batch. Call `remember`, and then `attend`.
class AttentionStep {
 public:
  explicit AttentionStep(Batch& batch)
      : batch_(batch),
        block_(batch.block<Attention>()),
        routes_(batch.routes([&](int segment) { return batch.block<Attention>(segment).linears; })),
        size_(block_.head_dim),
        kv_heads_(block_.kv_heads),
        group_(block_.heads() / kv_heads_) {}

  // Writes the new keys and values to the caches, and keeps the queries and the gates.
  void remember(const Activations& x) {
    thread_local Buffer query_buffer, key_buffer, value_buffer, grouped_buffer, gate_buffer;
    const int tokens = batch_.tokens();
    const Activations queries = query_buffer.reserve(tokens, block_.rows(Attention::kQuery)),
                      keys = key_buffer.reserve(tokens, kv_heads_ * size_),
                      values = value_buffer.reserve(tokens, kv_heads_ * size_);
    queries_ = grouped_buffer.reserve(tokens, block_.heads() * size_).values;
    gates_ = gate_buffer.reserve(
        tokens, block_.has_channel_gates() ? block_.heads() * size_ : block_.rows(Attention::kGate));
    Projector(batch_.processor, routes_, x, Attention::kQuery, 4)
        .compute_all({queries.values, keys.values, values.values, gates_.values});

    const float* rotary = batch_.rotary(block_.rope);
    prepare_for_kept_tokens();
    std::atomic<bool> overflowed{false};
    for_each_token(batch_.processor, tokens, [&](int token) {
      const float* token_rotary = rotary + int64_t{token} * 2 * block_.rope.pairs;
      if (block_.has_channel_gates()) take_out_gates(queries.row(token), gates_.row(token));
      prepare_query(token, queries.row(token), token_rotary);
      if (block_.borrows()) return;
      if (!block_.rows(Attention::kValue)) std::copy_n(keys.row(token), keys.width, values.row(token));
      if (!store(token, keys.row(token), values.row(token), token_rotary)) overflowed = true;
    });
    if (overflowed) throw std::overflow_error("a key or a value is too large for a float16 cache");
  }

  void attend(float* out) {
    plan();
    thread_local Buffer buffer;
    const Forms forms = forms_read(routes_, Attention::kOutput).with_floats();
    const Activations attended = buffer.reserve(batch_.tokens(), block_.heads() * size_, forms);
    prefetch_floats(attended.input_scales, attended.width);
    parallel_for(batch_.processor.threads, tasks_.size(),
                 [&](int64_t index, TaskScratch& scratch) { run(tasks_[index], scratch); });
    for_each_token(batch_.processor, batch_.tokens(), [&](int token) {
      gather(token, attended.row(token));
      if (gates_.width) apply_gates(gates_.row(token), attended.row(token));
      attended.quantize(batch_.processor.kernels, token);
    });
    Projector(batch_.processor, routes_, attended, Attention::kOutput).compute_all({out});
  }

 private:
  // A segment's keys, cut into ranges that are attended to separately. The first may begin before slot 0.
  // If the cache keeps its first tokens, they are the last range.
  struct KeyRanges {
    int64_t begin;
    int64_t size;
    int64_t count;
    int64_t first_result;
  };
  // Some tokens of a segment, counted from its first, against one range of one KV head.
  struct Task {
    int segment;
    int kv_head;
    int first;
    int tokens;
    int64_t range;
  };

  int64_t query_offset(int kv_head, int token) const {
    return (kv_head * int64_t{batch_.tokens()} + token) * group_ * size_;
  }

  // A query meets the kept tokens from no further than the end of the window, so it is rotated twice.
  void prepare_for_kept_tokens() {
    thread_local Buffer buffer;
    const int segments = batch_.segments.size(), row = 2 * block_.rope.pairs;
    for (int segment = 0; segment < segments; ++segment) {
      const State& cache = batch_.state(segment);
      if (!cache.kept) continue;
      kept_queries_ = buffer.reserve(batch_.tokens(), block_.heads() * size_).values;
      furthest_rotary_.resize(segments * row);
      block_.rope.write_row(furthest(cache), furthest_rotary_.data() + segment * row);
    }
  }

  static int64_t furthest(const State& cache) { return cache.kept + cache.window - 1; }

  bool is_int8(int token) const { return batch_.state(batch_.segment_of(token)).format == Format::kInt8; }

  int64_t first_slot(int segment) const {
    return batch_.segments[segment].position - batch_.state(segment).start;
  }

  // `half` is 0 for keys and 1 for values.
  char* cached(const State& cache, int half, int kv_head, int64_t slot) const {
    const int64_t entry = (half * kv_heads_ + kv_head) * cache.capacity + slot;
    return static_cast<char*>(cache.data) + entry * entry_bytes(cache);
  }

  int64_t result_row(int segment, int64_t range, int kv_head, int index) const {
    const int64_t token = (range * kv_heads_ + kv_head) * batch_.segments[segment].tokens + index;
    return ranges_[segment].first_result + token * group_;
  }

  void take_out_gates(float* queries, float* gates) const {
    for (int64_t i = 0; i < gates_.width; i += size_) {
      std::copy_n(queries + 2 * i + size_, size_, gates + i);
      if (i) std::copy_n(queries + 2 * i, size_, queries + i);
    }
  }

  void apply_gates(float* gates, float* attended) const {
    batch_.processor.kernels.activate(Activation::kSigmoid, gates, nullptr, gates_.width);
    if (block_.has_channel_gates()) return multiply_each(gates, gates_.width, attended);
    for (int head = 0; head < gates_.width; ++head) multiply_by(gates[head], size_, attended + head * size_);
  }

  void prepare_query(int token, float* query, const float* rotary) const {
    const int segment = batch_.segment_of(token);
    batch_.normalize(batch_.block<Attention>(segment).query_norm, query, kv_heads_ * group_ * size_, query);
    float scale = block_.scale;
    if (block_.growth != 0)
      scale *= 1 + block_.growth * std::log1p(batch_.position(token) / block_.growth_period);
    place_query(token, query, rotary, scale, queries_);
    const State& cache = batch_.state(segment);
    if (!cache.kept) return;
    if (batch_.position(token) > furthest(cache))
      rotary = furthest_rotary_.data() + segment * 2 * block_.rope.pairs;
    place_query(token, query, rotary, scale, kept_queries_);
  }

  void place_query(int token, const float* query, const float* rotary, float scale, float* queries) const {
    for (int kv_head = 0; kv_head < kv_heads_; ++kv_head) {
      float* head = queries + query_offset(kv_head, token);
      for (int member = 0; member < group_; ++member, query += size_, head += size_) {
        std::copy_n(query, size_, head);
        rotate(head, rotary, block_.rope.pairs);
        multiply_by(scale, size_, head);
        if (is_int8(token)) batch_.processor.kernels.encode_entry(head, size_, head);
      }
    }
  }

  // Whether the key and the value fit the cache's format.
  bool store(int token, float* key, float* value, const float* rotary) const {
    const int segment = batch_.segment_of(token), width = kv_heads_ * size_;
    const State& cache = batch_.state(segment);
    const int64_t slot = batch_.position(token) - cache.start;
    batch_.normalize(batch_.block<Attention>(segment).key_norm, key, width, key);
    batch_.normalize(block_.value_norm, value, width, value);
    for (int head = 0; head < kv_heads_; ++head) {
      rotate(key + head * size_, rotary, block_.rope.pairs);
      write_entry(key + head * size_, cache.format, cached(cache, 0, head, slot));
      write_entry(value + head * size_, cache.format, cached(cache, 1, head, slot));
    }
    return cache.format != Format::kFloat16 ||
           !(overflows_float16(key, width) || overflows_float16(value, width));
  }

  void write_entry(float* head, Format format, void* entry) const {
    if (format == Format::kInt8) return batch_.processor.kernels.encode_entry(head, size_, entry);
    batch_.processor.kernels.narrow(head, size_, format, entry);
  }

  void plan() {
    const int task_tokens = std::clamp(kTaskRows / group_, 1, kTaskTokens);
    int64_t results = 0;
    for (int segment = 0; segment < int(batch_.segments.size()); ++segment) {
      const int tokens = batch_.segments[segment].tokens;
      const State& cache = batch_.state(segment);
      const int64_t seen = std::max<int64_t>(0, first_slot(segment) + 1 - cache.window);
      const int64_t begin = seen - (cache.start + seen) % kRangeKeys,
                    keys = first_slot(segment) + tokens - begin;
      const int64_t size = tokens <= kFewTokens ? kRangeKeys : keys,
                    count = divide_up(keys, size) + (cache.kept > 0);
      // The parts are even, because a remainder of few tokens would take a product that rounds differently.
      const int64_t parts = divide_up(tokens, task_tokens);
      for (int kv_head = 0; kv_head < kv_heads_; ++kv_head) {
        // The last tokens see the most keys, so they go first and the short tasks fill the gaps.
        for (int64_t part = parts; part > 0; --part) {
          const int first = tokens * (part - 1) / parts, end = tokens * part / parts;
          for (int64_t range = 0; range < count; ++range)
            tasks_.push_back({segment, kv_head, first, end - first, range});
        }
      }
      ranges_.push_back({begin, size, count, results});
      results += count * tokens * block_.heads();
    }
    thread_local Scratch<float> memory;
    outputs_ = memory.reserve(results * (size_ + 2));
    peaks_ = outputs_ + results * size_;
    totals_ = peaks_ + results;
  }

  // The keys that a task reads, and the queries that meet them. The fields are as in AttentionTask.
  struct Keys {
    State cache;
    const float* queries;
    int64_t first_slot, window, begin, end;
  };

  Keys keys_of(const Task& task) const {
    const State& cache = batch_.state(task.segment);
    const KeyRanges& ranges = ranges_[task.segment];
    const int64_t slot = first_slot(task.segment) + task.first;
    if (cache.kept && task.range == ranges.count - 1) {
      // A token sees the kept tokens up to the one that has just left its window.
      const int64_t left = cache.start + slot - cache.window, end = left + task.tokens;
      return {cache.kept_cache(), kept_queries_, left, end, 0, std::min(cache.kept, end)};
    }
    const int64_t begin = ranges.begin + task.range * ranges.size;
    const int64_t seen = std::max({int64_t{0}, begin, slot + 1 - cache.window});
    return {cache, queries_, slot, cache.window, seen, std::min(begin + ranges.size, slot + task.tokens)};
  }

  void run(const Task& task, TaskScratch& scratch) const {
    const auto [cache, queries, slot, window, begin, end] = keys_of(task);
    const int64_t row = result_row(task.segment, task.range, task.kv_head, task.first);
    batch_.processor.kernels.attend({
        .queries = queries + query_offset(task.kv_head, batch_.first_token(task.segment) + task.first),
        .tokens = task.tokens,
        .heads = group_,
        .head_dim = size_,
        .keys = cached(cache, 0, task.kv_head, 0),
        .values = cached(cache, 1, task.kv_head, 0),
        .format = cache.format,
        .first_slot = slot,
        .window = window,
        .begin = begin,
        .end = end,
        .softcap = block_.softcap,
        .out = outputs_ + row * size_,
        .peaks = peaks_ + row,
        .totals = totals_ + row,
        .scores = scratch.results,
        .panel = scratch.panel,
        .start = cache.start,
        .streams = batch_.segments[task.segment].tokens <= kExactTokens,
    });
  }

  // Joins the token's results over all ranges into out[heads][head_dim].
  void gather(int token, float* out) const {
    const int segment = batch_.segment_of(token), index = token - batch_.first_token(segment);
    const int size = size_, heads = kv_heads_ * group_;
    const int64_t stride = int64_t{batch_.segments[segment].tokens} * heads;
    for (int head = 0; head < heads; ++head, out += size) {
      const int64_t first = result_row(segment, 0, head / group_, index) + head % group_;
      const int64_t end = first + ranges_[segment].count * stride;
      float peak = peaks_[first], total = 0;
      for (int64_t row = first; row < end; row += stride) peak = std::max(peak, peaks_[row]);
      std::fill(out, out + size, 0.0f);
      for (int64_t row = first; row < end; row += stride) {
        const float weight = std::exp(peaks_[row] - peak);
        total += weight * totals_[row];
        batch_.processor.kernels.add_scaled(outputs_ + row * size, weight, size, out);
      }
      const float inverse = 1 / total;
      for (int i = 0; i < size; ++i) out[i] *= inverse;
      if (is_int8(token)) batch_.processor.kernels.hadamard_head(out, size);
    }
  }

  Batch& batch_;
  const Attention& block_;
  const std::vector<Route> routes_;
  const int size_, kv_heads_;
  const int group_;                                     // the query heads that share a KV head
  float *queries_ = nullptr, *kept_queries_ = nullptr;  // [kv_heads][tokens][group][head_dim]
  std::vector<float> furthest_rotary_;                  // [segments][2][pairs]
  Activations gates_ = {};
  std::vector<KeyRanges> ranges_;
  std::vector<Task> tasks_;
  float *outputs_ = nullptr, *peaks_ = nullptr, *totals_ = nullptr;  // by result_row
};

}  // namespace

void run_attention(Batch& batch, const Activations& x, float* out) {
  AttentionStep step(batch);
  step.remember(x);
  step.attend(out);
}

void cache_keys_and_values(Batch& batch, const Activations& x) { AttentionStep(batch).remember(x); }

}  // namespace tlu
