// Reading the quantised layout, a vector of rows at a time.
#pragma once

#include "cpu/simd/vector.h"

namespace tlu {
namespace {

// Where a layout's scales come from. Each but kPlain costs a few branches for each group.
enum class Factors { kPlain, kWhole, kHalves };

// What a kernel knows about a layout when it is compiled. A table's values have kTableWidth bits.
template <int kBits, Factors kFactors, int kTableWidth = 0>
struct Codes {
  static constexpr int bits = kBits;
  static constexpr bool plain = kFactors == Factors::kPlain;
  static constexpr bool has_halves = kFactors == Factors::kHalves;
  // What `load` gives is from 0 to 2^width - 1, and its zero point is in the middle. Narrower codes than 4
  // bits are shifted up, which costs nothing.
  static constexpr int width = kTableWidth ? kTableWidth : most(kBits, 4);
  static constexpr int padding = kTableWidth ? 0 : width - kBits;
  // A group is summed in this many parts. A short sum holds 16 products of 5 bits, or 8 of 6.
  static constexpr int parts = has_halves || (has_short_sums(width) && width == 6) ? 2 : 1;

  // The codes of columns 4 * step to 4 * step + 3 of a group, one to a byte.
  static Int load(const uint8_t* group, int step, const Layout& layout) {
    constexpr int kLow = low_plane(kBits);
    Int codes = plane<kLow, padding>(group, step);
    if constexpr (kBits > kLow) codes |= plane<kBits - kLow, padding + kLow>(group + kLow * kRunBytes, step);
    if constexpr (kTableWidth > 0)
      codes = look_up(read<Table>(layout.table) + uint8_t(1 << (width - 1)), codes);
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

inline bool fits_five_bits(const int8_t (&table)[16]) {
  bool fits = true;
  for (int value : table) fits &= value >= -16 && value < 16;
  return fits;
}

// Calls body(Codes<...>).
template <class Body>
inline void with_codes(const Matrix& m, const Body& body) {
  if (m.layout.has_table) {
    constexpr int kNarrow = has_short_sums(5) ? 5 : 8;  // Other sums take any width at the same speed.
    if (fits_five_bits(m.layout.table)) return body(Codes<4, Factors::kWhole, kNarrow>{});
    return body(Codes<4, Factors::kWhole, 8>{});
  }
  with_constant<6>(least(m.layout.bits - 1, 6), [&](auto index) {
    constexpr int kBits = decltype(index)::value == 6 ? 8 : decltype(index)::value + 1;
    if constexpr (kBits > 2) {
      if (is_plain(m)) return body(Codes<kBits, Factors::kPlain>{});
    }
    if constexpr (group_parts(kBits) == 2) {
      if (m.multipliers) return body(Codes<kBits, Factors::kHalves>{});
    }
    body(Codes<kBits, Factors::kWhole>{});
  });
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
    if (has_multipliers(m)) multipliers_ = m.multipliers + multiplier_index(m, first, 0) + lane;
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
    return value * load(multipliers_ + multiplier_index(m, group, part) + skip);
  }

  void prefetch_factors(const Matrix& m, int64_t group) const {
    prefetch(scales_, scale_index(m, group) * scale_bytes(m));
    if (has_multipliers(m)) prefetch(multipliers_, multiplier_index(m, group, 0));
  }

 private:
  static bool has_multipliers(const Matrix& m) { return !Kind::plain && m.multipliers; }
  static int scale_bytes(const Matrix& m) { return Kind::plain || m.format != Format::kFloat32 ? 2 : 4; }
  static int64_t multiplier_index(const Matrix& m, int64_t group, int part) {
    return (Kind::has_halves ? 2 * group + part : group) * kBlockRows << has_offsets(m);
  }
  static int64_t scale_index(const Matrix& m, int64_t group) {
    return (Kind::plain ? group : group >> m.layout.scale_shift) * kBlockRows << has_offsets(m);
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
