#include "binding/binding.h"

NB_MODULE(_native, module) {
  tlu::binding::bind_buffers(module);
  tlu::binding::bind_decoder(module);
}
