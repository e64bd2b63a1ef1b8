#include "binding/binding.h"

void tlu::binding::bind_decoder(nb::module_&) {}
