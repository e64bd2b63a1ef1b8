// Threaded linear layers, over rows that may each have their own adapter or their own expert.
#pragma once

#include <initializer_list>
#include <vector>

#include "cpu/activations.h"

namespace tlu {

// Consecutive rows of a batch, and the array of linear layers that they go through.
struct Route {
  const Linear* linears;
  int first;
  int tokens = 0;
  // Whether each sequence has few rows here. That alone sets the order in which floats are summed, so a
  // token's bits do not depend on the other sequences in its step.
  bool is_short = tokens <= kFewTokens;
};

// Makes one route of neighbours that are alike. Each of `routes` has the rows of one sequence.
std::vector<Route> joined(std::vector<Route> routes);

// The forms in which linears [first, first + count) of the routes read their input.
Forms forms_read(const std::vector<Route>& routes, int first, int count = 1);

// Multiplies one input by several neighbouring linear layers, in one job. Neighbouring routes that share
// their base matrices read them once.
class Projector {
 public:
  // The most tokens in one task: enough to pay for upcasting a strip, and few enough to share 512 between
  // two threads.
  static constexpr int kTaskTokens = 256;

  // A strip of an output or half of one, for some tokens of routes [first_route, end_route).
  struct Task {
    int first_route;
    int end_route;
    int first_token;
    int tokens;
    int64_t first_row = 0;
    int rows = 0;
  };

  // Plans linears [first, first + count) of each route.
  Projector(Processor, const std::vector<Route>& routes, const Activations& input, int first, int count = 1);

  int64_t rows(int linear) const { return routes_[0].linears[linear].weight.rows; }
  int64_t tasks(int linear) const { return divide_up(rows(linear), task_rows_) * top_tasks_.size(); }
  Task task(int linear, int64_t index) const;

  // Writes a task's results to out[token][row], counting both from the task's first.
  void compute(int linear, const Task&, float* out, int64_t stride, TaskScratch&) const;

  // Computes all of each linear layer into its output, [tokens][rows].
  void compute_all(std::initializer_list<float*> outputs) const;

 private:
  // The first half of an adapter, scale * a x, for some tokens.
  struct Reduction {
    const Linear* layer;
    int linear;
    int first_token;
    int tokens;
  };

  void cut_tokens(int count, int most_tokens);
  void plan_reductions(int count);
  void reduce(const Reduction&) const;
  void multiply_floats(int linear, const Task&, float* out, int64_t stride, TaskScratch&) const;
  void multiply_codes(const Matrix& weight, const Task&, float* out, int64_t stride, TaskScratch&) const;
  void adapt(int linear, int route, const Task&, float* out, int64_t stride) const;
  float* reduced(int linear, int token) const {
    return reduced_ + (int64_t{linear - first_} * tokens_ + token) * rank_;
  }

  Processor processor_;
  const std::vector<Route>& routes_;
  Activations input_;
  int first_;
  int tokens_;
  int task_rows_ = kStripRows;
  std::vector<Task> top_tasks_;  // those that start at row 0
  std::vector<Reduction> reductions_;
  mutable Prelude reducing_;
  int64_t rank_ = 0;          // the largest
  float* reduced_ = nullptr;  // [linears][tokens][rank_]
};

}  // namespace tlu
