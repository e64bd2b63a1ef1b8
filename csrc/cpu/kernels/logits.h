// The passes over a whole vocabulary that sampling takes.
#pragma once

#include "cpu/simd/vector.h"

namespace tlu {
namespace {

bool group_maxima(const float* x, int64_t size, int64_t groups, float* maxima) {
  Int nan = {};
  const auto take = [&](float* held, Float value) {
    nan |= value != value;
    store(held, larger(load(held), value));
  };
  const int64_t whole = size / kLanes * kLanes;
  for (int64_t first = 0; first < whole; first += groups)
    for (int64_t i = 0, end = least(groups, whole - first); i < end; i += kLanes)
      take(maxima + i, load(x + first + i));
  Float rest = splat(-kInfinity);
  for (int64_t i = whole; i < size; ++i) rest[i - whole] = x[i];
  take(maxima + whole % groups, rest);
  return !reduce(nan, plus)[0];
}

void weigh_logits(const float* x, int64_t size, float peak, float scale, float* out) {
  for (int64_t i = 0; i < size; i += kLanes)
    store(out + i, smaller(exponential((load(x + i, size - i) - peak) * scale), splat(1)), size - i);
}

float sum_from(const float* x, int64_t size, float floor) {
  Float sum = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Float value = load(x + i, size - i);
    sum += value >= floor ? value : Float{};
  }
  return reduce(sum, plus)[0];
}

// It is quick where few values are found, or all.
int64_t find_within(const float* x, int64_t size, float low, float high, int* indices) {
  constexpr int kRun = 32;
  int64_t listed = 0;
  for (int first = 0; first < size; first += kRun) {
    if (first + kRun <= size) {
      Int within = {};
      UNROLLED_FOR (int i = 0; i < kRun; i += kLanes) {
        const Float value = load(x + first + i);
        within = smaller(larger(splat(low), value), splat(high)) == value ? within + 1 : within;
      }
      const int count = reduce(within, plus)[0];
      if (count == kRun)
        for (int i = 0; i < kRun; ++i) indices[listed++] = first + i;
      if (count == kRun || count == 0) continue;
    }
    for (int i = first, end = least(first + kRun, size); i < end; ++i) {
      indices[listed] = i;
      listed += (x[i] >= low) & (x[i] <= high);
    }
  }
  return listed;
}

}  // namespace
}  // namespace tlu
