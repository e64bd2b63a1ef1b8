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
  int tokens;
};

// The forms in which linears [first, first + count) of the routes read their input.
Forms forms_read(const std::vector<Route>& routes, int first, int count = 1);

// Multiplies one input by several neighbouring linear layers. Neighbouring routes that share their base
// matrices read them once.
class Projector {
 public:
  // The most tokens in one task: enough to pay for upcasting a strip, and few enough to share 512 between
  // threads.
  static constexpr int kTaskTokens = 256;

  // One strip of an output, for some tokens of routes [first_route, end_route).
  struct Task {
    int first_route;
    int end_route;
    int first_token;
    int tokens;
    int64_t first_row = 0;
    int rows = 0;
  };

  // Starts on linears [first, first + count) of each route: runs the adapters' first halves, which all strips
  // need.
  Projector(Processor, const std::vector<Route>& routes, const Activations& input, int first, int count = 1);

  int64_t rows(int linear) const { return routes_[0].linears[linear].weight.rows; }
  int64_t tasks(int linear) const { return divide_up(rows(linear), kStripRows) * first_strips_.size(); }
  Task task(int linear, int64_t index) const;

  // Writes a task's results to out[token][row], counting both from the task's first.
  void compute(int linear, const Task&, float* out, int64_t stride, TaskScratch&) const;

  // Computes all of each linear layer into its output, [tokens][rows].
  void compute_all(std::initializer_list<float*> outputs) const;

 private:
  void reduce(int linear, const Route&, TaskScratch&) const;
  void multiply(const Matrix& weight, const Task&, float* out, int64_t stride, TaskScratch&) const;
  void adapt(int linear, const Route&, const Task&, float* out, int64_t stride, TaskScratch&) const;
  float* reduced(int linear, int token) const {
    return reduced_ + (int64_t{linear - first_} * tokens_ + token) * rank_;
  }

  Processor processor_;
  const std::vector<Route>& routes_;
  Activations input_;
  int first_;
  int tokens_;
  std::vector<Task> first_strips_;
  int64_t rank_ = 0;          // the largest
  float* reduced_ = nullptr;  // [linears][tokens][rank_]: scale * a x
};

}  // namespace tlu
