// Moves the bits of another program's quantised rows into our layout, by a plan that Python has made.
#pragma once

#include "cpu/kernels/float_product.h"

namespace tlu {
namespace {

// Writes the low bytes of each lane of `count` values, kBlockRows elements apart.
template <class Element>
inline void write_values(const Unsigned* values, int count, uint8_t* to) {
  using Narrow __attribute__((vector_size(kLanes * sizeof(Element)))) = Element;
  for (int i = 0; i < count; ++i)
    write(to + i * kBlockRows * sizeof(Element), __builtin_convertvector(values[i], Narrow));
}

// One unit of kLanes rows, with a vector for each of its words. What lies past the source is zero.
inline void load_words(const Repacking& job, int64_t row, int64_t unit, Unsigned* words) {
  const int64_t stride = job.units * job.unit_bytes, size = job.rows * stride;
  for (int word = 0; word * 4 < job.unit_bytes; word += kLanes) {
    const int64_t first = row * stride + unit * job.unit_bytes + word * 4;
    Float square[kLanes];
    if (first + (kLanes - 1) * stride + int64_t{sizeof(Float)} <= size) {
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        prefetch(job.source + first + i * stride, kBlockRows * stride);
        square[i] = read<Float>(job.source + first + i * stride);
      }
    } else {
      for (int64_t i = 0, at = first; i < kLanes; ++i, at += stride) {
        square[i] = Float{};
        if (at < size) __builtin_memcpy(&square[i], job.source + at, least(sizeof(Float), size - at));
      }
    }
    transpose(square);
    UNROLLED_FOR (int i = 0; i < kLanes; ++i) words[word + i] = Unsigned(square[i]);
  }
}

void repack_block(const Repacking& job, int64_t block) {
  Unsigned words[kMaxUnitWords], values[kMaxUnitWords];
  for (int64_t unit = 0; unit < job.units; ++unit) {
    for (int lane = 0; lane < kBlockRows; lane += kLanes) {
      load_words(job, block * kBlockRows + lane, unit, words);
      for (int i = 0; i < job.targets; ++i) values[i] = Unsigned{} + job.inverted[i];
      for (const Move* move = job.moves; move < job.moves + job.move_count; ++move)
        values[move->target] ^= words[move->word] << move->left >> move->right & move->mask;
      const Unsigned* next = values;
      for (const auto& [data, count, size] : job.outputs) {
        if (!count) continue;
        uint8_t* to = data + ((block * job.units + unit) * count * kBlockRows + lane) * size;
        if (size == 4) write_values<uint32_t>(next, count, to);
        if (size == 2) write_values<uint16_t>(next, count, to);
        if (size == 1) write_values<uint8_t>(next, count, to);
        next += count;
      }
    }
  }
}

}  // namespace
}  // namespace tlu
