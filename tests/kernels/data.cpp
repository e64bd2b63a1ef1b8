#include "data.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

namespace tlu {

std::ostream& operator<<(std::ostream& stream, Format format) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "int8", "int4"};
  return stream << kNames[int(format)];
}

}  // namespace tlu

namespace tlu::test {
namespace {

std::mt19937 generator;

struct Fields {
  int fraction_bits, bias;
};

Fields fields(Format format) {
  return format == Format::kFloat32   ? Fields{23, 127}
         : format == Format::kFloat16 ? Fields{10, 15}
                                      : Fields{7, 127};
}

// The power of two that a format's values around `value` are multiples of.
int last_place(Format format, double value) {
  return std::max(std::ilogb(value), 1 - fields(format).bias) - fields(format).fraction_bits;
}

// The bits of a 16-bit float near a value in its range.
uint16_t encode(Format format, float value) {
  const auto [fraction_bits, bias] = fields(format);
  const int place = last_place(format, value), exponent = place + fraction_bits + bias - 1;
  return (value < 0) << 15 | ((exponent << fraction_bits) + int(std::ldexp(std::abs(value), -place)));
}

}  // namespace

Floats random_floats(int64_t count, float peak) {
  Floats values(count);
  for (float& value : values) value = (generator() * 0x1p-31 - 1) * peak;
  return values;
}

float decode(Format format, uint16_t bits) {
  const auto [fraction_bits, bias] = fields(format);
  const int one = 1 << fraction_bits, exponent = (bits & 0x7fff) / one, fraction = bits % one;
  if (exponent == 2 * bias + 1) return fraction ? NAN : bits >> 15 ? -INFINITY : INFINITY;
  const float magnitude =
      std::ldexp(exponent ? one + fraction : fraction, std::max(exponent, 1) - bias - fraction_bits);
  return bits >> 15 ? -magnitude : magnitude;
}

double round_to(Format format, double value) {
  if (!std::isfinite(value)) return value;
  const int place = last_place(format, value);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -place)), place);
  return std::ilogb(rounded) > fields(format).bias ? value * INFINITY : rounded;
}

std::vector<Group> to_groups(const float* x, int64_t size) {
  std::vector<Group> groups((size + 31) / 32);
  for (int64_t i = 0; i < size; ++i)
    groups[i / 32].scale = std::max(groups[i / 32].scale, std::abs(x[i]) / 127);
  for (int64_t i = 0; i < size; ++i) {
    Group& group = groups[i / 32];
    const int code = x[i] == 0 ? 0 : std::lrint(x[i] / group.scale);
    group.codes[i % 32] = code;
    group.cancel4 -= 8 * code;
    group.cancel8 -= 128 * code;
  }
  return groups;
}

Stored::Stored(Format format, int64_t rows, int64_t columns) : format(format), rows(rows), columns(columns) {
  if (is_quantized(format)) scales.resize((tile(rows - 1, columns - 1) + 1) * 16);
  bytes.resize(is_quantized(format) ? scales.size() * 4 * bits()
                                    : rows * columns * (format == Format::kFloat32 ? 4 : 2));
}

Stored Stored::random(Format format, int64_t rows, int64_t columns, float peak) {
  Stored matrix(format, rows, columns);
  if (is_quantized(format)) {
    for (uint8_t& byte : matrix.bytes) byte = generator();
    for (uint16_t& scale : matrix.scales) {
      scale = encode(Format::kFloat16, random_floats(1, peak / (1 << (matrix.bits() - 1)))[0]);
    }
    return matrix;
  }
  const Floats values = random_floats(rows * columns, peak);
  std::vector<uint16_t> narrow;
  if (format != Format::kFloat32) {
    for (float value : values) narrow.push_back(encode(format, value));
  }
  const void* source = narrow.empty() ? static_cast<const void*>(values.data()) : narrow.data();
  std::memcpy(matrix.bytes.data(), source, matrix.bytes.size());
  return matrix;
}

Matrix Stored::view() const {
  return {bytes.data(), scales.empty() ? nullptr : scales.data(), format, rows, columns};
}

float Stored::scale_at(int64_t row, int64_t column) const {
  return decode(Format::kFloat16, scales[tile(row, column) * 16 + row % 16]);
}

float Stored::at(int64_t row, int64_t column) const {
  const auto element = [&](auto value) {
    std::memcpy(&value, &bytes[(row * columns + column) * sizeof value], sizeof value);
    return value;
  };
  if (format == Format::kFloat32) return element(float{});
  if (!is_quantized(format)) return decode(format, element(uint16_t{}));
  const int64_t run = tile(row, column) * bits() + column % (4 * bits()) / 4;
  const int byte = bytes[(run * 16 + row % 16) * 4 + column % 4];
  const int code = bits() == 8 ? byte : column % 32 < 16 ? byte % 16 : byte / 16;
  return scale_at(row, column) * (code - (1 << (bits() - 1)));
}

Floats Stored::values() const {
  Floats all(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) all[i] = at(i / columns, i % columns);
  return all;
}

}  // namespace tlu::test
