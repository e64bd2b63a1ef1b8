#include "python/module.h"

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // torch.compile's caches keep matrices past the exit.
  tlu::python::define_decoder(module);
#ifdef TLU_CUDA_VERSION
  module.attr("cuda_version") = TLU_CUDA_VERSION;
  tlu::python::define_cuda(module);
#else
  module.attr("cuda_version") = nanobind::none();
#endif
}
