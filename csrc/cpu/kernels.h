// The single-threaded kernels, on plain pointers. kernels.cpp is compiled once per instruction set, and
// everything else reaches it through the table at the end of this file.
#pragma once

#include <cstdint>

#include "formats.h"

namespace tlu {

enum class Activation { kSilu, kGeluTanh, kSigmoid };

// A product is computed in strips of this many rows.
constexpr int kStripRows = 64;
// Up to this many tokens, float weights are used as they stream by. For more, it pays to widen them into a
// panel.
constexpr int kFewTokens = 16;
// A token's results are the same to the bit in any step where its sequence has up to this many tokens.
constexpr int kExactTokens = 8;
// The columns of a strip that are widened at once: 128 KiB, which stays in any second-level cache.
constexpr int kPanelDepth = 512;
constexpr int kPanelFloats = kPanelDepth * kStripRows;
// The keys whose scores exist at once.
constexpr int kKeyBlock = 128;

// An entry of an int8 cache has a byte for each channel of a head, and then a bfloat16 scale.
static constexpr int64_t int8_entry_bytes(int64_t head_dim) { return head_dim + 2; }
// Its keys are rearranged in a panel, which has room for this many channels.
constexpr int kMaxInt8HeadDim = 2048;

// 32 activations, each about scale * code. Sums are over the whole group, its first half and its second.
struct Group {
  int8_t codes[kGroupColumns];
  float scale;
  float sums[3];  // of the activations, which weights' offsets are multiplied by
  // What cancels the zero point of weights' codes: for 4 bits, in the form of the instruction set's own sums,
  int32_t cancels[3];
  int32_t cancel8;  // and for 8 bits
};

// out[token][row] = x[token] . matrix[first_row + row], for the rows of one strip.
struct Product {
  Matrix matrix;
  int64_t first_row;
  int rows;
  int tokens;
  const float* x;  // [tokens][x_stride]; read by float matrices
  int64_t x_stride;
  const Group* groups;  // [tokens][groups in a row]; read by quantised matrices
  float* out;           // [tokens][out_stride]
  int64_t out_stride;
  bool add;      // adds to `out`
  float* panel;  // scratch, kPanelFloats
  // Whether float weights skip the panel. Either way, a token's bits do not depend on the other tokens.
  bool streams = tokens <= kFewTokens;
};

// Some rows and columns of a matrix. Both start at a multiple of kGroupColumns.
struct Window {
  int64_t first_row;
  int64_t first_column;
  int rows;
  int columns;
};

// Attention of some tokens' queries, which share one KV head, over a range of cache slots. It leaves the
// softmax unnormalised, so that the results of several ranges can be joined. With an int8 cache, an entry
// takes the place of each query's floats, and `out` is still under the Hadamard transform.
struct AttentionTask {
  const float* queries;  // [tokens][heads][head_dim], already scaled
  int tokens;
  int heads;
  int head_dim;
  const void* keys;  // an entry for each slot
  const void* values;
  Format format;
  int64_t first_slot;  // of the first token
  int64_t window;      // a token sees this many slots, up to its own
  int64_t begin;
  int64_t end;
  float softcap;  // 0: none
  float* out;     // [tokens][heads][head_dim]: sum of exp(score - peak) * value
  float* peaks;   // [tokens][heads]: the largest score
  float* totals;  // [tokens][heads]: sum of exp(score - peak)
  float* scores;  // scratch, [tokens][heads][kKeyBlock]
  float* panel;   // scratch, kPanelFloats
  // With these two, a token's sums go in an order that depends only on its position.
  int64_t start = 0;     // the position in slot 0
  bool streams = false;  // never widens keys into a panel
};

// The backward pass of causal attention, for some rows of one KV head. A row is one query head of one token.
struct AttentionBackwardTask {
  const float* queries;  // these three are [rows][head_dim]
  const float* out;
  const float* out_gradients;
  const float* log_totals;  // [rows]: of the softmax's denominator
  int64_t first_row;        // in the sequence
  int rows;                 // at most kStripRows
  int heads;                // the rows of each token
  int head_dim;
  const float* keys;  // these two are [tokens of the sequence][head_dim]
  const float* values;
  int window;
  float softcap;
  float* query_gradients;
  float* key_gradients;  // these two are added to
  float* value_gradients;
  float* columns;  // scratch, [2][head_dim in whole vectors][rows]
  float* panel;    // scratch, kPanelFloats
};

constexpr int kMaxTaps = 64;

// A causal convolution of each channel on its own.
struct Taps {
  const float* weights;  // [count][channels], the oldest token's first
  const float* bias;     // may be null
  int count;
  int64_t channels;
};

// The delta rule for consecutive tokens, on some rows of one head's memory. For each token:
//   memory *= decay; memory += outer(rate * (value - memory key), key); out = memory query
struct DeltaTask {
  int tokens;
  int rows;
  int key_dim;
  const float* queries;  // these three are [tokens][stride]
  const float* keys;
  const float* values;
  int64_t stride;
  const float* rates;  // these two are [tokens][heads]
  const float* decays;
  int heads;
  const float* before;  // the memory, [rows][key_dim]
  float* after;
  float* out;  // [tokens][out_stride]
  int64_t out_stride;
};

// A unit of a source, and its share of the outputs, each have at most this many words.
constexpr int kMaxUnitWords = 80;

// Gives a target the bits `words[word] << left >> right & mask`.
struct Move {
  uint32_t word, target, left, right, mask;
};

// The job that torch_lm_utils/quant/repacking.py describes.
struct Repacking {
  const uint8_t* source;  // [rows][units][unit_bytes]
  int64_t rows;
  int64_t units;
  int unit_bytes;
  const Move* moves;
  int move_count;
  const uint32_t* inverted;  // [targets]
  int targets;
  // Each takes the next `count` targets of every unit, as [blocks][units][count][kBlockRows] of `size` bytes.
  struct Output {
    uint8_t* data;
    int count;
    int size;
  } outputs[3] = {};
  const int64_t* row_order = nullptr;  // [rows]: where each row is in the source, if not in its own place
  int64_t first_block = 0;             // of the rows, where the outputs start
};

struct Kernels {
  const char* name;
  void (*multiply)(const Product&);
  // The same for an adapter's `b`, whose floats are stored as [strips][columns][kStripRows]. Meanwhile it
  // prefetches a strip of the `upcoming` one, which may lie past the last.
  void (*add_update)(const Product&, const Matrix& upcoming, int64_t upcoming_strip);
  // The transpose of a window of up to kStripRows columns, as a matrix in `memory`, which has room for as
  // many floats for each row of whole groups. That of a quantised matrix is rounded again, since scales run
  // along the other axis now.
  Matrix (*transpose_window)(const Matrix&, const Window&, float* memory);
  void (*attend)(const AttentionTask&);
  void (*attend_backward)(const AttentionBackwardTask&);
  // Rounds one head to an entry of an int8 cache, and overwrites `x`. `out` may be `x`.
  void (*encode_entry)(float* x, int size, void* out);
  // The transform that such entries are under. It is its own inverse.
  void (*hadamard_head)(float* x, int size);
  // One token's output, from its own and the earlier tokens' `rows`, the oldest first.
  void (*convolve)(const Taps&, const float* const* rows, float* out);
  void (*delta_rule)(const DeltaTask&);
  // out = x / sqrt(mean(x^2) + epsilon) * gain. `out` may be `x`.
  void (*normalize)(const float* x, const float* gain, float epsilon, int64_t size, float* out);
  // gate = activation(gate) * up. `up` may be null.
  void (*activate)(Activation, float* gate, const float* up, int64_t size);
  // out += scale * x.
  void (*add_scaled)(const float* x, float scale, int64_t size, float* out);
  // x = cap * tanh(x / cap).
  void (*apply_softcap)(float* x, float cap, int64_t size);
  // Rounds floats to a float format.
  void (*narrow)(const float* x, int64_t size, Format, void* out);
  // One row of a matrix of any format, as floats.
  void (*widen_row)(const Matrix&, int64_t row, float* out);
  // Rounds `x`, or with `input_scales` what a turned matrix multiplies.
  void (*quantize_activations)(const float* x, const float* input_scales, int64_t size, Group* out);
  // Writes one block of a float matrix into the codes and scales of the whole.
  void (*quantize_block)(const Matrix&, int64_t block, int bits, uint8_t* codes, void* scales);
  void (*repack_block)(const Repacking&, int64_t block);

  // Raises maxima[i % groups] to x[i]. `groups` is a multiple of 16. Gives false if a value is NaN.
  bool (*group_maxima)(const float* x, int64_t size, int64_t groups, float* maxima);
  // out = exp((x - peak) * scale), and at most 1. `out` may be `x`.
  void (*weigh_logits)(const float* x, int64_t size, float peak, float scale, float* out);
  // The sum of the values from `floor` up.
  float (*sum_from)(const float* x, int64_t size, float floor);
  // Lists the values from `low` to `high`, and gives their number. `indices` must have room for `size`.
  int64_t (*find_within)(const float* x, int64_t size, float low, float high, int* indices);

  // Loops that only read, or only multiply, to measure the machine's limits. Each returns how many bytes or
  // multiply-adds it did.
  int64_t (*probe_reading)(const uint8_t* data, int64_t size, int streams);
  int64_t (*probe_floats)(int64_t rounds);
  int64_t (*probe_integers)(int64_t rounds);
};

}  // namespace tlu
