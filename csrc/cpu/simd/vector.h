// Vector operations, written once over the instruction set that TLU_SIMD_HEADER names.
#pragma once

#include <utility>

#include "cpu/kernels.h"
#include TLU_SIMD_HEADER

namespace tlu {
namespace {

using Unsigned = uint32_t __attribute__((vector_size(sizeof(Float))));
using Quad = float __attribute__((vector_size(16)));

constexpr float kInfinity = __builtin_inff();

// Subtracting zero changes nothing, not even -0, so this compiles to a broadcast alone.
inline Float splat(float value) { return value - Float{}; }

inline Float load(const float* from) { return read<Float>(from); }
inline void store(float* to, Float value) { write(to, value); }

inline void store(BFloat* to, Float value) {
  using Narrow = uint16_t __attribute__((vector_size(sizeof(Float) / 2)));
  const Unsigned bits = Unsigned(value);
  const Unsigned rounded = value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  write(to, __builtin_convertvector(rounded >> 16, Narrow));
}

template <class Element>
__attribute__((noinline)) Float load_part(const Element* from, int64_t count) {
  Element padded[kLanes] = {};
  if (count > 0) __builtin_memcpy(padded, from, count * sizeof(Element));
  return load(padded);
}

template <class Element>
__attribute__((noinline)) void store_part(Element* to, Float value, int64_t count) {
  Element padded[kLanes];
  store(padded, value);
  __builtin_memcpy(to, padded, count * sizeof(Element));
}

// These two touch only the first `count` elements. Lanes past them load as zero.
template <class Element>
inline Float load(const Element* from, int64_t count) {
  return __builtin_expect(count >= kLanes, 1) ? load(from) : load_part(from, count);
}

template <class Element>
inline void store(Element* to, Float value, int64_t count) {
  __builtin_expect(count >= kLanes, 1) ? store(to, value) : store_part(to, value, count);
}

// Writes the low bytes of the first `count` lanes. GCC would do a single conversion lane by lane.
inline void store_low_bytes(void* to, Int value, int64_t count = kLanes) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  const Bytes bytes = __builtin_convertvector(__builtin_convertvector(Unsigned(value), Halves), Bytes);
  if (count >= kLanes) return write(to, bytes);
  __builtin_memcpy(to, &bytes, count);
}

// Calls body(pointer), with `data` as a pointer to the elements of a float format.
template <class Body>
inline void with_elements(Format format, const void* data, const Body& body) {
  if (format == Format::kFloat32) return body(static_cast<const float*>(data));
  if (format == Format::kFloat16) return body(static_cast<const Half*>(data));
  body(static_cast<const BFloat*>(data));
}

// Lane i of the result is lane Pattern::source(i) of a and b laid end to end.
template <class Pattern, class Vector, int... kLane>
inline Vector shuffle(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::source(kLane)...});
#endif
}

template <class Pattern, class Vector>
inline Vector shuffle(Vector a, Vector b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// Interleaves the lower (0) or upper (1) halves of each 128-bit part of two vectors. A part has kPart lanes.
// Processors shuffle faster within such parts, or by whole ones, than across them.
template <int kHalf, int kPart = 4>
struct ZipParts {
  static constexpr int source(int lane) {
    return lane % 2 * kLanes / 4 * kPart + lane / kPart * kPart + kHalf * kPart / 2 + lane % kPart / 2;
  }
};

// The even (0) or odd (1) parts of two vectors.
template <int kOdd>
struct UnzipParts {
  static constexpr int source(int lane) { return lane / 4 * 8 + kOdd * 4 + lane % 4; }
};

template <int kDistance>
struct Swap {
  static constexpr int source(int lane) { return lane ^ kDistance; }
};

// Joins each lane with those that are a multiple of kPeriod away.
template <int kPeriod = 1, int kDistance = kLanes / 2, class Vector, class Join>
inline Vector reduce(Vector value, const Join& join) {
  if constexpr (kDistance < kPeriod) {
    return value;
  } else {
    return reduce<kPeriod, kDistance / 2>(join(value, shuffle<Swap<kDistance>>(value, value)), join);
  }
}

constexpr auto plus = [](auto a, auto b) { return a + b; };
// If either is NaN, these give `b`.
constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };
constexpr auto smaller = [](auto a, auto b) { return a < b ? a : b; };

// The sums of four vectors' lanes, for about the cost of two.
inline Quad sum_each(Float a, Float b, Float c, Float d) {
  const auto fold = [](Float x, Float y) { return shuffle<ZipParts<0>>(x, y) + shuffle<ZipParts<1>>(x, y); };
  const Float sums = reduce<4>(fold(fold(a, c), fold(b, d)), plus);
  return Quad{sums[0], sums[1], sums[2], sums[3]};
}

// Two rounds transpose each square of four by four, and the others move those squares.
__attribute__((always_inline)) inline void transpose(Float (&rows)[kLanes]) {
  UNROLLED_FOR (int round = 1; round < kLanes; round *= 2) {
    Float next[kLanes];
    UNROLLED_FOR (int i = 0; i < kLanes / 2; ++i) {
      if (round < 4) {
        const int row = i / 2 * 4 + i % 2;
        next[2 * i] = shuffle<ZipParts<0>>(rows[row], rows[row + 2]);
        next[2 * i + 1] = shuffle<ZipParts<1>>(rows[row], rows[row + 2]);
      } else {
        const int row = i / 4 * 8 + i % 4;
        next[i] = shuffle<UnzipParts<0>>(rows[row], rows[(row + 4) % kLanes]);
        next[i + kLanes / 2] = shuffle<UnzipParts<1>>(rows[row], rows[(row + 4) % kLanes]);
      }
    }
    UNROLLED_FOR (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
}

// Adding 1.5 * 2^23 rounds a small float to an integer, ties to even, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23f;
inline Float rounded(Float value) { return value + kRounder - kRounder; }
inline Int to_int(Float value) { return Int(Unsigned(value + kRounder) - Unsigned(splat(kRounder))); }
inline Float to_float(Int value) { return __builtin_convertvector(value, Float); }

// e^x to 3e-7 of its value. It is zero under e^-80, which keeps slow subnormals out of the sums that follow.
inline Float exponential(Float x) {
  const Float bounded = smaller(splat(88), larger(splat(-81), x));
  const Float twos = bounded * 1.44269504f;
  const Float power = rounded(twos);
  // ln 2 is split into a short part, whose product is exact, and the rest.
  const Float rest =
      multiply_add(power, splat(2.12194440e-4f), multiply_add(power, splat(-0.693359375f), bounded));
  Float series = splat(1.0f / 720);
  constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  UNROLLED_FOR (float term : kTerms) series = multiply_add(series, rest, splat(term));
  return x < -80 ? Float{} : series * Float(Unsigned(to_int(twos) + 127) << 23);
}

}  // namespace
}  // namespace tlu
