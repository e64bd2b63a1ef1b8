// The kernels of recurrent layers.
#pragma once

#include "cpu/simd/vector.h"

namespace tlu {
namespace {

// Calls body(offset, count) for each vector's worth of `size` values. Where the vector is whole, `count` is a
// constant, so that the main loop has no branch.
template <class Body>
inline void for_each_vector(int64_t size, const Body& body) {
  int64_t offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, kLanes);
  if (offset < size) body(offset, size - offset);
}

void convolve(const Taps& taps, const float* const* rows, float* out) {
  for_each_vector(taps.channels, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
    Float sum = taps.bias ? load(taps.bias + i, count) : Float{};
    for (int tap = 0; tap < taps.count; ++tap)
      sum =
          multiply_add(load(taps.weights + tap * taps.channels + i, count), load(rows[tap] + i, count), sum);
    store(out + i, sum, count);
  });
}

float dot(const float* a, const float* b, int size) {
  Float sum = {};
  for (int i = 0; i < size; i += kLanes)
    sum = multiply_add(load(a + i, size - i), load(b + i, size - i), sum);
  return reduce(sum, plus)[0];
}

// Each row of the memory makes one channel of the output, and depends on no other row. Four rows go together,
// so that they share their loads of the key and the query, and the sums across lanes.
void delta_rule(const DeltaTask& task) {
  const int size = task.key_dim;
  const float* memory = task.before;
  for (int64_t token = 0; token < task.tokens; ++token, memory = task.after) {
    const float *query = task.queries + token * task.stride, *key = task.keys + token * task.stride;
    const float decay = task.decays[token * task.heads], rate = task.rates[token * task.heads];
    const float overlap = dot(query, key, size);
    for (int first = 0; first < task.rows; first += 4) {
      const int rows = smaller(4, task.rows - first);
      Float by_key[4] = {}, by_query[4] = {};
      for_each_vector(size, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
        const Float k = load(key + i, count), q = load(query + i, count);
        UNROLLED_FOR (int row = 0; row < 4; ++row) {
          const Float held = load(memory + (first + smaller(row, rows - 1)) * size + i, count);
          by_key[row] = multiply_add(held, k, by_key[row]);
          by_query[row] = multiply_add(held, q, by_query[row]);
        }
      });
      const Quad expected = decay * sum_each(by_key[0], by_key[1], by_key[2], by_key[3]);
      const Quad recalled = decay * sum_each(by_query[0], by_query[1], by_query[2], by_query[3]);
      for (int row = 0; row < rows; ++row) {
        const float correction = rate * (task.values[token * task.stride + first + row] - expected[row]);
        task.out[token * task.out_stride + first + row] = recalled[row] + correction * overlap;
        const float* from = memory + (first + row) * size;
        float* to = task.after + (first + row) * size;
        for_each_vector(size, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
          const Float kept = decay * load(from + i, count);
          store(to + i, multiply_add(load(key + i, count), splat(correction), kept), count);
        });
      }
    }
  }
}

}  // namespace
}  // namespace tlu
