// How matrices are stored. The CPU and CUDA kernels read the same bytes.
#pragma once

#include <cstdint>

namespace tlu {

enum class Format { kFloat32, kFloat16, kBFloat16, kInt8 };  // Only a KV cache can be kInt8.

// The quantised layout, which torch_lm_utils/quant/layout.py describes.
constexpr int kBlockRows = 16;
constexpr int kGroupColumns = 32;
constexpr int kRunBytes = 64;

struct Layout {
  uint8_t bits = 0;         // 0: not quantised
  uint8_t scale_shift = 0;  // 2^scale_shift groups share a scale
  bool offsets = false;
  bool has_table = false;
  int8_t table[16] = {};
};

struct Deferred;

// Row-major floats, or quantised codes.
struct Matrix {
  const void* data = nullptr;
  const void* scales = nullptr;
  Format format = Format::kFloat32;  // of the floats, or of the scales
  int64_t rows = 0;
  int64_t columns = 0;
  const int8_t* multipliers = nullptr;
  Layout layout = {};
  // A turned matrix has these, [columns]. It multiplies the Hadamard transform of each group of x *
  // input_scales.
  const float* input_scales = nullptr;
  // If this is set, `data` and `scales` point into a file, and only cpu/deferred.h can read the matrix.
  const Deferred* deferred = nullptr;
};

#if defined(__CUDACC__)
#define TLU_SHARED __host__ __device__
#else
#define TLU_SHARED
#endif

// These are static, so that each instruction set's code has a copy of its own.

TLU_SHARED static constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The width of a code's first plane. The second has the rest of its bits.
TLU_SHARED static constexpr int low_plane(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }

// How many parts of a group have a multiplier each.
TLU_SHARED static constexpr int group_parts(int bits) { return bits < 4 || bits == 6 ? 2 : 1; }

// Whether this is one of the quantiser's own layouts, which have only a float16 scale for each group.
static constexpr bool is_plain(const Matrix& m) {
  return m.layout.bits > 2 && m.format == Format::kFloat16 && !m.multipliers && !m.layout.scale_shift &&
         !m.layout.offsets && !m.layout.has_table;
}

}  // namespace tlu
