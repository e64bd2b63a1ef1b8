// The choice of kernels at run time.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace tlu {

// The kernels that this processor can run, from the fastest to the portable ones.
std::vector<const Kernels*> supported_kernels();

}  // namespace tlu
