// Work on one row of floats at a time.
#pragma once

#include "cpu/simd/vector.h"

namespace tlu {
namespace {

void normalize(const float* x, const float* gain, float epsilon, int64_t size, float* out) {
  Float squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Float value = load(x + i, size - i);
    squares = multiply_add(value, value, squares);
  }
  const float factor = 1 / __builtin_sqrtf(reduce(squares, plus)[0] / size + epsilon);
  for (int64_t i = 0; i < size; i += kLanes) {
    store(out + i, load(x + i, size - i) * factor * load(gain + i, size - i), size - i);
  }
}

// gelu is x * sigmoid(something) too, because (1 + tanh(u)) / 2 is sigmoid(2u).
void activate(Activation activation, float* gate, const float* up, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) {
    const Float x = load(gate + i, size - i);
    const Float argument =
        activation == Activation::kGeluTanh ? 1.59576912f * (x + 0.044715f * x * x * x) : x;
    const Float y = (activation == Activation::kSigmoid ? splat(1) : x) / (1 + exponential(-argument));
    store(gate + i, up ? y * load(up + i, size - i) : y, size - i);
  }
}

void add_scaled(const float* x, float scale, int64_t size, float* out) {
  for (int64_t i = 0; i < size; i += kLanes) {
    store(out + i, multiply_add(load(x + i, size - i), splat(scale), load(out + i, size - i)), size - i);
  }
}

void apply_softcap(float* x, float cap, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes) {
    store(x + i, cap - 2 * cap / (exponential(load(x + i, size - i) * (2 / cap)) + 1), size - i);
  }
}

void narrow(const float* x, int64_t size, Format format, void* out) {
  const auto copy = [&](auto* to) {
    for (int64_t i = 0; i < size; i += kLanes) store(to + i, load(x + i, size - i), size - i);
  };
  if (format == Format::kFloat32) return copy(static_cast<float*>(out));
  if (format == Format::kFloat16) return copy(static_cast<Half*>(out));
  copy(static_cast<BFloat*>(out));
}

}  // namespace
}  // namespace tlu
