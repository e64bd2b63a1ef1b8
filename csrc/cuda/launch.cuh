// What every kernel file needs. Kernels are launched without the <<<>>> syntax, which leaves the files
// plain C++: the tests also compile them for the host, over the stand-in headers in tests/ops/emulator.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace tlu::cuda {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

template <class Job>
void launch(void (*kernel)(Job), unsigned blocks, unsigned threads, Stream stream, const Job& job) {
  cudaLaunchConfig_t config = {};
  config.gridDim = blocks;
  config.blockDim = threads;
  config.stream = static_cast<cudaStream_t>(stream.handle);
  check(cudaSetDevice(stream.device));
  check(cudaLaunchKernelEx(&config, kernel, job));
}

// N values that move in as few instructions as their size allows, up to 16 bytes each.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];
};

inline uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

}  // namespace tlu::cuda
