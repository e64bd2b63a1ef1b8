// Registers tests, and compares every instruction set with a scalar result.
#pragma once

#include <functional>
#include <sstream>
#include <string>
#include <vector>

#include "cpu/kernels.h"

namespace tlu::test {

// Every buffer is a vector of just the size that a kernel may touch, so that the sanitizer sees any overrun.
using Floats = std::vector<float>;

// The most that one float32 operation changes a value, as a share of it.
constexpr double kRounding = 0x1p-24;

// What scalar loops give, and how far from each value float32 arithmetic in any order may land.
struct Expected {
  std::vector<double> values, tolerances;

  void add(double value, double tolerance = 0) {
    values.push_back(value);
    tolerances.push_back(tolerance);
  }
};

// The portable set, then all others that can run here.
const std::vector<const Kernels*>& instruction_sets();

void expect(bool condition, const std::string& what);

// Expects each set's result to be as close as `expected` allows, both to it and to the portable set's.
void compare(const std::string& what, const Expected& expected,
             const std::function<Floats(const Kernels&)>& run);

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  ((stream << parts << ' '), ...);
  return stream.str();
}

bool add_test(const char* name, void (*body)());

#define TEST(name)                                 \
  void name();                                     \
  const bool name##_added = add_test(#name, name); \
  void name()

}  // namespace tlu::test
