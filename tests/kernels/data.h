// Random inputs, and the number formats in plain scalar code that shares nothing with the kernels.
#pragma once

#include <cstdint>
#include <ostream>

#include "harness.h"

namespace tlu {
std::ostream& operator<<(std::ostream& stream, Format format);
}

namespace tlu::test {

constexpr Format kFloatFormats[] = {Format::kFloat32, Format::kFloat16, Format::kBFloat16};
constexpr Format kFormats[] = {Format::kFloat32, Format::kFloat16, Format::kBFloat16, Format::kInt8,
                               Format::kInt4};

inline bool is_quantized(Format format) { return format == Format::kInt8 || format == Format::kInt4; }

// Uniform in [-peak, peak], from one seeded generator.
Floats random_floats(int64_t count, float peak = 1);

// The value of the bits of a 16-bit float.
float decode(Format format, uint16_t bits);
// The nearest value of a float format, ties to even.
double round_to(Format format, double value);

// Each 32 values as codes up to 127 times one scale.
std::vector<Group> to_groups(const float* x, int64_t size);

// A matrix of any format that owns its memory, which starts as zero bytes.
class Stored {
 public:
  Stored(Format format, int64_t rows, int64_t columns);
  // The values go up to about `peak`. Quantised ones use every code, and scales of both signs.
  static Stored random(Format format, int64_t rows, int64_t columns, float peak = 1);

  Matrix view() const;
  // A quantised matrix's padding can be read too.
  float at(int64_t row, int64_t column) const;
  float scale_at(int64_t row, int64_t column) const;
  Floats values() const;

  Format format;
  int64_t rows, columns;
  std::vector<uint8_t> bytes;
  std::vector<uint16_t> scales;

 private:
  int bits() const { return format == Format::kInt4 ? 4 : 8; }
  // Of a quantised weight's block and group.
  int64_t tile(int64_t row, int64_t column) const { return row / 16 * ((columns + 31) / 32) + column / 32; }
};

}  // namespace tlu::test
