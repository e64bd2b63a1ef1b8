// Any processor: the compiler's generic vectors, and no intrinsics. Like each header beside it, this defines
// the few operations that simd/vector.h cannot write for all instruction sets.
#pragma once

#include "cpu/simd/types.h"

namespace tlu {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;
using Float = float __attribute__((vector_size(16)));
using Int = int32_t __attribute__((vector_size(16)));
using Bits = uint32_t __attribute__((vector_size(16)));
using Shorts = uint16_t __attribute__((vector_size(8)));

inline Float multiply_add(Float a, Float b, Float c) { return a * b + c; }

inline Float load(const BFloat* from) {
  return Float(__builtin_convertvector(read<Shorts>(from), Bits) << 16);
}

// Moves the fields into place, and lets a multiplication fix the exponent, subnormals included.
inline Float load(const Half* from) {
  const Bits half = __builtin_convertvector(read<Shorts>(from), Bits);
  const Bits magnitude = Bits(Float((half & 0x7fff) << 13) * 0x1p112f);
  const Bits special = Bits((half & 0x7c00) == 0x7c00) & 0x7f800000;
  return Float(magnitude | special | (half & 0x8000) << 16);
}

inline void store(Half* to, Float value) {
  const Bits magnitude = Bits(value) & 0x7fffffff;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits subnormal =
      Bits(Float(magnitude) + 0.5f) - 0x3f000000;  // The addition rounds to units of 2^-24.
  Bits half = magnitude < (113u << 23) ? subnormal : normal;
  half = magnitude >= (143u << 23) ? Bits{} + 0x7c00 : half;
  half = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : half;
  write(to, __builtin_convertvector(half | (Bits(value) >> 16 & 0x8000), Shorts));
}

inline Float load(const int8_t* from) {
  return Float{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
}

// Replaces each byte, which is under 16, by that entry of the table.
inline Int look_up(Table table, Int codes) {
  Table bytes = Table(codes);
  for (int i = 0; i < 16; ++i) bytes[i] = table[bytes[i]];
  return Int(bytes);
}

// Whether codes of this width are summed in the two 16-bit halves of each lane, and whether `Dot` takes their
// zero point off by itself.
constexpr bool has_short_sums(int) { return false; }
constexpr bool centres_codes(int) { return false; }

// `step` adds the products of each lane's four weight codes, which are unsigned and have kWidth bits, with
// four activation codes. `finish` gives the sum as one integer in each lane.
template <int kWidth>
struct Dot {
  static Int step(Int sum, Int codes, Int x) {
    using Pairs = int16_t __attribute__((vector_size(16)));
    using UnsignedPairs = uint16_t __attribute__((vector_size(16)));
    const Bits even = Bits((Pairs(codes) & 0xff) * (Pairs(UnsignedPairs(x) << 8) >> 8));
    const Bits odd = Bits(Pairs(UnsignedPairs(codes) >> 8) * (Pairs(x) >> 8));
    return sum + (Int(even << 16) >> 16) + (Int(even) >> 16) + (Int(odd << 16) >> 16) + (Int(odd) >> 16);
  }
  static Int finish(Int sum) { return sum; }
};

}  // namespace
}  // namespace tlu
