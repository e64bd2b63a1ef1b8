// All that the kernels ask of the operating system and the processor.
#pragma once

namespace tlu::platform {

// Has `handler` called in the child of every later fork, where there are forks.
void after_fork(void (*handler)());

// Tells the processor that this thread is in a spin loop.
void relax();

bool has_avx2();
bool has_avx512();
bool has_avx512_vnni();
bool has_neon_dot();

}  // namespace tlu::platform
