#include "cpu/projector.h"

namespace tlu {
namespace {

static_assert(2 * Projector::kTaskTokens * kStripRows * sizeof(float) <= sizeof(TaskScratch::results));

// Calls body(first, tokens) for the fewest even parts of these tokens that each fit a task.
template <class Body>
void for_each_part(int first, int64_t tokens, const Body& body) {
  const int64_t parts = divide_up(tokens, Projector::kTaskTokens);
  for (int64_t part = 0; part < parts; ++part) {
    const int begin = tokens * part / parts, end = tokens * (part + 1) / parts;
    body(first + begin, end - begin);
  }
}

bool share_matrices(const Route& a, const Route& b, int first, int count) {
  return std::equal(a.linears + first, a.linears + first + count, b.linears + first,
                    [](const Linear& x, const Linear& y) { return x.weight.data == y.weight.data; });
}

}  // namespace

Forms forms_read(const std::vector<Route>& routes, int first, int count) {
  Forms forms{false};
  for (const Route& route : routes) {
    for (int linear = first; linear < first + count; ++linear) forms.add(route.linears[linear]);
  }
  return forms;
}

Projector::Projector(Processor processor, const std::vector<Route>& routes, const Activations& input,
                     int first, int count)
    : processor_(processor),
      routes_(routes),
      input_(input),
      first_(first),
      tokens_(routes.back().first + routes.back().tokens) {
  for (int begin = 0, end = 1; begin < int(routes.size()); begin = end++) {
    while (end < int(routes.size()) && share_matrices(routes[begin], routes[end], first, count)) ++end;
    const int tokens = routes[end - 1].first + routes[end - 1].tokens - routes[begin].first;
    for_each_part(routes[begin].first, tokens, [&](int first_token, int size) {
      first_strips_.push_back({begin, end, first_token, size});
    });
  }

  std::vector<std::pair<int, Route>> adapted;
  for (const Route& route : routes) {
    for (int linear = first; linear < first + count; ++linear) {
      if (!route.linears[linear].a.data) continue;
      rank_ = std::max(rank_, route.linears[linear].b.columns);
      for_each_part(route.first, route.tokens, [&](int first_token, int size) {
        adapted.push_back({linear, {route.linears, first_token, size}});
      });
    }
  }
  if (adapted.empty()) return;
  thread_local Scratch<float> memory;
  reduced_ = memory.reserve(count * rank_ * tokens_);
  parallel_for(processor.threads, adapted.size(), [&](int64_t i, TaskScratch& scratch) {
    reduce(adapted[i].first, adapted[i].second, scratch);
  });
}

void Projector::reduce(int linear, const Route& route, TaskScratch& scratch) const {
  const Linear& layer = route.linears[linear];
  for (int64_t row = 0; row < layer.a.rows; row += kStripRows) {
    const int rows = std::min<int64_t>(kStripRows, layer.a.rows - row);
    processor_.kernels.multiply({layer.a, row, rows, route.tokens, input_.row(route.first), input_.width,
                                 nullptr, reduced(linear, route.first) + row, rank_, false, scratch.panel});
  }
  for (int token = route.first; token < route.first + route.tokens; ++token) {
    float* values = reduced(linear, token);
    for (int64_t i = 0; i < layer.a.rows; ++i) values[i] *= layer.scale;
    std::fill(values + layer.a.rows, values + layer.b.columns, 0.0f);
  }
}

Projector::Task Projector::task(int linear, int64_t index) const {
  const int64_t strips = divide_up(rows(linear), kStripRows);
  Task task = first_strips_[index / strips];
  task.first_row = index % strips * kStripRows;
  task.rows = std::min<int64_t>(kStripRows, rows(linear) - task.first_row);
  return task;
}

void Projector::compute(int linear, const Task& task, float* out, int64_t stride,
                        TaskScratch& scratch) const {
  multiply(routes_[task.first_route].linears[linear].weight, task, out, stride, scratch);
  for (int route = task.first_route; route < task.end_route; ++route)
    adapt(linear, routes_[route], task, out, stride, scratch);
}

void Projector::multiply(const Matrix& weight, const Task& task, float* out, int64_t stride,
                         TaskScratch& scratch) const {
  const Group* groups = weight.scales ? input_.groups_of(task.first_token) : nullptr;
  if (!groups || input_.terms == 1) {
    const float* x = groups ? nullptr : input_.row(task.first_token);
    return processor_.kernels.multiply({weight, task.first_row, task.rows, task.tokens, x, input_.width,
                                        groups, out, stride, false, scratch.panel});
  }
  // A token's two terms go through as two tokens, so the weights are still read once.
  const float* terms = scratch.results;
  processor_.kernels.multiply({weight, task.first_row, task.rows, 2 * task.tokens, nullptr, 0, groups,
                               scratch.results, kStripRows, false, scratch.panel});
  for (int token = 0; token < task.tokens; ++token, terms += 2 * kStripRows, out += stride) {
    for (int row = 0; row < task.rows; ++row) out[row] = terms[row] + terms[kStripRows + row];
  }
}

// Adds the second half of the route's adapter, and its bias, to those of the task's tokens that are the
// route's.
void Projector::adapt(int linear, const Route& route, const Task& task, float* out, int64_t stride,
                      TaskScratch& scratch) const {
  const Linear& layer = route.linears[linear];
  const int first = std::max(route.first, task.first_token);
  const int tokens = std::min(route.first + route.tokens, task.first_token + task.tokens) - first;
  if (tokens <= 0) return;
  out += (first - task.first_token) * stride;
  if (layer.b.data) {
    processor_.kernels.multiply({layer.b, task.first_row, task.rows, tokens, reduced(linear, first), rank_,
                                 nullptr, out, stride, true, scratch.panel});
  }
  for (int token = 0; token < tokens && (layer.gain || layer.bias); ++token, out += stride) {
    for (int row = 0; layer.gain && row < task.rows; ++row) out[row] *= layer.gain[task.first_row + row];
    for (int row = 0; layer.bias && row < task.rows; ++row) out[row] += layer.bias[task.first_row + row];
  }
}

void Projector::compute_all(std::initializer_list<float*> outputs) const {
  int64_t count = 0;
  for (size_t i = 0; i < outputs.size(); ++i) count += tasks(first_ + i);
  parallel_for(processor_.threads, count, [&](int64_t index, TaskScratch& scratch) {
    int linear = first_;
    while (index >= tasks(linear)) index -= tasks(linear++);
    const Task strip = task(linear, index);
    float* out = outputs.begin()[linear - first_] + strip.first_token * rows(linear) + strip.first_row;
    compute(linear, strip, out, rows(linear), scratch);
  });
}

}  // namespace tlu
