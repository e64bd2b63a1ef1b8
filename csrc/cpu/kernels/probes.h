// Loops that do nothing but read or multiply, as fast as this instruction set can.
#pragma once

#include "cpu/kernels/float_product.h"

namespace tlu {
namespace {

// Makes the compiler compute a value that nothing reads, and forget what it knows about it.
template <class Value>
inline void keep(Value& value) {
  __asm__ volatile("" : "+m"(value));
}

int64_t probe_reading(const uint8_t* data, int64_t size, int streams) {
  constexpr int kStride = 256;
  const int64_t length = size / streams / kStride * kStride;
  Int seen = {};
  for (int64_t at = 0; at < length; at += kStride) {
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t* from = data + stream * length + at;
      UNROLLED_FOR (int line = 0; line < kStride; line += 64) {
        prefetch(from + line, kPrefetchBytes);
        seen ^= read<Int>(from + line);
      }
    }
  }
  keep(seen);
  return length * streams;
}

// Enough independent sums to hide the latency of an instruction.
constexpr int kChains = kRegisters * 3 / 4;

template <class Vector, class Step>
inline void run_chains(int64_t rounds, const Step& step) {
  Vector start[kChains] = {}, sums[kChains], operand = Vector{} + 1;
  keep(start);
  keep(operand);
  UNROLLED_FOR (int i = 0; i < kChains; ++i) sums[i] = start[i];
  for (int64_t round = 0; round < rounds; ++round) {
    UNROLLED_FOR (int i = 0; i < kChains; ++i) sums[i] = step(sums[i], operand);
  }
  UNROLLED_FOR (int i = 0; i < kChains; ++i) start[i] = sums[i];
  keep(start);
}

// In both, the sum is also a factor, so that the product cannot be moved out of the loop.
int64_t probe_floats(int64_t rounds) {
  run_chains<Float>(rounds, [](Float sum, Float operand) { return multiply_add(sum, operand, operand); });
  return rounds * kChains * kLanes;
}

int64_t probe_integers(int64_t rounds) {
  run_chains<Int>(rounds, [](Int sum, Int operand) { return Dot<8>::step(operand, operand, sum); });
  return rounds * kChains * kLanes * 4;
}

}  // namespace
}  // namespace tlu
