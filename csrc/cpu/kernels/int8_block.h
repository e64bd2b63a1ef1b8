// Attention's two products with a block of an int8 cache. Queries and softmax weights are rounded to bytes
// too, so both products are integer ones.
//
// Entries lie one after another, as in a float cache. They are rearranged for the dot-product instruction as
// they are read, which takes less time than memory does to deliver them.
#pragma once

#include "cpu/kernels/int8_entries.h"

namespace tlu {
namespace {

// A step of a dot product takes four bytes for each lane. So four vectors have a sum for each byte of one.
constexpr int kStepBytes = 4, kColumns = kStepBytes * kLanes;
// One step's signed codes, or the sums, of kColumns columns.
using Columns = Int[kStepBytes];

static_assert(kKeyBlock % kColumns == 0 && kMaxInt8HeadDim * kColumns <= kPanelFloats * sizeof(float));

// Prefetches the next block. Rearranging and multiplying each do half, so that memory is never idle. The
// addresses may lie past the data, so they are integers.
struct Prefetcher {
  uintptr_t keys, values;
  int64_t pace;

  __attribute__((always_inline)) void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(keys));
    __builtin_prefetch(reinterpret_cast<const void*>(values));
    keys += pace, values += pace;
  }
};

// A block needs its keys before its values, so they are prefetched this many bytes further ahead.
constexpr int kKeysLead = 2048;

// Makes vector `v` of the columns from kLanes keys, for kLanes steps.
__attribute__((noinline)) void transpose_keys(const Entries keys, int first, int channel, Columns* columns,
                                              int v, Prefetcher& prefetcher) {
  UNROLLED_FOR (int i = 0; i < kLanes; i += kStepBytes) prefetcher.advance();
  Float square[kLanes];
  keys.read_codes(first, channel, square);
  transpose(square);
  UNROLLED_FOR (int step = 0; step < kLanes; ++step) columns[step][v] = Int(square[step]);
}

// Makes a column of each of the kColumns keys from `first` on.
inline void keys_to_columns(const Entries& keys, int first, Columns* columns, Prefetcher& prefetcher) {
  for (int v = 0; v < kStepBytes && first + v * kLanes < keys.count; ++v) {
    for (int channel = 0; channel < keys.size; channel += kColumns)
      transpose_keys(keys, first + v * kLanes, channel, columns + channel / kStepBytes, v, prefetcher);
    if (const int rest = keys.size % kStepBytes) columns[keys.size / kStepBytes][v] &= (1 << 8 * rest) - 1;
  }
}

template <int kHalf, class Lane>
inline Int zip_parts(Int a, Int b) {
  typedef Lane Vector __attribute__((vector_size(sizeof(Int))));
  return Int(shuffle<ZipParts<kHalf, 16 / sizeof(Lane)>>(Vector(a), Vector(b)));
}

// Deals the lanes out to the 128-bit parts in turn, so that zipping those parts leaves the channels in order.
struct Deal {
  static constexpr int source(int lane) { return lane % 4 * (kLanes / 4) + lane / 4; }
};

// Makes a column of each of the kColumns channels from `channel` on.
inline void values_to_columns(const Entries values, int channel, Columns* columns, Prefetcher& prefetcher) {
  for (int step = 0; step * kStepBytes < values.count; ++step) {
    prefetcher.advance();
    Int rows[kStepBytes];
    values.read_codes(step * kStepBytes, channel, rows);
    UNROLLED_FOR (Int& row : rows) row = shuffle<Deal>(row, row);
    const Int low[] = {zip_parts<0, int8_t>(rows[0], rows[1]), zip_parts<0, int8_t>(rows[2], rows[3])};
    const Int high[] = {zip_parts<1, int8_t>(rows[0], rows[1]), zip_parts<1, int8_t>(rows[2], rows[3])};
    columns[step][0] = zip_parts<0, int16_t>(low[0], low[1]);
    columns[step][1] = zip_parts<1, int16_t>(low[0], low[1]);
    columns[step][2] = zip_parts<0, int16_t>(high[0], high[1]);
    columns[step][3] = zip_parts<1, int16_t>(high[0], high[1]);
  }
}

