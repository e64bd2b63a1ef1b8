#include "cpu/sampling.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/scratch.h"

namespace tlu {
namespace {

// A running sum is slow, so weights are first summed in blocks of this many.
constexpr int64_t kBlock = 512;
// A nucleus seldom reaches a weight under this. The best token's is 1.
constexpr float kHeavy = 1e-3f;

float kth_largest(std::vector<float> values, int64_t k) {
  std::nth_element(values.begin(), values.begin() + k - 1, values.end(), std::greater<>());
  return values[k - 1];
}

// The tokens that are still in the running, in the order of their ids. Their values are logits until `weigh`.
class Candidates {
 public:
  // All tokens, or with `top_k`, that many best and any that tie with the last of them.
  Candidates(const Kernels& kernels, const float* logits, int64_t size, int64_t top_k)
      : values(logits), count(size), kernels_(kernels) {
    thread_local Scratch<float> floats;
    thread_local Scratch<int> integers;
    own_values_ = floats.reserve(size);
    own_ids_ = integers.reserve(2 * size);
    found_ = own_ids_ + size;
    if (top_k >= size) top_k = 0;
    std::vector<float> maxima(16 * std::max<int64_t>(16, divide_up(top_k, 4)), -INFINITY);
    const bool has_nan = !kernels.group_maxima(logits, size, maxima.size(), maxima.data());
    peak = has_nan ? NAN : *std::max_element(maxima.begin(), maxima.end());
    if (!top_k || !std::isfinite(peak)) return;
    keep_from(kth_largest(maxima, top_k));  // This is no larger than the k-th of all.
    keep_from(kth_largest({values, values + count}, top_k));
  }

  const float* values;
  int64_t count;
  float peak;                         // the largest logit
  double total = 0, heavy_total = 0;  // of all weights, and of those from kHeavy up

  int64_t id(int64_t index) const { return ids_ ? ids_[index] : index; }

  // Calls body(index) for each value from `low` to `high`, in order.
  template <class Body>
  void for_each_within(float low, float high, const Body& body) const {
    std::for_each_n(found_, kernels_.find_within(values, count, low, high, found_), body);
  }

  // The first token with the largest logit.
  int64_t best() const {
    kernels_.find_within(values, count, peak, peak, found_);
    return id(found_[0]);
  }

  void keep_from(float floor) {
    const int64_t kept = kernels_.find_within(values, count, floor, INFINITY, found_);
    if (kept == count) return;
    for (int64_t i = 0; i < kept; ++i) {
      own_ids_[i] = id(found_[i]);
      own_values_[i] = values[found_[i]];
    }
    values = own_values_;
    ids_ = own_ids_;
    count = kept;
  }

  // Turns logits into weights, which are probabilities but for their total.
  void weigh(double temperature) {
    const float scale = std::clamp(1 / temperature, 1e-30, 1e30);
    const float* logits = std::exchange(values, own_values_);
    for (int64_t first = 0; first < count; first += kBlock) {
      kernels_.weigh_logits(logits + first, block_size(first), peak, scale, own_values_ + first);
      total += block_total(first);
      heavy_total += block_total(first, kHeavy);
    }
  }

  int64_t block_size(int64_t first) const { return std::min(kBlock, count - first); }
  double block_total(int64_t first, float floor = 0) const {
    return kernels_.sum_from(values + first, block_size(first), floor);
  }

