// Reading the quantised layout, a vector of rows at a time.
#pragma once

#include "cpu/simd/vector.h"

namespace tlu {
namespace {

// What a kernel knows about a layout when it is compiled. The rest costs a branch for each group.
template <int kBits, bool kTable = false, bool kPlain = false>
struct Codes {
  static constexpr int bits = kBits;
  static constexpr bool plain = kPlain;
  static constexpr int parts = group_parts(kBits);
  // Codes are shifted up to 4 or 8 bits, so that the products know only two zero points: 8 and 128.
  static constexpr int width = kBits > 4 || kTable ? 8 : 4;
  static constexpr int padding = kTable ? 0 : width - kBits;

  // The codes of columns 4 * step to 4 * step + 3 of a group, one to a byte.
  static Int load(const uint8_t* group, int step, const Layout& layout) {
    constexpr int kLow = low_plane(kBits);
    Int codes = plane<kLow, padding>(group, step);
    if constexpr (kBits > kLow) codes |= plane<kBits - kLow, padding + kLow>(group + kLow * kRunBytes, step);
    if constexpr (kTable) codes = look_up(read<Table>(layout.table) ^ 0x80, codes);
    return codes;
  }

 private:
  template <int kWidth, int kPlace>
  static Int plane(const uint8_t* runs, int step) {
    const Unsigned run = read<Unsigned>(runs + step % kWidth * kRunBytes);
    const int up = kPlace - step / kWidth * kWidth;
    return Int((up > 0 ? run << up : run >> -up) & ((1u << kWidth) - 1) * (0x01010101u << kPlace));
  }
};

// Calls body(Codes<...>).
template <class Body>
inline void with_codes(const Matrix& matrix, const Body& body) {
  const int bits = matrix.layout.bits;
  if (is_plain(matrix)) return bits == 8 ? body(Codes<8, false, true>{}) : body(Codes<4, false, true>{});
  if (matrix.layout.has_table) return body(Codes<4, true>{});
  if (bits == 8) return body(Codes<8>{});
  with_constant<5>(bits - 1, [&](auto less) { body(Codes<decltype(less)::value + 1>{}); });
}

// The kLanes rows from one on, which is a multiple of kLanes. Past a row's last group come the next block's.
template <class Kind>
class Rows {
 public:
  static constexpr int kGroupBytes = Kind::bits * kRunBytes;

  Rows() = default;
  Rows(const Matrix& m, int64_t row) {
    const int64_t first = row / kBlockRows * divide_up(m.columns, kGroupColumns), lane = row % kBlockRows;
    codes_ = static_cast<const uint8_t*>(m.data) + first * kGroupBytes + lane * 4;
    scales_ = static_cast<const uint8_t*>(m.scales) + (scale_index(m, first) + lane) * scale_bytes(m);
    if (has_multipliers(m)) multipliers_ = m.multipliers + multiplier_index(m, first * Kind::parts) + lane;
  }

  static bool has_offsets(const Matrix& m) { return !Kind::plain && m.layout.offsets; }

  const uint8_t* codes(int64_t group) const { return codes_ + group * kGroupBytes; }

  // What Kind::load's codes, less their zero point, are multiplied by.
  Float scale(const Matrix& m, int64_t group, int part) const {
    return Kind::padding ? factor(m, group, part, 0) * (1.0f / (1 << Kind::padding))
                         : factor(m, group, part, 0);
  }

  // What is added then, if the layout has offsets.
  Float offset(const Matrix& m, int64_t group, int part, Float scale) const {
    return multiply_add(scale, splat(1 << (Kind::width - 1)), factor(m, group, part, kBlockRows));
  }

  // A scale as it is stored (`skip` 0) or an offset (kBlockRows), times its multiplier.
  Float factor(const Matrix& m, int64_t group, int part, int skip) const {
    Float value;
    with_elements(Kind::plain ? Format::kFloat16 : m.format, scales_,
                  [&](auto* scales) { value = load(scales + scale_index(m, group) + skip); });
    if (!has_multipliers(m)) return value;
    return value * load(multipliers_ + multiplier_index(m, group * Kind::parts + part) + skip);
  }

  void prefetch_factors(const Matrix& m, int64_t group) const {
    prefetch(scales_, scale_index(m, group) * scale_bytes(m));
    if (has_multipliers(m)) prefetch(multipliers_, multiplier_index(m, group * Kind::parts));
  }

 private:
  static bool has_multipliers(const Matrix& m) { return !Kind::plain && m.multipliers; }
  static int scale_bytes(const Matrix& m) { return Kind::plain || m.format != Format::kFloat32 ? 2 : 4; }
  static int64_t multiplier_index(const Matrix& m, int64_t part) {
    return part * kBlockRows << has_offsets(m);
  }
  static int64_t scale_index(const Matrix& m, int64_t group) {
    return multiplier_index(m, Kind::plain ? group : group >> m.layout.scale_shift);
  }

  const uint8_t* codes_;
  const uint8_t* scales_;
  const int8_t* multipliers_ = nullptr;
};

void widen_row(const Matrix& matrix, int64_t row, float* out) {
  const int64_t columns = matrix.columns;
  if (!matrix.scales) {
    return with_elements(matrix.format, matrix.data, [&](auto* data) {
      for (int64_t i = 0; i < columns; i += kLanes) {
        store(out + i, load(data + row * columns + i, columns - i), columns - i);
      }
    });
  }
  with_codes(matrix, [&](auto kind) {
    using Kind = decltype(kind);
    const int lane = row % kLanes, zero = matrix.layout.offsets ? 0 : 1 << (Kind::width - 1);
    const Rows<Kind> rows(matrix, row - lane);
    for (int64_t column = 0; column < columns; column += 4) {
      const int64_t group = column / kGroupColumns;
      const int step = column % kGroupColumns / 4, part = step * Kind::parts / 8;
      const uint32_t codes = Kind::load(rows.codes(group), step, matrix.layout)[lane];
      const float scale = rows.scale(matrix, group, part)[lane];
      const float offset = matrix.layout.offsets ? rows.factor(matrix, group, part, kBlockRows)[lane] : 0;
      for (int i = 0; i < least(4, columns - column); ++i)
        out[column + i] = scale * (int(codes >> 8 * i & 255) - zero) + offset;
    }
  });
}

}  // namespace
}  // namespace tlu
