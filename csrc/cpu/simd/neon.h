// 64-bit Arm, with the dot product extension if TLU_DOT_PRODUCT is set, or with i8mm if TLU_MATRIX_PRODUCT
// is. simd/portable.h explains the operations.
#pragma once

#include <arm_neon.h>

#include "cpu/simd/types.h"

namespace tlu {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 32;
using Float = float __attribute__((vector_size(16)));
using Int = int32_t __attribute__((vector_size(16)));

inline Float multiply_add(Float a, Float b, Float c) { return vfmaq_f32(c, a, b); }
inline Float load(const Half* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
inline Float load(const BFloat* from) { return Float(vshll_n_u16(read<uint16x4_t>(from), 16)); }
inline void store(Half* to, Float value) { write(to, vcvt_f16_f32(value)); }
inline Float load(const int8_t* from) {
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from))))));
}
inline Int look_up(Table table, Int codes) { return Int(vqtbl1q_u8(table, uint8x16_t(codes))); }

#if defined(TLU_MATRIX_PRODUCT)

constexpr bool has_short_sums(int) { return false; }
constexpr bool centres_codes(int) { return false; }

// One instruction multiplies two rows by two tokens, over two steps.
template <int kWidth>
struct Dot {
  static Int step(Int sum, Int codes, Int x) { return vusdotq_s32(sum, uint8x16_t(codes), int8x16_t(x)); }
  static Int finish(Int sum) { return sum; }

  // From two tokens' sums of four rows to two rows' sums of both tokens, in each vector, and back.
  static void pair(Int& a, Int& b) {
    const Int first = a;
    a = vzip1q_s32(first, b), b = vzip2q_s32(first, b);
  }
  static void unpair(Int& a, Int& b) {
    const Int first = a;
    a = vuzp1q_s32(first, b), b = vuzp2q_s32(first, b);
  }
  // Two steps' codes, and eight activation codes of each token.
  static void step_pair(Int& a, Int& b, Int codes, Int next_codes, const int8_t* x, const int8_t* other_x) {
    const int8x16_t inputs = vcombine_s8(vld1_s8(x), vld1_s8(other_x));
    pair(codes, next_codes);
    a = vusmmlaq_s32(a, uint8x16_t(codes), inputs), b = vusmmlaq_s32(b, uint8x16_t(next_codes), inputs);
  }
};

#else

// Arm multiplies signed by signed bytes. Narrow codes are such as they are.
constexpr bool has_short_sums(int) { return false; }
constexpr bool centres_codes(int width) { return width == 8; }

template <int kWidth>
struct Dot {
  static Int step(Int sum, Int codes, Int x) {
    const int8x16_t weights = kWidth < 8 ? int8x16_t(codes) : veorq_s8(int8x16_t(codes), vdupq_n_s8(-128));
#if defined(TLU_DOT_PRODUCT)
    return vdotq_s32(sum, weights, int8x16_t(x));
#else
    // A sum of two products fits in 16 bits, because activation codes stop at 127.
    const int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(int8x16_t(x)));
    return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(weights, int8x16_t(x))));
#endif
  }
  static Int finish(Int sum) { return sum; }
};

#endif

}  // namespace
}  // namespace tlu
