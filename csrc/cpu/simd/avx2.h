// AVX2 with FMA and F16C, and with AVX-VNNI if TLU_DOT_PRODUCT is set. simd/portable.h explains the
// operations.
#pragma once

#include <immintrin.h>

#include "cpu/simd/types.h"

namespace tlu {
namespace {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
using Float = float __attribute__((vector_size(32)));
using Int = int32_t __attribute__((vector_size(32)));

inline Float multiply_add(Float a, Float b, Float c) { return _mm256_fmadd_ps(a, b, c); }
inline Float load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
inline Float load(const BFloat* from) {
  return Float(_mm256_slli_epi32(_mm256_cvtepu16_epi32(read<__m128i>(from)), 16));
}
inline void store(Half* to, Float value) { write(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
inline Float load(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
}
inline Int look_up(Table table, Int codes) {
  return Int(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(codes)));
}

#if defined(TLU_DOT_PRODUCT)

constexpr bool has_short_sums(int) { return false; }
constexpr bool centres_codes(int) { return false; }

template <int kWidth>
struct Dot {
  static Int step(Int sum, Int codes, Int x) {
    return Int(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(codes), __m256i(x)));
  }
  static Int finish(Int sum) { return sum; }
};

#else

constexpr bool has_short_sums(int width) { return width < 8; }
constexpr bool centres_codes(int width) { return width == 8; }

inline Int add_pairs(__m256i pairs) { return Int(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))); }

template <int kWidth>
struct Dot {
  static Int step(Int sum, Int codes, Int x) {
    if (kWidth < 8)
      return Int(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(codes), __m256i(x))));
    // Two products of codes up to 255 would saturate, so take off the zero point and move the sign to x.
    const __m256i weights = _mm256_xor_si256(__m256i(codes), _mm256_set1_epi8(-128));
    return sum +
           add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(__m256i(x), weights)));
  }
  static Int finish(Int sum) { return kWidth < 8 ? add_pairs(__m256i(sum)) : sum; }
};

#endif

}  // namespace
}  // namespace tlu
