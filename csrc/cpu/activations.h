// The rows that pass between the products of a step.
#pragma once

#include <algorithm>

#include "cpu/model.h"
#include "cpu/scratch.h"
#include "cpu/team.h"

namespace tlu {

// A row for each token: as floats for float matrices and adapters, and as groups for quantised matrices. A
// form that nothing will read is null.
struct Activations {
  float* values;
  Group* groups;  // [tokens][terms][groups in a row]
  int64_t width;
  const float* input_scales = nullptr;  // of the turned matrices that read the groups
  int terms = 1;  // A second term holds what the first one rounded away. It cannot be turned.

  float* row(int64_t token) const { return values + token * width; }
  Group* groups_of(int64_t token, int term = 0) const {
    return groups + (token * terms + term) * divide_up(width, kGroupColumns);
  }

  Forms forms() const { return {bool(values), bool(groups), input_scales}; }

  // Fills a token's groups from its floats.
  void quantize(const Kernels& kernels, int64_t token) const {
    if (groups) quantize(kernels, token, row(token));
  }

  // The same from floats that lie elsewhere.
  void quantize(const Kernels& kernels, int64_t token, const float* x) const {
    kernels.quantize_activations(x, input_scales, width, groups_of(token));
    for (int64_t column = 0; terms == 2 && column < width; column += kGroupColumns) {
      const Group& rounded = groups_of(token)[column / kGroupColumns];
      const int size = std::min<int64_t>(kGroupColumns, width - column);
      float lost[kGroupColumns];
      for (int i = 0; i < size; ++i) lost[i] = x[column + i] - rounded.scale * rounded.codes[i];
      kernels.quantize_activations(lost, nullptr, size, groups_of(token, 1) + column / kGroupColumns);
    }
  }
};

// Room for one batch of activations. Each is thread_local, so that steps after the first touch no new memory.
class Buffer {
 public:
  Activations reserve(int64_t tokens, int64_t width, Forms forms = {}, int terms = 1) {
    const int64_t groups = tokens * terms * divide_up(width, kGroupColumns);
    return {forms.floats ? values_.reserve(tokens * width) : nullptr,
            forms.groups ? groups_.reserve(groups) : nullptr, width, forms.input_scales, terms};
  }

 private:
  Scratch<float> values_;
  Scratch<Group> groups_;
};

// The weights that stream by push every small vector out of the caches between two tokens. `x` may be null.
inline void prefetch_floats(const float* x, int64_t size) {
  for (int64_t i = 0; x && i < size; i += 16) __builtin_prefetch(x + i);
}

inline void multiply_by(float scale, int64_t size, float* x) {
  if (scale == 1) return;
  for (int64_t i = 0; i < size; ++i) x[i] *= scale;
}

inline void multiply_each(const float* factors, int64_t size, float* x) {
  for (int64_t i = 0; i < size; ++i) x[i] *= factors[i];
}

// Work on one token takes less than a hand-over between threads, so tokens go in bunches.
template <class Body>
void for_each_token(Processor processor, int64_t tokens, const Body& body) {
  constexpr int kBunch = 4;
  parallel_for(processor.threads, divide_up(tokens, kBunch), [&](int64_t bunch) {
    for (int token = bunch * kBunch; token < std::min(tokens, (bunch + 1) * kBunch); ++token) body(token);
  });
}

}  // namespace tlu
