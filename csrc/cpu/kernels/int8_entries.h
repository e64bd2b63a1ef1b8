// The entries of an int8 KV cache, which torch_lm_utils/decoder/int8_cache.py defines.
#pragma once

#include "cpu/kernels/quantize.h"

namespace tlu {
namespace {

// The rounds of a Hadamard transform of `span` values that stay within one vector.
template <int kDistance = 1>
inline Float hadamard_of_lanes(Float value, int span) {
  if constexpr (kDistance < kLanes) {
    if (kDistance < span) return hadamard_of_lanes<2 * kDistance>(butterfly<kDistance>(value), span);
  }
  return value;
}

void hadamard_head(float* x, int size) {
  const int span = size & -size;  // the largest power of two that divides it
  const float shrink = 1 / __builtin_sqrtf(span);
  for (int i = 0; i < size; i += kLanes)
    store(x + i, hadamard_of_lanes(load(x + i, size - i) * shrink, span), size - i);
  for (int distance = kLanes; distance < span; distance *= 2) {
    for (int i = 0; i < size; i += kLanes) {
      if (i & distance) continue;
      const Float low = load(x + i), high = load(x + i + distance);
      store(x + i, low + high);
      store(x + i + distance, low - high);
    }
  }
}

void encode_entry(float* x, int size, void* out) {
  hadamard_head(x, size);
  Int magnitudes = {};  // Compared as integers, so that a NaN wins and reaches the scale.
  for (int i = 0; i < size; i += kLanes)
    magnitudes = larger(magnitudes, Int(load(x + i, size - i)) & 0x7fffffff);
  BFloat scales[kLanes];
  store(scales, larger(splat(1e-30f), Float(reduce(magnitudes, larger))) / 127);
  const Float scale = load(scales);
  uint8_t* entry = static_cast<uint8_t*>(out);
  for (int i = 0; i < size; i += kLanes)
    store_low_bytes(entry + i, to_int(load(x + i, size - i) / scale) + 128, size - i);
  write(entry + size, scales[0]);
}

inline float scale_of(const uint8_t* entry, int size) {
  const uint32_t bits = uint32_t{read<uint16_t>(entry + size)} << 16;
  return read<float>(&bits);
}

// Some consecutive entries.
struct Entries {
  const uint8_t* data;
  int count;
  int size;  // of a head

  int64_t bytes() const { return count * int8_entry_bytes(size); }

  // A vector of signed codes from each of kCount entries. Past the head's size, or past the last entry, they
  // mean nothing.
  template <int kCount, class Vector>
  __attribute__((always_inline)) void read_codes(int first, int channel, Vector (&out)[kCount]) const {
    constexpr uint32_t kZeroPoints = 0x80808080;
    const int64_t stride = int8_entry_bytes(size), offset = first * stride + channel;
    if (__builtin_expect(offset + (kCount - 1) * stride + int64_t{sizeof(Vector)} <= bytes(), 1)) {
      UNROLLED_FOR (int i = 0; i < kCount; ++i)
        out[i] = Vector(read<Unsigned>(data + offset + i * stride) ^ kZeroPoints);
    } else {
      UNROLLED_FOR (int i = 0; i < kCount; ++i)
        out[i] = Vector(read_padded(offset + i * stride) ^ kZeroPoints);
    }
  }

  __attribute__((noinline)) Unsigned read_padded(int64_t offset) const {
    Unsigned padded = {};
    if (offset < bytes()) __builtin_memcpy(&padded, data + offset, least(bytes() - offset, sizeof padded));
    return padded;
  }

  void read_scales(BFloat* out) const {
    _Pragma("GCC unroll 8") for (int i = 0; i < count; ++i) out[i] =
        read<BFloat>(data + i * int8_entry_bytes(size) + size);
  }
};

}  // namespace
}  // namespace tlu
