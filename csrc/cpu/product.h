// One linear layer on its own, outside a decoder's step.
#pragma once

#include "cpu/model.h"

namespace tlu {

// From x[tokens][columns] to out[tokens][rows]. A quantised matrix gets x as 1 or 2 `terms` of int8.
void project(Processor, const Linear&, const float* x, int tokens, float* out, int terms = 1);

// The gradient of its input, out[tokens][columns] = gradient[tokens][rows] times the matrix as it is stored.
void project_backward(Processor, const Matrix&, const float* gradient, int tokens, float* out);

}  // namespace tlu
