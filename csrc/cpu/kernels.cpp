// Compiled once per instruction set: cpu.cmake sets TLU_SET to its name, and TLU_SIMD_HEADER to its header.
#include "cpu/kernels/attend.h"
#include "cpu/kernels/attend_backward.h"
#include "cpu/kernels/integer_product.h"
#include "cpu/kernels/logits.h"
#include "cpu/kernels/probes.h"
#include "cpu/kernels/quantize.h"
#include "cpu/kernels/recurrent.h"
#include "cpu/kernels/repack.h"
#include "cpu/kernels/transpose.h"

#define TLU_QUOTED(name) #name
#define TLU_NAME(name) TLU_QUOTED(name)

namespace tlu {
namespace {

void multiply(const Product& product) {
  if (!product.matrix.scales) return multiply_floats(product);
  with_codes(product.matrix, [&](auto kind) { multiply_integers<decltype(kind)>(product); });
}

}  // namespace

namespace sets {
extern const Kernels TLU_SET = {
    .name = TLU_NAME(TLU_SET),
    .multiply = multiply,
    .add_update = add_update,
    .transpose_window = transpose_window,
    .attend = attend,
    .attend_backward = attend_backward,
    .encode_entry = encode_entry,
    .hadamard_head = hadamard_head,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .normalize = normalize,
    .activate = activate,
    .add_scaled = add_scaled,
    .apply_softcap = apply_softcap,
    .narrow = narrow,
    .widen_row = widen_row,
    .quantize_activations = quantize_activations,
    .quantize_block = quantize_block,
    .repack_block = repack_block,
    .group_maxima = group_maxima,
    .weigh_logits = weigh_logits,
    .sum_from = sum_from,
    .find_within = find_within,
    .probe_reading = probe_reading,
    .probe_floats = probe_floats,
    .probe_integers = probe_integers,
};
}

}  // namespace tlu
