#include "cpu/instruction_sets.h"

#include "cpu/platform.h"

namespace tlu {

namespace sets {
extern const Kernels portable, avx2, avx512, avx512_vnni, neon, neon_dot;
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  if (platform::has_avx512_vnni()) found.push_back(&sets::avx512_vnni);
  if (platform::has_avx512()) found.push_back(&sets::avx512);
  if (platform::has_avx2()) found.push_back(&sets::avx2);
#elif defined(__aarch64__)
  if (platform::has_neon_dot()) found.push_back(&sets::neon_dot);
  found.push_back(&sets::neon);
#endif
  found.push_back(&sets::portable);
  return found;
}

}  // namespace tlu
