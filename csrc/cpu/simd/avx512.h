// AVX-512, with VNNI if TLU_DOT_PRODUCT is set. simd/portable.h explains the operations.
#pragma once

#include <immintrin.h>

#include "cpu/simd/types.h"

namespace tlu {
namespace {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
using Float = float __attribute__((vector_size(64)));
using Int = int32_t __attribute__((vector_size(64)));

inline Float multiply_add(Float a, Float b, Float c) { return _mm512_fmadd_ps(a, b, c); }
inline Float load(const Half* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
inline Float load(const BFloat* from) {
  return Float(_mm512_slli_epi32(_mm512_cvtepu16_epi32(read<__m256i>(from)), 16));
}
inline void store(Half* to, Float value) { write(to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
inline Float load(const int8_t* from) {
  return __builtin_convertvector(Int(_mm512_cvtepi8_epi32(read<__m128i>(from))), Float);
}
inline Int look_up(Table table, Int codes) {
  return Int(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(table)), __m512i(codes)));
}

#if defined(TLU_DOT_PRODUCT)

constexpr bool has_short_sums(int) { return false; }
constexpr bool centres_codes(int) { return false; }

template <int kWidth>
struct Dot {
  static Int step(Int sum, Int codes, Int x) {
    return Int(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(x)));
  }
  static Int finish(Int sum) { return sum; }
};

#else

constexpr bool has_short_sums(int width) { return width < 8; }
constexpr bool centres_codes(int width) { return width == 8; }

inline Int add_pairs(__m512i pairs) { return Int(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1))); }

// As in simd/avx2.h, except that a mask moves the sign.
template <int kWidth>
struct Dot {
  static Int step(Int sum, Int codes, Int x) {
    if (kWidth < 8)
      return Int(_mm512_add_epi16(__m512i(sum), _mm512_maddubs_epi16(__m512i(codes), __m512i(x))));
    const __m512i weights = _mm512_xor_si512(__m512i(codes), _mm512_set1_epi8(-128));
    const __m512i negated = _mm512_sub_epi8(_mm512_setzero_si512(), __m512i(x));
    const __m512i signed_x = _mm512_mask_blend_epi8(_mm512_movepi8_mask(weights), __m512i(x), negated);
    return sum + add_pairs(_mm512_maddubs_epi16(_mm512_abs_epi8(weights), signed_x));
  }
  static Int finish(Int sum) { return kWidth < 8 ? add_pairs(__m512i(sum)) : sum; }
};

#endif

}  // namespace
}  // namespace tlu
