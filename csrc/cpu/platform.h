// All that the kernels ask of the operating system and the processor.
#pragma once

#include <cstdint>

namespace tlu::platform {

// Has `handler` called in the child of every later fork, where there are forks.
void after_fork(void (*handler)());

// Tells the processor that this thread is in a spin loop.
void relax();

// OpenMP's own way to call `function(argument)` on each of `threads` threads, the caller's among them.
using OpenMpParallel = void (*)(void (*function)(void*), void* argument, unsigned threads, unsigned flags);

// That of the OpenMP which this process has loaded for torch, or null. Nothing here links one.
OpenMpParallel openmp_parallel();

// With OMP_PROC_BIND, OpenMP ties the thread that loads it to one core, and new threads inherit that. This
// lets the calling thread run on all of OpenMP's cores again.
void undo_openmp_binding();

// The core that this thread is on, or -1 where that cannot be known.
int current_core();

// If this thread is on `core`, moves it to another that it may use. It stays free to run on any of them.
void leave_core(int core);

// Asks for huge pages where they fit wholly inside the range, so a range that is all used takes no more
// memory.
void prefer_huge_pages(void* data, int64_t bytes);

bool is_amd();
bool has_avx2();
bool has_avx_vnni();
bool has_avx512();
bool has_avx512_vnni();
bool has_neon_dot();
bool has_neon_i8mm();

}  // namespace tlu::platform
