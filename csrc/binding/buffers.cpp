#include "binding/binding.h"

void tlu::binding::bind_buffers(nb::module_&) {}
