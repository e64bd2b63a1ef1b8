// How matrices are stored. The CPU and CUDA kernels read the same bytes.
#pragma once

#include <cstdint>

namespace tlu {

enum class Format { kFloat32, kFloat16, kBFloat16, kInt8, kInt4 };

// The quantised layout, which torch_lm_utils/quant/matrix.py describes.
constexpr int kBlockRows = 16;
constexpr int kGroupColumns = 32;
constexpr int kRunBytes = 64;

// Static, so that each instruction set's code has a copy of its own.
static constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace tlu
