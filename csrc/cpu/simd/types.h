// Scalar types and helpers for the code that is compiled once per instruction set.
//
// All of that code is in an unnamed namespace, and calls no inline function of the standard library: the
// linker keeps one copy of such a function, and might pick the one that needs the widest instructions.
#pragma once

#include <cstdint>

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define UNROLLED_FOR _Pragma("GCC unroll 32") for

namespace tlu {
namespace {

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

using Table = uint8_t __attribute__((vector_size(16)));

template <class Value>
inline Value read(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
inline void write(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

// Into the second-level cache, which can wait for many more lines at once than the first. The address may lie
// past the data, so it is computed as an integer.
inline void prefetch(const void* from, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + ahead), 0, 2);
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<count>), for a count from 1 to kMost.
template <int kMost, class Body>
inline void with_constant(int count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(Constant<kMost>{});
}

// Covers `count` items with the fewest tiles of at most kMost, and calls body(first, Constant<size>) for
// each. The tiles are of even size, because a tile of one item would leave the arithmetic units idle.
template <int kMost, class Body>
inline void for_tiles(int count, const Body& body) {
  for (int first = 0, tiles = divide_up(count, kMost); first < count; --tiles) {
    const int size = divide_up(count - first, tiles);
    with_constant<kMost>(size, [&](auto constant) { body(first, constant); });
    first += size;
  }
}

}  // namespace
}  // namespace tlu
