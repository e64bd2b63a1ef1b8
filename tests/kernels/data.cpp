#include "data.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

namespace tlu {

std::ostream& operator<<(std::ostream& stream, Format format) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "int8"};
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

int size_of(Format format) { return format == Format::kFloat32 ? 4 : 2; }

float element(Format format, const std::vector<uint8_t>& bytes, int64_t index) {
  const auto read = [&](auto value) {
    std::memcpy(&value, &bytes[index * sizeof value], sizeof value);
    return value;
  };
  return format == Format::kFloat32 ? read(float{}) : decode(format, read(uint16_t{}));
}

// With `coarse`, float32 values have no more digits than float16 ones.
void fill(Format format, std::vector<uint8_t>& bytes, float peak, bool coarse) {
  for (size_t at = 0; at < bytes.size(); at += size_of(format)) {
    float value = random_floats(1, peak)[0];
    if (coarse) value = round_to(Format::kFloat16, value);
    const uint16_t narrow = format == Format::kFloat32 ? 0 : encode(format, value);
    std::memcpy(&bytes[at], format == Format::kFloat32 ? static_cast<const void*>(&value) : &narrow,
                size_of(format));
  }
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Storage& storage) {
  return stream << storage.format << (is_quantized(storage) ? text(", bits", int(storage.layout.bits)) : "");
}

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
    group.codes[i % 32] = x[i] == 0 ? 0 : std::lrint(x[i] / group.scale);
  }
  return groups;
}

Stored::Stored(Storage wanted, int64_t rows, int64_t columns)
    : storage(wanted), rows(rows), columns(columns) {
  Layout& layout = storage.layout;
  const int64_t tiles = tile(rows - 1, columns - 1) + 1;
  while ((columns + 31) / 32 % (1 << layout.scale_shift)) --layout.scale_shift;
  bytes.resize(layout.bits ? tiles * 64 * layout.bits : rows * columns * size_of(storage.format));
  if (layout.bits) scales.resize((tiles >> layout.scale_shift) * lanes() * size_of(storage.format));
  if (storage.multipliers) multipliers.resize(tiles * parts() * lanes());
}

Stored Stored::random(Storage storage, int64_t rows, int64_t columns, float peak) {
  Stored matrix(storage, rows, columns);
  if (!is_quantized(storage)) {
    fill(storage.format, matrix.bytes, peak, false);
    return matrix;
  }
  for (uint8_t& byte : matrix.bytes) byte = generator();
  for (int8_t& multiplier : matrix.multipliers) multiplier = int8_t(generator());
  const int reach = storage.layout.has_table ? 128 : 1 << (storage.layout.bits - 1);
  fill(storage.format, matrix.scales, peak / reach / (storage.multipliers ? 128 : 1), true);
  return matrix;
}

Matrix Stored::view() const {
  return {bytes.data(), scales.empty() ? nullptr : scales.data(),           storage.format, rows,
          columns,      multipliers.empty() ? nullptr : multipliers.data(), storage.layout};
}

float Stored::factor(int64_t row, int64_t column, int term) const {
  const int64_t lane = 16 * term + row % 16, part = tile(row, column) * parts() + column % 32 * parts() / 32;
  const float scale =
      element(storage.format, scales, (tile(row, column) >> storage.layout.scale_shift) * lanes() + lane);
  return storage.multipliers ? scale * multipliers[part * lanes() + lane] : scale;
}

float Stored::at(int64_t row, int64_t column) const {
  if (!is_quantized(storage)) return element(storage.format, bytes, row * columns + column);
  const Layout& layout = storage.layout;
  int code = 0, done = 0;
  for (int width : {8, 4, 2, 1}) {
    if (layout.bits - done < width) continue;
    const int step = column % 32 / 4;
    const int64_t run = tile(row, column) * layout.bits + done + step % width;
    code += (bytes[(run * 16 + row % 16) * 4 + column % 4] >> (step / width * width)) % (1 << width) << done;
    done += width;
  }
  if (layout.offsets) return factor(row, column, 0) * code + factor(row, column, 1);
  return factor(row, column, 0) * (layout.has_table ? layout.table[code] : code - (1 << (layout.bits - 1)));
}

float Stored::bulk_at(int64_t row, int64_t column) const {
  if (!storage.layout.offsets) return std::abs(at(row, column));
  return std::abs(factor(row, column, 0)) * (1 << storage.layout.bits) + std::abs(factor(row, column, 1));
}

Floats Stored::values() const {
  Floats all(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) all[i] = at(i / columns, i % columns);
  return all;
}

}  // namespace tlu::test
