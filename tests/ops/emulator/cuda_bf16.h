#pragma once

#include "cuda_runtime.h"

struct __nv_bfloat16 {
  uint16_t bits;

  operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};
