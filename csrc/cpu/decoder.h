// Decoder layers and the head, for several sequences at once. decoder/layer.py defines the same layer in
// torch.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/kernels.h"

namespace tlu {

// What a call runs on.
struct Processor {
  const Kernels& kernels;
  int threads;
};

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

enum Projection { kQuery, kKey, kValue, kOutput, kGate, kUp, kDown, kProjections };
enum Norm { kBeforeAttention, kAfterAttention, kBeforeMlp, kAfterMlp, kQueryNorm, kKeyNorm, kNorms };

// What all layers of a model have in common.
struct Architecture {
  int hidden;
  int inner;
  int heads;
  int kv_heads;
  int head_dim;
  float epsilon;
  Activation activation;
  float attention_scale;
  float attention_softcap;  // 0: none
  float logit_softcap;
};

// A head's pair (i, i + pairs) turns by position * frequencies[i].
struct Rope {
  const float* frequencies = nullptr;
  int pairs = 0;
  float amplitude = 1;
};

struct Layer {
  Linear linears[kProjections];
  const float* norms[kNorms] = {};  // gains; null where the family has no such norm
  Rope rope;
  int64_t window;  // the most tokens that a token sees, itself included
};

struct Head {
  const float* norm;
  Linear linear;
};

// [2][layers][kv_heads][capacity][head_dim]: all keys, then all values.
struct Cache {
  void* data;
  Format format;
  int64_t layers;
  int64_t capacity;
};

// The next tokens of one sequence. Its layers carry its adapter.
struct Segment {
  const Layer* layers;
  Cache cache;
  int64_t slot;      // where the first token goes in the cache
  int64_t position;  // of the first token in the sequence
  int64_t window;    // a limit on top of the layers' own
  int tokens;
};

// Runs `hidden` ([tokens of all segments][hidden]) through the layers, in place, and fills the caches. If
// `trace` is not null, it gets a copy of `hidden` after each layer.
void run_layers(Processor, const Architecture&, const std::vector<Segment>&, float* hidden, float* trace);

// The same for a caller that wants only each segment's last token, which ends up in hidden[segment]. The
// other tokens leave their keys and values in the last layer, and skip the rest of it.
void run_layers_for_last(Processor, const Architecture&, const std::vector<Segment>&, float* hidden);

struct HeadSegment {
  const Head* head;
  int tokens;
};

// logits[token] = head(norm(hidden[token])). All heads have the same number of rows.
void run_head(Processor, const Architecture&, const std::vector<HeadSegment>&, const float* hidden,
              float* logits);

}  // namespace tlu
