// From floats to int8 activations, and to plain quantised matrices.
#pragma once

#include "cpu/kernels/float_product.h"

namespace tlu {
namespace {

constexpr int kGroupVectors = kGroupColumns / kLanes;

template <int kDistance>
struct Butterfly {
  static constexpr int source(int lane) { return lane & kDistance ? kLanes + lane : lane; }
};

// The sum and the difference of each two lanes that are kDistance apart.
template <int kDistance>
inline Float butterfly(Float value) {
  return shuffle<Swap<kDistance>>(value, value) + shuffle<Butterfly<kDistance>>(value, -value);
}

// The Hadamard transform of a group, in five rounds of sums and differences. It lengthens it by sqrt(32).
template <int kDistance = 1>
inline void hadamard(Float (&group)[kGroupVectors]) {
  UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v) {
    const Float value = group[v];
    if constexpr (kDistance < kLanes) {
      group[v] = butterfly<kDistance>(value);
    } else if (const int other = v ^ kDistance / kLanes; other > v) {
      group[v] = value + group[other], group[other] = value - group[other];
    }
  }
  if constexpr (2 * kDistance < kGroupColumns) hadamard<2 * kDistance>(group);
}

// From the sums of the front and the back two of each four codes, which short sums keep apart.
inline int32_t set_sums(Group& group, int which, int32_t front, int32_t back) {
  group.sums[which] = group.scale * (front + back);
  group.cancels[which] =
      has_short_sums(4) ? uint16_t(-8 * front) | uint32_t(-8 * back) << 16 : -8 * (front + back);
  return front + back;
}

void quantize_activations(const float* x, const float* input_scales, int64_t size, Group* out) {
  for (int64_t first = 0; first < size; first += kGroupColumns, ++out) {
    Float values[kGroupVectors];
    UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v) {
      const int64_t column = least(first + v * kLanes, size);
      values[v] = load(x + column, size - column);
      if (input_scales)
        values[v] *= load(input_scales + column, size - column) * 0.176776695f;  // 1 / sqrt(32)
    }
    if (input_scales) hadamard(values);
    Int magnitudes = {};  // Compared as integers, so that a NaN wins and reaches the scale.
    UNROLLED_FOR (const Float value : values) magnitudes = larger(magnitudes, Int(value) & 0x7fffffff);
    const float peak = larger(1e-30f, Float(reduce(magnitudes, larger))[0]);
    Int sums[2] = {};
    UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v) {
      const Int codes = Int(Unsigned(to_int(values[v] * (127 / peak))) << 24) >> 24;
      store_low_bytes(out->codes + v * kLanes, codes);
      sums[2 * v / kGroupVectors] += codes;
    }
    // Both halves' sums fit one integer, and so share the walk across the lanes.
    const Int both = reduce<4>(sums[0] + sums[1] * 65536, plus);
    const int32_t front = both[0] + both[1], back = both[2] + both[3];
    const auto second_half = [](int32_t pair) { return (pair - int16_t(pair)) >> 16; };
    out->scale = peak * (1.0f / 127);
    set_sums(*out, 1, int16_t(front), int16_t(back));
    set_sums(*out, 2, second_half(front), second_half(back));
    const int32_t sum =
        set_sums(*out, 0, int16_t(front) + second_half(front), int16_t(back) + second_half(back));
    out->cancel8 = -128 * sum;
  }
}

inline Float round_to_half(Float value) {
  Half halves[kLanes];
  store(halves, value);
  return load(halves);
}

inline Float nearest_codes(Float weights, Float inverse_scale, float offset) {
  return rounded(smaller(splat(offset - 1), larger(splat(-offset), weights * inverse_scale)));
}

inline Float invert(Float value) { return value * value < 1e-36f ? Float{} : 1 / value; }

// The scale of each lane's group. quant/quantizer.py describes the search, and does the same one.
inline Float search_scale(const Float (&weights)[kGroupColumns], int bits) {
  const float offset = 1 << (bits - 1), spacing = bits > 4 ? 0.5f : 0.2f;
  Float peak = {};
  for (const Float weight : weights) peak = weight * weight > peak * peak ? weight : peak;

  Float best = {}, least_error = splat(kInfinity);
  for (int trial = -8; trial <= 4; ++trial) {
    const Float guess = invert(peak) * -(offset + spacing * trial);
    Float along = {}, squares = {}, error = {};
    for (const Float weight : weights) {
      const Float code = nearest_codes(weight, guess, offset);
      along = multiply_add(code, weight, along);
      squares = multiply_add(code, code, squares);
    }
    const Float scale = round_to_half(along * invert(squares)), inverse = invert(scale);
    for (const Float weight : weights) {
      const Float miss = weight - scale * nearest_codes(weight, inverse, offset);
      error = multiply_add(miss, miss, error);
    }
    best = error >= least_error ? best : scale;  // A NaN gets through, for the caller to find.
    least_error = smaller(error, least_error);
  }
  return best;
}

// Writes each lane's code_of(column) to that lane's place in the runs of a group, which start at `codes`.
template <class CodeOf>
__attribute__((always_inline)) inline void write_codes(const CodeOf& code_of, int bits, uint8_t* codes) {
  const int low = low_plane(bits);
  Unsigned runs[8] = {};
  UNROLLED_FOR (int column = 0; column < kGroupColumns; ++column) {
    const Unsigned code = Unsigned(code_of(column));
    const auto put = [&](Unsigned* plane, int width, Unsigned value) {
      plane[column / 4 % width] |= value << (column % 4 * 8 + column / 4 / width * width);
    };
    put(runs, low, code & ((1 << low) - 1));
    if (bits > low) put(runs + low, bits - low, code >> low);
  }
  for (int run = 0; run < bits; ++run) write(codes + run * kRunBytes, runs[run]);
}

void quantize_block(const Matrix& matrix, int64_t block, int bits, uint8_t* codes, void* scales) {
  const int64_t columns = matrix.columns, groups = divide_up(columns, kGroupColumns);
  const float offset = 1 << (bits - 1);
  for (int64_t row = block * kBlockRows; row < (block + 1) * kBlockRows; row += kLanes) {
    const int64_t lane = row % kBlockRows;
    for (int64_t g = 0; g < groups; ++g) {
      Float weights[kGroupColumns];
      with_elements(matrix.format, matrix.data, [&](auto* data) {
        for (int first = 0; first < kGroupColumns; first += kLanes) {
          const int64_t column = least(g * kGroupColumns + first, columns);
          Float square[kLanes];
          load_columns(data + least(row, matrix.rows - 1) * columns + column, columns, matrix.rows - row,
                       columns - column, square);
          __builtin_memcpy(weights + first, square, sizeof square);
        }
      });
      const Float scale = search_scale(weights, bits), inverse = invert(scale);
      store(static_cast<Half*>(scales) + (block * groups + g) * kBlockRows + lane, scale);

      const auto code_of = [&](int column) {
        return to_int(nearest_codes(weights[column], inverse, offset) + offset);
      };
      write_codes(code_of, bits, codes + (block * groups + g) * bits * kRunBytes + lane * 4);
    }
  }
}

}  // namespace
}  // namespace tlu
