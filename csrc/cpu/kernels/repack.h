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

// Where each row of a block starts in the source. Those past the last row start at its end.
struct BlockRows {
  int64_t starts[kBlockRows];
  int64_t furthest = 0;
  int64_t source_bytes;
  int64_t bytes;  // of the block

  BlockRows(const Repacking& job, int64_t block) {
    const int64_t stride = job.units * job.unit_bytes;
    source_bytes = job.rows * stride;
    bytes = kBlockRows * stride;
    for (int i = 0; i < kBlockRows; ++i) {
      const int64_t row = block * kBlockRows + i;
      starts[i] = row >= job.rows ? source_bytes : (job.row_order ? job.row_order[row] : row) * stride;
      furthest = most(furthest, starts[i]);
    }
  }
};

// One unit of the kLanes rows from `lane` on, with a vector for each of its words. What lies past the source
// is zero.
inline void load_words(const Repacking& job, const BlockRows& rows, int lane, int64_t unit, Unsigned* words) {
  for (int word = 0; word * 4 < job.unit_bytes; word += kLanes) {
    const int64_t offset = unit * job.unit_bytes + word * 4;
    Float square[kLanes];
    if (rows.furthest + offset + int64_t{sizeof(Float)} <= rows.source_bytes) {
      UNROLLED_FOR (int i = 0; i < kLanes; ++i) {
        const uint8_t* from = job.source + offset + rows.starts[lane + i];
        prefetch(from, rows.bytes);
        square[i] = read<Float>(from);
      }
    } else {
      for (int i = 0; i < kLanes; ++i) {
        const int64_t at = rows.starts[lane + i] + offset, left = rows.source_bytes - at;
        square[i] = Float{};
        if (left > 0) __builtin_memcpy(&square[i], job.source + at, least(sizeof(Float), left));
      }
    }
    transpose(square);
    UNROLLED_FOR (int i = 0; i < kLanes; ++i) words[word + i] = Unsigned(square[i]);
  }
}

void repack_block(const Repacking& job, int64_t block) {
  const BlockRows rows(job, job.first_block + block);
  Unsigned words[kMaxUnitWords], values[kMaxUnitWords];
  for (int64_t unit = 0; unit < job.units; ++unit) {
    for (int lane = 0; lane < kBlockRows; lane += kLanes) {
      load_words(job, rows, lane, unit, words);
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