// Rows of unsigned codes, times columns.
struct ByteProduct {
  const uint8_t* codes;
  int64_t stride;
  int rows;
  const Columns* columns;
  int steps;
};

// It is not inlined, because GCC keeps the sums on the stack in a function that makes calls.
template <int kRows>
__attribute__((noinline)) void byte_tile(const ByteProduct& p, int first, const Columns& start, Columns* out,
                                         Prefetcher& prefetcher) {
  Columns sums[kRows];
  UNROLLED_FOR (int r = 0; r < kRows; ++r) {
    UNROLLED_FOR (int v = 0; v < kStepBytes; ++v) sums[r][v] = start[v];
  }
  Prefetcher ahead = prefetcher;
  if (first > 0) ahead.pace = 0;
  for (int step = 0; step < p.steps; ++step) {
    ahead.advance();
    UNROLLED_FOR (int r = 0; r < kRows; ++r) {
      const Int codes = Int{} + read<int32_t>(p.codes + (first + r) * p.stride + step * kStepBytes);
      UNROLLED_FOR (int v = 0; v < kStepBytes; ++v)
        sums[r][v] = Dot<8>::step(sums[r][v], codes, p.columns[step][v]);
    }
  }
  if (first == 0) prefetcher = ahead;
  UNROLLED_FOR (int r = 0; r < kRows; ++r) {
    UNROLLED_FOR (int v = 0; v < kStepBytes; ++v) out[r][v] = sums[r][v];
  }
}

// Calls finish(row, sums) for each row. Its codes stand for code - kZeroPoint.
template <int kZeroPoint, class Finish>
inline void multiply_bytes(const ByteProduct& p, Prefetcher& prefetcher, const Finish& finish) {
  Columns start = {};  // Minus what a row of zero points would get.
  if constexpr (kZeroPoint != (centres_codes(8) ? 128 : 0)) {
    const Int zero_points = Int(Unsigned{} + kZeroPoint * 0x01010101u);
    for (int step = 0; step < p.steps; ++step) {
      UNROLLED_FOR (int v = 0; v < kStepBytes; ++v)
        start[v] = Dot<8>::step(start[v], zero_points, p.columns[step][v]);
    }
    UNROLLED_FOR (Int& sum : start) sum = -sum;
  }
  constexpr int kTileRows = kRegisters * 3 / 4 / kStepBytes;
  for (int first = 0; first < p.rows; first += kTileRows) {
    Columns sums[kTileRows];
    const int count = least(kTileRows, p.rows - first);
    with_constant<kTileRows>(
        count, [&](auto size) { byte_tile<decltype(size)::value>(p, first, start, sums, prefetcher); });
    for (int r = 0; r < count; ++r) finish(first + r, sums[r]);
  }
}

// Replaces a row's softmax weights, times the values' scales, by a byte for each and then one float scale.
inline void round_weights(float* weights, const BFloat* value_scales) {
  constexpr int kVectors = kKeyBlock / kLanes;
  Float scaled[kVectors];
  Int magnitudes = {};
  UNROLLED_FOR (int v = 0; v < kVectors; ++v) {
    scaled[v] = load(weights + v * kLanes) * load(value_scales + v * kLanes);
    magnitudes = larger(magnitudes, Int(scaled[v]) & 0x7fffffff);
  }
  const Float peak = larger(splat(1e-35f), Float(reduce(magnitudes, larger))), factor = 255 / peak;
  uint8_t* out = reinterpret_cast<uint8_t*>(weights);
  UNROLLED_FOR (int v = 0; v < kVectors; ++v)
    store_low_bytes(out + v * kLanes, Int(multiply_add(scaled[v], factor, splat(kRounder))));
  write(out + kKeyBlock, peak[0] * (1.0f / 255));
}

