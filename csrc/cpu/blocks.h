// The blocks, one to a file. Each runs the block that `batch` stands at, from its input `x` to `out`, which
// is [tokens][hidden].
#pragma once

#include "cpu/batch.h"

namespace tlu {

// Throws std::overflow_error if a key or a value is too large for a float16 cache.
void run_attention(Batch& batch, const Activations& x, float* out);
// Only the part of it that fills the caches.
void cache_keys_and_values(Batch& batch, const Activations& x);

void run_dense(const Batch& batch, const Activations& x, float* out);
// The same for routes through any MLPs of one size.
void run_mlps(Processor, const std::vector<Route>&, Activation, const Activations& x, float* out);

void run_experts(const Batch& batch, const Activations& x, float* out);

}  // namespace tlu
