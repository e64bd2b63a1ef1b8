// The CUDA kernels, for callers that know nothing of CUDA. No call waits for the card or allocates, so
// each can be captured in a graph. Each throws std::runtime_error if CUDA refuses it.
#pragma once

#include <cstdint>

#include "formats.h"

namespace tlu::cuda {

struct Stream {
  int device;
  void* handle;  // A cudaStream_t.
};

constexpr int kMaxTokens = 8;

// out[tokens, rows] = x[tokens, columns] times the transpose of a matrix [rows, columns].
struct Matvec {
  float* out;
  const float* x;
  Matrix matrix;
  int tokens;
};

// Loads a kernel onto the device, to learn whether its driver and architecture suit this build.
void load(int device);

void matvec(const Matvec& job, Stream stream);

}  // namespace tlu::cuda
