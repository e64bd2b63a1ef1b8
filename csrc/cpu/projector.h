// Threaded linear layers over a batch whose sequences may each have their own adapter.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <vector>

#include "cpu/decoder.h"
#include "cpu/scratch.h"
#include "cpu/team.h"

namespace tlu {

// Consecutive tokens of a batch, and the array of linear layers that applies to them.
struct Span {
  const Linear* linears;
  int first;
  int tokens;
};

// A batch's activations, as floats and, if a quantised matrix will read them, as groups too.
struct Input {
  float* values;
  Group* groups;  // [tokens][terms][groups in a row]
  int64_t width;
  int terms = 1;  // A second term holds what the first one rounded away.

  float* row(int64_t token) const { return values + token * width; }
  Group* groups_of(int64_t token, int term = 0) const {
    return groups + (token * terms + term) * ceiling_divide(width, kGroupColumns);
  }

  // Fills the groups of `count` columns from `first`, which is a multiple of the group size.
  void quantize(const Kernels& kernels, int64_t token, int64_t first, int64_t count) const;
};

// One task's share of an output.
struct Patch {
  int64_t first_row;
  int rows;
  int first_token;
  int tokens;
};

// Multiplies one input by several neighbouring linear layers. Spans that share a base matrix read it once.
class Projector {
 public:
  // Starts on linears [first, first + count) of each span: runs the adapters' first halves, which all rows
  // need.
  Projector(Processor processor, const std::vector<Span>& spans, const Input& input, int first, int count);

  int64_t rows(int linear) const { return spans_[0].linears[linear].weight.rows; }
  int64_t patches(int linear) const { return ceiling_divide(rows(linear), kStripRows) * token_blocks_; }
  Patch patch(int linear, int64_t index) const;

  // Writes one patch of `out`, which is [tokens][rows].
  void compute(int linear, const Patch& patch, float* out) const;

  // Computes all of each linear layer into its output.
  void compute_all(std::initializer_list<float*> outputs) const;

 private:
  void reduce(int linear, const Span& span, int first_token, int tokens) const;
  void multiply(const Matrix& weight, const Patch& patch, int first_token, int tokens, float* out) const;
  void finish(int linear, const Span& span, const Patch& patch, int first_token, int tokens,
              float* out) const;
  float* reduced(int linear, int token) const {
    return reduced_ + (int64_t{linear - first_} * tokens_ + token) * rank_;
  }

  Processor processor_;
  const std::vector<Span>& spans_;
  Input input_;
  int first_;
  int tokens_;
  int token_blocks_;
  int64_t rank_ = 0;          // the largest
  float* reduced_ = nullptr;  // [linears][tokens][rank_]: scale * a x
};

}  // namespace tlu