 private:
  const Kernels& kernels_;
  const int* ids_ = nullptr;  // null while all tokens are left
  float* own_values_;
  int *own_ids_, *found_;
};

// With the weights laid end to end, the index of the one at `offset`, which becomes an offset into it.
// Rounding may put it past the end, and then it is the last weight above 0.
template <class Weight>
int64_t pick(const Weight* weights, int64_t count, double& offset) {
  int64_t index = 0;
  for (int64_t i = 0; i < count; offset -= weights[i++]) {
    if (weights[i] > 0) index = i;
    if (offset < weights[i]) break;
  }
  return index;
}

template <class To, class From>
To same_bits(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

// Some candidates. Both are doubles, so that one vector addition adds to them.
struct Tally {
  double count, weight;

  void operator+=(const Tally& more) {
    count += more.count;
    weight += more.weight;
  }
};

// Weighed candidates from the heaviest down. A histogram tells which few to sort for each question.
class Ranking {
 public:
  struct Run {
    std::vector<float> weights;
    std::vector<int64_t> ids;
  };

  // No weight may be under `floor`.
  Ranking(const Candidates& candidates, float floor)
      : candidates_(candidates),
        shift_(candidates.count > 32768 ? 13
               : candidates.count > 128 ? 18
                                        : 31),
        before_(bucket(floor) + 2) {
    for (int64_t i = 0; i < candidates.count; ++i)
      before_[bucket(candidates.values[i]) + 1] += {1, candidates.values[i]};
    for (size_t i = 1; i < before_.size(); ++i) before_[i] += before_[i - 1];
  }

  // The fewest candidates, and at least one, that weigh `needed`, or else all.
  Tally reach(double needed) const {
    needed = std::min(needed, before_.back().weight);
    const int64_t bucket = first_bucket([&](const Tally& through) { return through.weight >= needed; });
    Tally tally = before_[bucket];
    for (float weight : run(tally.count, before_[bucket + 1].count).weights) {
      tally += {1, weight};
      if (tally.weight >= needed) break;
    }
    return tally;
  }

  // The candidates from rank `begin` to before `end`.
  Run run(int64_t begin, int64_t end) const {
    const int64_t first = first_bucket([&](const Tally& through) { return through.count > begin; }),
                  last = first_bucket([&](const Tally& through) { return through.count >= end; }),
                  skipped = before_[first].count;
    std::vector<std::pair<float, int64_t>> sorted;
    candidates_.for_each_within(
        under_one(((last + 1) << shift_) - 1), under_one(first << shift_),
        [&](int i) { sorted.emplace_back(candidates_.values[i], candidates_.id(i)); });
    std::sort(sorted.begin(), sorted.end(), std::greater<>());
    Run run;
    for (int64_t i = begin - skipped; i < end - skipped; ++i) {
      run.weights.push_back(sorted[i].first);
      run.ids.push_back(sorted[i].second);
    }
    return run;
  }

 private:
  // Positive floats are in the order of their bits, so a bucket is 2^shift_ consecutive floats.
  static constexpr int32_t kOne = 0x3f800000;
  int64_t bucket(float weight) const { return (kOne - same_bits<int32_t>(weight)) >> shift_; }
  static float under_one(int64_t floats) {
    return same_bits<float>(int32_t(std::max<int64_t>(kOne - floats, 0)));
  }

  // The first bucket for which `holds` is true of the tally up to its end.
  template <class Test>
  int64_t first_bucket(const Test& holds) const {
    return std::partition_point(before_.begin() + 1, before_.end(), std::not_fn(holds)) - before_.begin() - 1;
  }

  const Candidates& candidates_;
  const int shift_;
  std::vector<Tally> before_;  // of all the buckets before each
};

int64_t draw_from_nucleus(Candidates& candidates, const Sampling& settings, double uniform) {
  const double needed = settings.top_p * candidates.total;
  // All the weights under this make up less than the nucleus leaves out.
  const float light = (1 - settings.top_p) * candidates.total / candidates.count / 2;
  const float floor = std::max<float>(candidates.heavy_total >= needed ? kHeavy : light, settings.min_p);
  candidates.keep_from(floor);
  const Ranking ranking(candidates, floor);
  const Tally nucleus = ranking.reach(needed);
  const int64_t rank = std::min(ranking.reach(uniform * nucleus.weight).count, nucleus.count) - 1;
  return ranking.run(rank, rank + 1).ids[0];
}

int64_t draw(const Candidates& candidates, double uniform) {
  std::vector<double> blocks;
  for (int64_t first = 0; first < candidates.count; first += kBlock)
    blocks.push_back(candidates.block_total(first));
  double offset = uniform * std::accumulate(blocks.begin(), blocks.end(), 0.0);
  const int64_t first = kBlock * pick(blocks.data(), blocks.size(), offset);
  return candidates.id(first + pick(candidates.values + first, candidates.block_size(first), offset));
}

}  // namespace

int64_t sample(const Kernels& kernels, const float* logits, int64_t count, const Sampling& settings,
               double uniform) {
  Candidates candidates(kernels, logits, count, settings.temperature ? settings.top_k : 0);
  if (!std::isfinite(candidates.peak)) return -1;
  if (!settings.temperature) return candidates.best();
  candidates.weigh(settings.temperature);
  if (settings.top_p < 1) return draw_from_nucleus(candidates, settings, uniform);
  if (settings.min_p > 0) candidates.keep_from(settings.min_p);
  return draw(candidates, uniform);
}

Likeliest likeliest(const Kernels& kernels, const float* logits, int64_t count, double temperature) {
  Candidates candidates(kernels, logits, count, 0);
  if (!std::isfinite(candidates.peak)) return {-1, 0};
  const int64_t token = candidates.best();
  candidates.weigh(temperature);
  return {token, 1 / candidates.total};
}

}  // namespace tlu
