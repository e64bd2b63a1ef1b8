// Choosing a token from logits.
#pragma once

#include "cpu/kernels.h"

namespace tlu {

struct Sampling {
  double temperature;  // 0: greedy
  int64_t top_k;       // 0: all
  double top_p;
  double min_p;
};

// `uniform` is a random number from 0 to under 1. Gives -1 if a logit is NaN, or the largest is not finite.
int64_t sample(const Kernels& kernels, const float* logits, int64_t count, const Sampling& settings,
               double uniform);

struct Likeliest {
  int64_t token;  // as from sample
  double probability;
};

Likeliest likeliest(const Kernels& kernels, const float* logits, int64_t count, double temperature);

}  // namespace tlu
