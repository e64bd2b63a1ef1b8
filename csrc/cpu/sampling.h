// Choosing a token from logits. torch_lm_utils/runtime/sampling.py has the same steps in numpy.
#pragma once

#include <array>

#include "cpu/kernels.h"

namespace tlu {

struct Sampling {
  double temperature;  // 0: greedy
  int64_t top_k;       // 0: all
  double top_p;
  double min_p;
};

// The token is -1 if a logit is NaN, or the largest is not finite.
struct Choice {
  int64_t token;
  int rolls_used;
};

// `rolls` are random numbers from 0 to under 1.
Choice sample(const Kernels& kernels, const float* logits, int64_t count, const Sampling& settings,
              std::array<double, 2> rolls);

struct Likeliest {
  int64_t token;  // as in Choice
  double probability;
};

Likeliest likeliest(const Kernels& kernels, const float* logits, int64_t count, double temperature);

}  // namespace tlu
