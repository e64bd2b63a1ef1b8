// A decoder's weights and a sequence's state, as plain pointers. torch_lm_utils/models/blocks.py describes
// the same blocks, and torch_lm_utils/decoder/ defines what they compute.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "cpu/kernels.h"

namespace tlu {

// y = gain * (weight x + scale * b a x) + bias. Absent parts are null. `b` may have more columns than `a` has
// rows; the rest are padding.
struct Linear {
  Matrix weight;
  Matrix a;
  Matrix b;
  float scale = 1;
  const float* gain = nullptr;
  const float* bias = nullptr;
};

// An RMS norm of each `size` consecutive values. With no gains, there is no norm.
struct Norm {
  const float* gains = nullptr;
  int64_t size = 0;
};

// A head's pair (i, i + pairs) turns by position * frequencies[i].
struct Rope {
  const float* frequencies = nullptr;
  int pairs = 0;
  float amplitude = 1;
};

struct Attention {
  enum { kQuery, kKey, kValue, kOutput, kLinears };
  Linear linears[kLinears];
  int head_dim;
  float scale;
  float softcap;  // 0: none
  Norm query_norm;
  Norm key_norm;
  Rope rope;
  // Queries are multiplied by 1 + growth * log(1 + position / growth_period).
  float growth = 0;
  int64_t growth_period = 1;

  int heads() const { return linears[kQuery].weight.rows / head_dim; }
  int kv_heads() const { return linears[kKey].weight.rows / head_dim; }
};

struct Dense {
  enum { kGate, kUp, kDown, kLinears };
  Linear linears[kLinears];
  Activation activation;
};

struct Experts {
  Linear router;
  std::vector<Dense> experts;  // all of one size
  int chosen;
  bool renormalize;
};

using Block = std::variant<Attention, Dense, Experts>;

// hidden += scale * after(block(before(hidden))).
struct Residual {
  Block block;
  Norm before;
  Norm after;
  float scale = 1;
  bool quantized = false;  // whether any of the block's matrices is
};

struct Layer {
  Residual mixer;
  Residual feed_forward;
};

// Some consecutive layers of a model, between its embedding and its head, with one adapter bound.
struct Decoder {
  Matrix embedding;
  float embedding_scale;
  std::vector<Layer> layers;
  float epsilon;
  Norm norm;
  Linear head;
  float logit_scale;
  float logit_softcap;  // 0: none

  int64_t hidden() const { return embedding.columns; }
};

// An attention layer's keys and then its values: [2][kv_heads][capacity][head_dim].
struct Cache {
  void* data;
  Format format;
  int64_t capacity;
  int64_t start;   // the position in slot 0
  int64_t window;  // the most tokens that a token sees, itself included
};

// The next tokens of one sequence. All decoders in a step have layers of the same kinds and sizes.
struct Segment {
  const Decoder* decoder;
  const Cache* caches;  // one for each layer
  int64_t position;     // of the first token
  int tokens;
};

// What a call runs on.
struct Processor {
  const Kernels& kernels;
  int threads;
};

}  // namespace tlu
