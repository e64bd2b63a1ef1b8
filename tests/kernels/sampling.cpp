// Sampling at the edges: ties, extreme settings and rolls, and sizes that are no multiple of a vector.
#include "cpu/sampling.h"

#include <algorithm>

#include "data.h"

namespace tlu::test {
namespace {

constexpr double kLastRoll = 1 - 0x1p-53;

// Whether each of the settings lets `token` be chosen, in double precision and with ties in its favour.
bool is_allowed(const Floats& logits, const Sampling& settings, int64_t token) {
  if (token < 0 || token >= int64_t(logits.size()) || std::isinf(logits[token])) return false;
  const double peak = *std::max_element(logits.begin(), logits.end());
  const auto weight = [&](float logit) { return std::exp((logit - peak) / settings.temperature); };
  int64_t better = 0;
  double total = 0, better_total = 0;
  for (float logit : logits) {
    total += weight(logit);
    if (logit > logits[token]) ++better, better_total += weight(logit);
  }
  return (!settings.top_k || better < settings.top_k) && better_total <= (settings.top_p + 1e-5) * total &&
         weight(logits[token]) >= settings.min_p * (1 - 1e-5);
}

void check_cuts(const Kernels& kernels) {
  for (int size : {1, 2, 17, 259, 2600}) {
    for (float peak : {0.0f, 0.5f, 30.0f, 3e38f}) {
      Floats logits = random_floats(size, peak);
      for (int i = 1; i < size; i += 5) logits[i] = i % 2 ? -INFINITY : logits[i - 1];
      for (const Sampling& settings : {Sampling{1, 0, 1, 0},
                                       {1e-9, 0, 0.9, 0},
                                       {1e30, 2, 1, 0},
                                       {0.7, 0, 0, 0},
                                       {2, 0, kLastRoll, 0},
                                       {1, size - 1, 0.99, 0.01},
                                       {1, 0, 0.5, 1},
                                       {1, INT64_MAX, 1, 0.5}}) {
        for (double roll : {0.0, 0.6, kLastRoll}) {
          const int64_t token = sample(kernels, logits.data(), size, settings, roll);
          expect(is_allowed(logits, settings, token),
                 text(kernels.name, "size", size, "peak", peak, "token", token));
        }
      }
      const int64_t best = std::max_element(logits.begin(), logits.end()) - logits.begin();
      expect(sample(kernels, logits.data(), size, {}, 0) == best &&
                 likeliest(kernels, logits.data(), size, 1).token == best,
             text("the first of the best of", size));
    }
  }
}

TEST(a_sample_is_within_every_cut) {
  for (const Kernels* kernels : instruction_sets()) check_cuts(*kernels);
}

TEST(logits_that_are_not_finite_give_no_token) {
  for (float bad : {NAN, INFINITY}) {
    for (int index = 0; index < 19; ++index) {
      Floats logits = random_floats(19);
      logits[index] = bad;
      for (const Kernels* kernels : instruction_sets())
        expect(sample(*kernels, logits.data(), 19, {1, 3, 0.9, 0}, 0) == -1, text(bad, "at", index));
    }
  }
}

}  // namespace
}  // namespace tlu::test
