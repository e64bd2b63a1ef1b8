// A decoder's weights and a sequence's state, as plain pointers. torch_lm_utils/models/blocks.py describes
// the same blocks, and torch_lm_utils/decoder/ defines what they compute.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "cpu/kernels.h"

namespace tlu {

// y = gain * (weight x + scale * b a x) + bias. Absent parts are null, and an absent layer has no rows. `b`
// is stored as Kernels::add_update reads it.
struct Linear {
  Matrix weight;
  Matrix a;
  Matrix b;
  float scale = 1;
  const float* gain = nullptr;
  const float* bias = nullptr;
};

// The forms in which some linear layers read one input. Those with quantised matrices must be turned alike.
struct Forms {
  bool floats = true;
  bool groups = false;
  const float* input_scales = nullptr;

  void add(const Linear& linear) {
    floats |= !linear.weight.scales || linear.a.data;
    if (linear.weight.scales) groups = true, input_scales = linear.weight.input_scales;
  }
  Forms with_floats() const { return {true, groups, input_scales}; }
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

  // The cosines and then the sines at a position, [2][pairs].
  void write_row(int64_t position, float* row) const;
};

struct Attention {
  // With no values, the keys stand in. With no keys, the cache is an earlier layer's. Gates are one for each
  // head from kGate, or else one for each channel, after each head's queries.
  enum { kQuery, kKey, kValue, kGate, kOutput, kLinears };
  Linear linears[kLinears];
  int kv_heads;
  int head_dim;
  float scale;
  float softcap;  // 0: none
  Norm query_norm;
  Norm key_norm;
  Norm value_norm;
  Rope rope;
  // Queries are multiplied by 1 + growth * log(1 + position / growth_period).
  float growth = 0;
  int64_t growth_period = 1;

  int64_t rows(int linear) const { return linears[linear].weight.rows; }
  int heads() const { return linears[kOutput].weight.columns / head_dim; }
  bool borrows() const { return rows(kKey) == 0; }
  bool has_channel_gates() const { return rows(kQuery) > linears[kOutput].weight.columns; }
};

// Its state is its convolution's last inputs.
struct Convolution {
  enum { kInput, kOutput, kLinears };
  Linear linears[kLinears];
  Taps taps;

  int64_t state_size() const { return (taps.count - 1) * taps.channels; }
};

// Its state is its convolution's last inputs, and then its memory, [value_heads][value_dim][key_dim].
struct DeltaRule {
  enum { kMixed, kGate, kRate, kDecay, kOutput, kLinears };  // kMixed has queries, keys and values
  Linear linears[kLinears];
  Taps taps;
  int key_dim;
  // A head's memory is multiplied by exp(decay_scale * softplus(kDecay's output + decay_bias)).
  const float* decay_scales;
  const float* decay_biases;
  Norm norm;

  int64_t values() const { return linears[kGate].weight.rows; }
  int value_heads() const { return linears[kRate].weight.rows; }
  int value_dim() const { return values() / value_heads(); }
  int key_heads() const { return (taps.channels - values()) / (2 * key_dim); }
  int64_t memory_offset() const { return (taps.count - 1) * taps.channels; }
  int64_t state_size() const { return memory_offset() + values() * key_dim; }
};

struct Dense {
  enum { kGate, kUp, kDown, kOutputGate, kLinears };  // The last may be absent.
  Linear linears[kLinears];
  Activation activation;
};

struct Experts {
  Linear router;
  std::vector<Dense> experts;  // all of one size
  int chosen;
  bool renormalize;
  bool sigmoid = false;                // rather than softmax
  const float* choice_bias = nullptr;  // added to the shares, only to choose among them
  const float* scales = nullptr;       // multiply the shares
  Norm router_norm = {};
  Norm input_norm = {};
};

struct Branch;

struct Parallel {
  std::vector<Branch> branches;  // Dense or Experts
};

struct PerLayerGate {
  enum { kGate, kOutput, kLinears };
  Linear linears[kLinears];
  Activation activation;
};

using Block = std::variant<Attention, Convolution, DeltaRule, Dense, Experts, Parallel, PerLayerGate>;

inline bool is_mixer(const Block& block) {
  return std::holds_alternative<Attention>(block) || std::holds_alternative<Convolution>(block) ||
         std::holds_alternative<DeltaRule>(block);
}

// scale * after(block(before(x))).
struct Branch {
  Block block;
  Norm before;
  Norm after;
  float scale = 1;
  Forms input = {};  // how the block reads before(x)
};

// Each branch in turn adds its output to the hidden rows, and then those are scaled.
struct Layer {
  std::vector<Branch> branches;  // the mixer first
  float scale = 1;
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
  int64_t per_layer_size = 0;

  int64_t hidden() const { return embedding.columns; }
};

// What a layer's mixer keeps of one sequence. For attention, that is keys and then values,
// [2][kv_heads][capacity] entries. For a recurrent mixer, it is snapshots, float [capacity][size].
struct State {
  void* data;
  Format format;
  int64_t capacity;
  int64_t size;        // head_dim, or a snapshot's
  int64_t start = 0;   // the position in a cache's slot 0
  int64_t window = 0;  // the most tokens that a token sees, itself included
  // The sequence's first `kept` tokens stay visible when they leave the window, as if just before it. They
  // are in the first slots of a second cache, which may be the same memory.
  int64_t kept = 0;
  void* kept_data = nullptr;
  int64_t kept_capacity = 0;

  State kept_cache() const { return {kept_data, format, kept_capacity, size}; }
};

// The next tokens of one sequence. All decoders in a step have layers of the same kinds and sizes.
struct Segment {
  const Decoder* decoder;
  const State* states;  // one for each layer
  int64_t position;     // of the first token
  int tokens;
  int source = 0;                    // the snapshot that recurrent layers start from
  int target = 0;                    // the one that they write
  const float* per_layer = nullptr;  // [tokens][layers][Decoder::per_layer_size]
};

// What a call runs on.
struct Processor {
  const Kernels& kernels;
  int threads;
};

}  // namespace tlu
