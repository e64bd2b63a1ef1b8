#include "cpu/instruction_sets.h"

#include "cpu/platform.h"

namespace tlu {

namespace sets {
extern const Kernels portable, avx2, avx_vnni, avx512, avx512_vnni, neon, neon_dot, neon_i8mm;
}

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#if defined(__x86_64__)
  if (platform::has_avx512_vnni()) supported.push_back(&sets::avx512_vnni);
  if (platform::has_avx512()) supported.push_back(&sets::avx512);
#if defined(TLU_HAS_AVX_VNNI)
  if (platform::has_avx_vnni()) supported.push_back(&sets::avx_vnni);
#endif
  if (platform::has_avx2()) supported.push_back(&sets::avx2);
#elif defined(__aarch64__)
#if defined(TLU_HAS_NEON_I8MM)
  if (platform::has_neon_i8mm()) supported.push_back(&sets::neon_i8mm);
#endif
  if (platform::has_neon_dot()) supported.push_back(&sets::neon_dot);
  supported.push_back(&sets::neon);
#endif
  supported.push_back(&sets::portable);
  return supported;
}

}  // namespace tlu
