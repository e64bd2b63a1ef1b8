// Stands in for the compiler's header, so that simd/avx512.h runs as it is on any processor.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

// SIMDe 0.7 gives this alias the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// It lacks the conversions below, which are each two of half the width.
template <class Whole, class HalfOfInput, class Input, class Convert>
static Whole convert_halves(Input input, Convert convert) {
  HalfOfInput from[2];
  __builtin_memcpy(from, &input, sizeof from);
  const decltype(convert(from[0])) to[] = {convert(from[0]), convert(from[1])};
  Whole whole;
  __builtin_memcpy(&whole, to, sizeof whole);
  return whole;
}

#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps(a) convert_halves<__m512, __m128i>(a, simde_mm256_cvtph_ps)
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(a) convert_halves<__m512i, __m128i>(a, simde_mm256_cvtepu16_epi32)
#endif
#ifndef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32(a)     \
  convert_halves<__m512i, int64_t>( \
      a, [](int64_t half) { return _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(half)); })
#endif
#ifndef _mm512_cvtps_ph
#define _mm512_cvtps_ph(a, mode) \
  convert_halves<__m256i, __m256>(a, [](__m256 half) { return _mm256_cvtps_ph(half, mode); })
#endif
