#include "cpu/sampling.h"

#include <nanobind/stl/pair.h>

#include "python/weights.h"

namespace tlu::python {
namespace {

using namespace nb::literals;

const float* checked_logits(const Array& logits) {
  require(logits.ndim() == 1 && in_range(logits.shape(0)), "the logits must be one row");
  require_floats(logits, {int64_t(logits.shape(0))});
  return static_cast<const float*>(logits.data());
}

bool is_share(double value) { return value >= 0 && value <= 1; }

int64_t call_sample(const Kernels& kernels, const Array& logits, double temperature, int64_t top_k,
                    double top_p, double min_p, double uniform) {
  require(temperature >= 0 && top_k >= 0 && is_share(top_p) && is_share(min_p), "a setting is out of range");
  require(is_share(uniform), "the random number is out of range");
  return sample(kernels, checked_logits(logits), logits.size(), {temperature, top_k, top_p, min_p}, uniform);
}

// Gives the token and its probability.
std::pair<int64_t, double> call_likeliest(const Kernels& kernels, const Array& logits, double temperature) {
  require(temperature > 0, "the temperature is out of range");
  const Likeliest best = likeliest(kernels, checked_logits(logits), logits.size(), temperature);
  return {best.token, best.probability};
}

}  // namespace

// These keep the GIL: they take less time than winning it back can, and no Python changes the logits
// meanwhile.
void define_sampling(nb::class_<Kernels>& kernels) {
  kernels.def("sample", call_sample, "logits"_a.noconvert(), "temperature"_a, "top_k"_a, "top_p"_a, "min_p"_a,
              "uniform"_a);
  kernels.def("likeliest", call_likeliest, "logits"_a.noconvert(), "temperature"_a);
}

}  // namespace tlu::python
