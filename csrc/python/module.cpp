#include "python/module.h"

NB_MODULE(_native, module) {
  tlu::python::define_buffers(module);
  tlu::python::define_decoder(module);
}
