// The backward pass of attend.h. It computes the weights again, a block of keys at a time.
//
// Scores are [keys][rows], so that what belongs to a row is a lane of a vector.
#pragma once

#include "cpu/kernels/rowwise.h"
#include "cpu/kernels/transpose.h"

namespace tlu {
namespace {

// out[count][width] (+)= x[count][depth] times right[depth][width]
inline void multiply_dense(const float* x, int64_t x_stride, int count, const float* right, int depth,
                           int width, float* out, bool add) {
  mix<float>({x, x_stride, count, right, width, depth, width, out, width, add, right, 0});
}

// From scores to weights, and from the weights' gradients to the scores'. `means` are the weights' gradients,
// averaged by weight.
inline void softmax_backward(const AttentionBackwardTask& a, int64_t first_key, int keys, const float* means,
                             float* scores, float* gradients) {
  for (int row = 0; row < a.rows; row += kLanes) {
    const int count = a.rows - row;
    const Float log_totals = load(a.log_totals + row, count), mean = load(means + row, count);
    Int tokens;
    for (int lane = 0; lane < kLanes; ++lane) tokens[lane] = (a.first_row + row + lane) / a.heads - first_key;
    for (int key = 0; key < keys; ++key) {
      const Float score = load(scores + key * a.rows + row, count);
      const Float weight =
          Unsigned(tokens - key) < uint32_t(a.window) ? exponential(score - log_totals) : Float{};
      Float gradient = weight * (load(gradients + key * a.rows + row, count) - mean);
      if (a.softcap > 0) gradient *= 1 - score * score * (1 / (a.softcap * a.softcap));
      store(scores + key * a.rows + row, weight, count);
      store(gradients + key * a.rows + row, gradient, count);
    }
  }
}

void attend_backward(const AttentionBackwardTask& a) {
  static_assert(3 * kKeyBlock * kStripRows <= kPanelFloats);
  const int rows = a.rows, size = a.head_dim;
  const int64_t padded = divide_up(size, kLanes) * kLanes;
  float *query_columns = a.columns, *gradient_columns = a.columns + padded * rows;
  transpose_floats(a.queries, size, {0, 0, rows, size}, query_columns);
  transpose_floats(a.out_gradients, size, {0, 0, rows, size}, gradient_columns);
  float means[kStripRows];
  for (int row = 0; row < rows; ++row) {
    Float sum = {};
    for (int i = 0; i < size; i += kLanes)
      sum += load(a.out + row * size + i, size - i) * load(a.out_gradients + row * size + i, size - i);
    means[row] = reduce(sum, plus)[0];
  }

  float *weights = a.panel, *gradients = weights + kKeyBlock * rows, *by_row = gradients + kKeyBlock * rows;
  const int64_t begin = most(a.first_row / a.heads + 1 - a.window, 0),
                end = divide_up(a.first_row + rows, a.heads);
  for (int64_t first = begin; first < end; first += kKeyBlock) {
    const int keys = least(kKeyBlock, end - first);
    const int64_t offset = first * size;
    multiply_dense(a.keys + offset, size, keys, query_columns, size, rows, weights, false);
    if (a.softcap > 0) apply_softcap(weights, a.softcap, keys * rows);
    multiply_dense(a.values + offset, size, keys, gradient_columns, size, rows, gradients, false);
    softmax_backward(a, first, keys, means, weights, gradients);
    multiply_dense(weights, rows, keys, a.out_gradients, rows, size, a.value_gradients + offset, true);
    multiply_dense(gradients, rows, keys, a.queries, rows, size, a.key_gradients + offset, true);
    transpose_floats(gradients, rows, {0, 0, keys, rows}, by_row);
    multiply_dense(by_row, keys, rows, a.keys + offset, keys, size, a.query_gradients, first > begin);
  }
}

}  // namespace
}  // namespace tlu
