// Random inputs, and the number formats in plain scalar code that shares nothing with the kernels.
#pragma once

#include <cmath>
#include <cstdint>
#include <ostream>

#include "harness.h"

namespace tlu {
std::ostream& operator<<(std::ostream& stream, Format format);
}

namespace tlu::test {

// How a matrix is stored. With a layout, the format is that of its scales.
struct Storage {
  constexpr Storage(Format format, Layout layout = {}, bool multipliers = false)
      : format(format), layout(layout), multipliers(multipliers) {}

  Format format;
  Layout layout;
  bool multipliers;
};

std::ostream& operator<<(std::ostream& stream, const Storage& storage);

constexpr Storage kInt8{Format::kFloat16, {8}}, kInt4{Format::kFloat16, {4}};
constexpr Format kFloatFormats[] = {Format::kFloat32, Format::kFloat16, Format::kBFloat16};
constexpr Storage kFormats[] = {Format::kFloat32, Format::kFloat16, Format::kBFloat16, kInt8, kInt4};
// Every number of bits, and every other feature both with and without halves of groups.
constexpr Storage kLayouts[] = {
    {Format::kFloat16, {2, 3, true}, true},
    {Format::kFloat16, {3, 3}, true},
    {Format::kFloat16, {4, 3, true}, true},
    {Format::kFloat16,
     {4, 0, false, true, {-128, -99, -70, -50, -33, -20, -9, 0, 1, 8, 21, 34, 55, 77, 100, 127}}},
    {Format::kBFloat16, {4, 0, false, true, {-16, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, 15}}},
    {Format::kFloat16, {3}},
    {Format::kFloat16, {5}},
    {Format::kFloat16, {6}},
    {Format::kFloat16, {5, 3, true}, true},
    {Format::kBFloat16, {6, 1, true}},
    {Format::kFloat32, {6, 2}, true},
    {Format::kBFloat16, {8, 1, true}},
};

inline bool is_quantized(const Storage& storage) { return storage.layout.bits; }

// Uniform in [-peak, peak], from one seeded generator.
Floats random_floats(int64_t count, float peak = 1);

// The value of the bits of a 16-bit float.
float decode(Format format, uint16_t bits);
// The nearest value of a float format, ties to even.
double round_to(Format format, double value);

// Each 32 values as codes up to 127 times one scale, without their sums.
std::vector<Group> to_groups(const float* x, int64_t size);

// What a turned matrix multiplies, in whole groups.
template <class Real>
std::vector<Real> turn(const std::vector<Real>& x, const float* input_scales) {
  std::vector<Real> out((x.size() + 31) / 32 * 32);
  for (size_t i = 0; i < x.size(); ++i) {
    for (size_t j = 0; j < 32; ++j)
      out[i / 32 * 32 + j] += (__builtin_parity(i & j) ? -1 : 1) * x[i] * input_scales[i] / std::sqrt(32.0);
  }
  return out;
}

// A matrix of any format that owns its memory, which starts as zero bytes.
class Stored {
 public:
  // A scale is for fewer groups than the layout says if that number does not divide the width.
  Stored(Storage storage, int64_t rows, int64_t columns);
  // The values go up to about `peak`. Quantised ones use every code, and scales of both signs.
  static Stored random(Storage storage, int64_t rows, int64_t columns, float peak = 1);

  Matrix view() const;
  // A quantised matrix's padding can be read too.
  float at(int64_t row, int64_t column) const;
  // The size of the terms that a weight is the sum of.
  float bulk_at(int64_t row, int64_t column) const;
  Floats values() const;

  Storage storage;
  int64_t rows, columns;
  std::vector<uint8_t> bytes, scales;
  std::vector<int8_t> multipliers;

 private:
  // Of a quantised weight's block and group.
  int64_t tile(int64_t row, int64_t column) const { return row / 16 * ((columns + 31) / 32) + column / 32; }
  int lanes() const { return storage.layout.offsets ? 32 : 16; }
  int parts() const {
    return storage.layout.bits == 2 || storage.layout.bits == 3 || storage.layout.bits == 6 ? 2 : 1;
  }
  // A weight's scale (0) or offset (1).
  float factor(int64_t row, int64_t column, int term) const;
};

}  // namespace tlu::test
