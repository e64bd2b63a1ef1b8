// The blocks, one to a file. Each runs the block of the batch's selected branch, from its input `x` to `out`,
// which is [tokens][hidden].
#pragma once

#include "cpu/batch.h"

namespace tlu {

// Throws std::overflow_error if a key or a value is too large for a float16 cache.
void run_attention(Batch& batch, const Activations& x, float* out);
// Only the part of it that fills the caches.
void cache_keys_and_values(Batch& batch, const Activations& x);

void run_convolution(const Batch& batch, const Activations& x, float* out);
// One token's convolution over the first channels of `x`. A segment's last token also writes the new state.
void convolve_token(const Batch& batch, const Taps& taps, const Activations& x, int token, float* out);

void run_delta_rule(const Batch& batch, const Activations& x, float* out);

void run_per_layer_gate(const Batch& batch, const Activations& x, float* out);
void run_dense(const Batch& batch, const Activations& x, float* out);
// The same for routes through any MLPs of one size.
void run_mlps(Processor, const std::vector<Route>&, Activation, const Activations& x, float* out);

void run_experts(const Batch& batch, const Activations& x, float* out);

}  // namespace tlu
