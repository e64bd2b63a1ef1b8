#include "cpu/attention.h"

#include <algorithm>
#include <cmath>

#include "cpu/team.h"

namespace tlu {
namespace {

// With few tokens there are too few heads to keep threads busy, so the keys are cut into ranges. Their size
// is fixed, so that results do not depend on the number of threads.
constexpr int64_t kRangeKeys = 256;
// A task also scores the keys that only its later tokens see. Few tokens waste little that way.
constexpr int kTaskTokens = 64;

void rotate(float* head, const float* turns, int pairs) {
  for (int i = 0; i < pairs; ++i) {
    const float first = head[i], second = head[pairs + i], cosine = turns[i], sine = turns[pairs + i];
    head[i] = first * cosine - second * sine;
    head[pairs + i] = second * cosine + first * sine;
  }
}

}  // namespace

AttentionStage::AttentionStage(Processor processor, const Architecture& architecture,
                               const std::vector<Segment>& segments, const std::vector<Place>& places)
    : processor_(processor), architecture_(architecture), segments_(segments), places_(places) {
  thread_local Scratch<float> scratch;
  queries_ = scratch.reserve(int64_t(places.size()) * architecture.heads * architecture.head_dim);
}

const float* AttentionStage::turns(const Rope& rope) {
  std::vector<float>& values = turns_[rope.frequencies];
  if (!values.empty()) return values.data();
  values.resize(places_.size() * 2 * rope.pairs);
  float* row = values.data();
  for (const Place& place : places_) {
    const float position = segments_[place.segment].position + place.index;
    for (int i = 0; i < rope.pairs; ++i) {
      row[i] = std::cos(position * rope.frequencies[i]) * rope.amplitude;
      row[rope.pairs + i] = std::sin(position * rope.frequencies[i]) * rope.amplitude;
    }
    row += 2 * rope.pairs;
  }
  return values.data();
}

void AttentionStage::plan(int layer) {
  layer_ = layer;
  layer_turns_ = turns(segments_[0].layers[layer].rope);
  splits_.clear();
  tasks_.clear();
  const int task_tokens = std::min(kTaskTokens, kQueryRows / group());
  int64_t results = 0;
  int first_token = 0;
  for (const Segment& segment : segments_) {
    const int64_t window = std::min(segment.window, segment.layers[layer].window);
    const int64_t begin = std::max<int64_t>(0, segment.slot + 1 - window);
    const int64_t keys = segment.slot + segment.tokens - begin;
    const int64_t range_keys = segment.tokens <= kFewTokens ? kRangeKeys : keys;
    const int64_t ranges = ceiling_divide(keys, range_keys);
    for (int kv_head = 0; kv_head < architecture_.kv_heads; ++kv_head) {
      // The last tokens see the most keys, so they go first and the short tasks fill the gaps.
      for (int end = segment.tokens; end > 0; end -= task_tokens) {
        const int first = std::max(0, end - task_tokens);
        for (int64_t range = 0; range < ranges; ++range) {
          tasks_.push_back({int(splits_.size()), kv_head, first, end - first, range});
        }
      }
    }
    splits_.push_back({first_token, window, begin, range_keys, ranges, results});
    first_token += segment.tokens;
    results += ranges * segment.tokens * architecture_.heads;
  }
  thread_local Scratch<float> scratch;
  outputs_ = scratch.reserve(results * (architecture_.head_dim + 2));
  peaks_ = outputs_ + results * architecture_.head_dim;
  totals_ = peaks_ + results;
}

int64_t AttentionStage::result_row(int segment, int64_t range, int kv_head, int index) const {
  const int64_t token = (range * architecture_.kv_heads + kv_head) * segments_[segment].tokens + index;
  return splits_[segment].first_result + token * group();
}

char* AttentionStage::cached(const Cache& cache, int half, int kv_head, int64_t slot) const {
  const int64_t head = (half * cache.layers + layer_) * architecture_.kv_heads + kv_head;
  const int element_bytes = cache.format == Format::kFloat32 ? 4 : 2;
  return static_cast<char*>(cache.data) +
         (head * cache.capacity + slot) * architecture_.head_dim * element_bytes;
}

void AttentionStage::prepare(int token, float* query, float* key, const float* value) const {
  const Kernels& kernels = processor_.kernels;
  const Segment& segment = segments_[places_[token].segment];
  const Layer& layer = segment.layers[layer_];
  const int size = architecture_.head_dim, pairs = segments_[0].layers[layer_].rope.pairs;
  const auto place = [&](float* head, Norm norm) {
    if (layer.norms[norm]) kernels.normalize(head, layer.norms[norm], architecture_.epsilon, size, head);
    rotate(head, layer_turns_ + int64_t{token} * 2 * pairs, pairs);
  };
  const int64_t slot = segment.slot + places_[token].index;
  const float scale = architecture_.attention_scale;
  for (int kv_head = 0; kv_head < architecture_.kv_heads; ++kv_head, key += size, value += size) {
    place(key, kKeyNorm);
    kernels.narrow(key, size, segment.cache.format, cached(segment.cache, 0, kv_head, slot));
    kernels.narrow(value, size, segment.cache.format, cached(segment.cache, 1, kv_head, slot));
    float* scaled = queries_ + query_row(kv_head, token) * size;
    for (int member = 0; member < group(); ++member, query += size, scaled += size) {
      place(query, kQueryNorm);
      for (int i = 0; i < size; ++i) scaled[i] = query[i] * scale;
    }
  }
}

void AttentionStage::run() const {
  parallel_for(processor_.threads, tasks_.size(), [&](int64_t index) {
    const Task& task = tasks_[index];
    const Segment& segment = segments_[task.segment];
    const Split& split = splits_[task.segment];
    const int size = architecture_.head_dim;
    const int64_t slot = segment.slot + task.first, begin = split.begin + task.range * split.range_keys;
    const int64_t row = result_row(task.segment, task.range, task.kv_head, task.first);
    TaskScratch& scratch = task_scratch();
    processor_.kernels.attend(
        {queries_ + query_row(task.kv_head, split.first_token + task.first) * size, task.tokens, group(),
         size, cached(segment.cache, 0, task.kv_head, 0), cached(segment.cache, 1, task.kv_head, 0),
         segment.cache.format, slot, split.window, std::max(begin, slot + 1 - split.window),
         std::min(begin + split.range_keys, slot + task.tokens), architecture_.attention_softcap,
         outputs_ + row * size, peaks_ + row, totals_ + row, scratch.results, scratch.panel});
  });
}

void AttentionStage::gather(int token, float* out) const {
  const auto [segment, index] = places_[token];
  const int size = architecture_.head_dim;
  const int64_t stride = int64_t{segments_[segment].tokens} * architecture_.heads;
  for (int head = 0; head < architecture_.heads; ++head, out += size) {
    const int64_t first = result_row(segment, 0, head / group(), index) + head % group();
    const int64_t end = first + splits_[segment].ranges * stride;
    float peak = peaks_[first], total = 0;
    for (int64_t row = first; row < end; row += stride) peak = std::max(peak, peaks_[row]);
    std::fill(out, out + size, 0.0f);
    for (int64_t row = first; row < end; row += stride) {
      const float weight = std::exp(peaks_[row] - peak);
      const float* part = outputs_ + row * size;
      total += weight * totals_[row];
      for (int i = 0; i < size; ++i) out[i] += weight * part[i];
    }
    const float inverse = 1 / total;
    for (int i = 0; i < size; ++i) out[i] *= inverse;
  }
}

}  // namespace tlu
