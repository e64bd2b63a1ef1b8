// Just enough of CUDA to run the project's .cu files, unchanged, on the host. Blocks run one after another.
// A block's threads are coroutines, and one gives way to the next when it has to wait for others.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static

using std::min;

struct dim3 {
  dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
inline dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

constexpr unsigned kMaxThreads = 1024, kWarp = 32;

struct Thread {
  ucontext_t context;
  bool done;
  char stack[64 << 10];
};
inline Thread threads[kMaxThreads];
inline ucontext_t scheduler;
inline std::function<void()> kernel;
inline unsigned block_size;
inline bool progressed;

struct Barrier {
  unsigned waiting = 0, round = 0;

  void wait_for(unsigned count) {
    const unsigned entered = round;
    progressed = true;
    if (++waiting == count) waiting = 0, ++round;
    while (round == entered) swapcontext(&threads[threadIdx.x].context, &scheduler);
  }
};
inline Barrier block_barrier, warp_barriers[kMaxThreads / kWarp];

// False if some threads wait for one that never comes.
inline bool run_block() {
  for (unsigned i = 0; i < block_size; ++i) {
    Thread& thread = threads[i];
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack;
    thread.context.uc_stack.ss_size = sizeof(thread.stack);
    thread.context.uc_link = &scheduler;
    thread.done = false;
    makecontext(&thread.context, [] { kernel(), threads[threadIdx.x].done = progressed = true; }, 0);
  }
  do {
    progressed = false;
    for (threadIdx.x = 0; threadIdx.x < block_size; ++threadIdx.x) {
      if (!threads[threadIdx.x].done) swapcontext(&scheduler, &threads[threadIdx.x].context);
    }
  } while (progressed);
  return std::all_of(threads, threads + block_size, [](const Thread& thread) { return thread.done; });
}

}  // namespace emulator

inline void __syncthreads() { emulator::block_barrier.wait_for(emulator::block_size); }

inline float __shfl_xor_sync(unsigned mask, float value, int gap) {
  static float offered[emulator::kMaxThreads];
  emulator::Barrier& warp = emulator::warp_barriers[threadIdx.x / emulator::kWarp];
  offered[threadIdx.x] = value;
  warp.wait_for(__builtin_popcount(mask));
  value = offered[threadIdx.x ^ (gap % emulator::kWarp)];
  warp.wait_for(__builtin_popcount(mask));
  return value;
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

inline float __uint_as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

using cudaError_t = const char*;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = nullptr;

struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

template <class Job>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Job), Job job) {
  gridDim = config->gridDim;
  emulator::block_size = config->blockDim.x;
  emulator::kernel = [=] { kernel(job); };
  if (gridDim.x - 1 >= INT32_MAX || emulator::block_size - 1 >= emulator::kMaxThreads) {
    return "invalid configuration argument";
  }
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    if (!emulator::run_block()) return "a block's threads wait for each other for ever";
  }
  return cudaSuccess;
}
