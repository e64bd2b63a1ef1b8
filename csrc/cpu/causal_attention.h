// Attention of a whole sequence over itself, with no cache, and its backward pass: what training needs.
#pragma once

#include "cpu/model.h"

namespace tlu {

// A row is one query head of one token.
struct CausalAttention {
  const float* queries;  // [kv_heads][tokens][heads][head_dim], already scaled
  const float* keys;     // these two are [kv_heads][tokens][head_dim]
  const float* values;
  int kv_heads;
  int tokens;
  int heads;  // that share a KV head
  int head_dim;
  int window;  // a token sees this many, up to itself
  float softcap;
  float* out;         // as the queries
  float* log_totals;  // for each row, of its softmax's denominator

  int64_t rows() const { return int64_t{tokens} * heads; }
};

struct AttentionGradients {
  const float* out;
  float* queries;
  // These two are [parts][kv_heads][tokens][head_dim], and the gradient is the sum of the parts. Each is one
  // task, so that no two threads add to the same memory.
  float* keys;
  float* values;
  int parts;
};

// Writes `out` and `log_totals`.
void attend_causally(Processor, const CausalAttention&);
void attend_causally_backward(Processor, const CausalAttention&, const AttentionGradients&);

}  // namespace tlu
