// Compiled once per instruction set: cpu.cmake sets TLU_SET to its name, and TLU_SIMD_HEADER to its header.
#include "cpu/kernels/attend.h"
#include "cpu/kernels/probes.h"
#include "cpu/kernels/quantize.h"
#include "cpu/kernels/recurrent.h"

#define TLU_QUOTED(name) #name
#define TLU_NAME(name) TLU_QUOTED(name)

namespace tlu {
namespace {

void multiply(const Product& product) {
  if (product.matrix.format == Format::kInt8) return multiply_integers<8>(product);
  if (product.matrix.format == Format::kInt4) return multiply_integers<4>(product);
  multiply_floats(product);
}

}  // namespace

namespace sets {
extern const Kernels TLU_SET = {
    TLU_NAME(TLU_SET), multiply,      attend,       convolve,      delta_rule, normalize,
    activate,          add_scaled,    soften,       narrow,        widen_row,  quantize_activations,
    quantize_block,    probe_reading, probe_floats, probe_integers};
}

}  // namespace tlu