// `count` keys and values, from slot `first` on.
class Int8Block {
 public:
  Int8Block(const AttentionTask& a, int64_t first, int count)
      : a_(a),
        keys_{static_cast<const uint8_t*>(a.keys) + first * int8_entry_bytes(a.head_dim), count, a.head_dim},
        values_{static_cast<const uint8_t*>(a.values) + first * int8_entry_bytes(a.head_dim), count,
                a.head_dim},
        columns_(reinterpret_cast<Columns*>(a.panel)),
        prefetcher_{uintptr_t(keys_.data + keys_.bytes()) + kKeysLead,
                    uintptr_t(values_.data + values_.bytes()) - kKeysLead,
                    divide_up(kColumns * int8_entry_bytes(a.head_dim), a.head_dim)} {}

  // e^x to 1e-4 of its value, for x up to 0. That is enough for weights that are rounded to a byte.
  static Float weight_of(Float x) {
    const Float biased_power = multiply_add(x, splat(1.44269504f), splat(kRounder + 127));
    const Float rest = multiply_add(biased_power - (kRounder + 127), splat(-0.69314718f), x);
    Float series = splat(0.1656683f);
    constexpr float kTerms[] = {0.5049633f, 1.0001642f, 0.9999281f};
    UNROLLED_FOR (float term : kTerms) series = multiply_add(series, rest, splat(term));
    return x < -60 ? Float{} : series * Float(Unsigned(biased_power) << 23);
  }

  void score() {
    const int size = a_.head_dim;
    const ByteProduct product{reinterpret_cast<const uint8_t*>(a_.queries), int64_t{sizeof(float)} * size,
                              a_.tokens * a_.heads, columns_, int(divide_up(size, kStepBytes))};
    BFloat scales[kKeyBlock] = {};
    keys_.read_scales(scales);
    for (int key = 0; key < keys_.count; key += kColumns) {
      keys_to_columns(keys_, key, columns_, prefetcher_);
      Float key_scales[kStepBytes];
      UNROLLED_FOR (int v = 0; v < kStepBytes; ++v) key_scales[v] = load(scales + key + v * kLanes);
      float* scores = a_.scores + key;
      multiply_bytes<128>(product, prefetcher_, [=](int row, const Columns& sums) {
        const float scale = scale_of(product.codes + row * product.stride, size);
        UNROLLED_FOR (int v = 0; v < kStepBytes; ++v)
          store(scores + row * kKeyBlock + v * kLanes, to_float(sums[v]) * (key_scales[v] * scale));
      });
    }
  }

  void add_values() {
    const int size = a_.head_dim;
    const ByteProduct product{reinterpret_cast<const uint8_t*>(a_.scores), sizeof(float) * kKeyBlock,
                              a_.tokens * a_.heads, columns_, int(divide_up(values_.count, kStepBytes))};
    BFloat scales[kKeyBlock] = {};
    values_.read_scales(scales);
    for (int row = 0; row < product.rows; ++row) round_weights(a_.scores + row * kKeyBlock, scales);
    for (int channel = 0; channel < size; channel += kColumns) {
      values_to_columns(values_, channel, columns_, prefetcher_);
      float* out = a_.out + channel;
      multiply_bytes<0>(product, prefetcher_, [=](int row, const Columns& sums) {
        const Float scale = splat(read<float>(product.codes + row * product.stride + kKeyBlock));
        UNROLLED_FOR (int v = 0; v < kStepBytes; ++v) {
          const int count = size - channel - v * kLanes;
          if (count <= 0) break;
          float* to = out + row * size + v * kLanes;
          store(to, multiply_add(to_float(sums[v]), scale, load(to, count)), count);
        }
      });
    }
  }

 private:
  const AttentionTask& a_;
  const Entries keys_, values_;
  Columns* const columns_;
  Prefetcher prefetcher_;
};

}  // namespace
}  // namespace tlu
