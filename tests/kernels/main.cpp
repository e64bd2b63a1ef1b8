// Usage: kernel_test [the name of the set that should be the fastest on this processor]
#include <cmath>
#include <cstdio>
#include <map>

#include "cpu/instruction_sets.h"
#include "harness.h"

namespace tlu::sets {
extern const Kernels avx512_simde, avx512_vnni_simde;
}

namespace tlu::test {
namespace {

constexpr int kFailuresShown = 3;  // of each test
int checks = 0, failures = 0, earlier_failures = 0;

std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

bool within(double found, double wanted, double tolerance) {
  return std::isnan(wanted) ? std::isnan(found) : found == wanted || std::abs(found - wanted) <= tolerance;
}

// Empty if nothing differs.
std::string first_difference(const Floats& found, const Floats& portable, const Expected& expected) {
  if (found.size() != expected.values.size())
    return text(found.size(), "values, not", expected.values.size());
  for (size_t i = 0; i < found.size(); ++i) {
    const double wanted = expected.values[i], tolerance = expected.tolerances[i];
    if (!within(found[i], wanted, tolerance) || !within(found[i], portable[i], tolerance)) {
      return text("value", i, "is", found[i], "portable", portable[i], "scalar", wanted, "tolerance",
                  tolerance);
    }
  }
  return {};
}

}  // namespace

bool add_test(const char* name, void (*body)()) { return tests().emplace(name, body).second; }

const std::vector<const Kernels*>& instruction_sets() {
  static const std::vector<const Kernels*> all = [] {
    const std::vector<const Kernels*> supported = supported_kernels();
    std::vector<const Kernels*> found(supported.rbegin(), supported.rend());
#if defined(TLU_EMULATE)
    found.insert(found.end(), {&sets::avx512_simde, &sets::avx512_vnni_simde});
#endif
    return found;
  }();
  return all;
}

void expect(bool condition, const std::string& what) {
  ++checks;
  if (!condition && ++failures <= earlier_failures + kFailuresShown)
    std::printf("  FAILED: %s\n", what.c_str());
}

void compare(const std::string& what, const Expected& expected,
             const std::function<Floats(const Kernels&)>& run) {
  Floats portable;
  for (const Kernels* kernels : instruction_sets()) {
    const Floats found = run(*kernels);
    if (kernels == instruction_sets().front()) portable = found;
    const std::string difference = first_difference(found, portable, expected);
    expect(difference.empty(), text(kernels->name, what, difference));
  }
}

}  // namespace tlu::test

int main(int count, char** arguments) {
  using namespace tlu::test;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  for (const tlu::Kernels* kernels : instruction_sets()) std::printf("instruction set: %s\n", kernels->name);
  if (count > 1) {
    const std::string fastest = tlu::supported_kernels().front()->name;
    expect(fastest == arguments[1], text("the fastest set is", fastest));
  }
  for (const auto& [name, body] : tests()) {
    std::printf("%s\n", name.c_str());
    earlier_failures = failures;
    body();
  }
  std::printf("%d checks, %d failed\n", checks, failures);
  return failures > 0;
}
