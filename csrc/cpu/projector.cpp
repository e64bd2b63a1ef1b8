#include "cpu/projector.h"

#include "cpu/deferred.h"

namespace tlu {
namespace {

static_assert(2 * Projector::kTaskTokens * kStripRows * sizeof(float) <= sizeof(TaskScratch::results));

// With fewer tasks than this for each thread, too many would wait for the last one.
constexpr int kTasksPerThread = 4;
// Tasks are cut no smaller than this, and a reduction has no more tokens.
constexpr int kSmallTaskTokens = 32;
// Half a strip that is narrower than this takes less time, for up to 8 tokens, than handing it to a thread.
constexpr int kSmallTaskColumns = 512;
constexpr int kUpdatesAhead = 3;

// Calls body(first, tokens) for the fewest even parts of these tokens that have at most `most` each.
template <class Body>
void for_each_part(int first, int64_t tokens, int most, const Body& body) {
  const int64_t parts = divide_up(tokens, most);
  for (int64_t part = 0; part < parts; ++part) {
    const int begin = tokens * part / parts, end = tokens * (part + 1) / parts;
    body(first + begin, end - begin);
  }
}

bool share_matrices(const Route& a, const Route& b, int first, int count) {
  return std::equal(a.linears + first, a.linears + first + count, b.linears + first,
                    [](const Linear& x, const Linear& y) { return x.weight.data == y.weight.data; });
}

// Which of the task's tokens are in the routes from `first` to `last`, as their start and their number.
std::pair<int, int> tokens_within(const Projector::Task& task, const Route& first, const Route& last) {
  const int begin = std::max(first.first, task.first_token);
  return {begin, std::min(last.first + last.tokens, task.first_token + task.tokens) - begin};
}

}  // namespace

std::vector<Route> joined(std::vector<Route> routes) {
  auto last = routes.begin();
  for (auto next = last + 1; next != routes.end(); ++next) {
    if (next->linears == last->linears && next->is_short == last->is_short) {
      last->tokens += next->tokens;
    } else {
      *++last = *next;
    }
  }
  routes.erase(last + 1, routes.end());
  return routes;
}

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
  cut_tokens(count, kTaskTokens);
  const bool pays_to_cut = input.width * divide_up(tokens_, 8) >= kSmallTaskColumns;
  const auto needs_more_tasks = [&] {
    return pays_to_cut && tasks(first) < int64_t{kTasksPerThread} * processor.threads;
  };
  if (needs_more_tasks()) task_rows_ = kGroupColumns;  // An MLP's task still rounds whole groups.
  for (int most = kTaskTokens / 2; most >= kSmallTaskTokens && needs_more_tasks(); most /= 2)
    cut_tokens(count, most);
  plan_reductions(count);
}

void Projector::cut_tokens(int count, int most_tokens) {
  top_tasks_.clear();
  for (int begin = 0, end = 1; begin < int(routes_.size()); begin = end++) {
    while (end < int(routes_.size()) && share_matrices(routes_[begin], routes_[end], first_, count)) ++end;
    const int tokens = routes_[end - 1].first + routes_[end - 1].tokens - routes_[begin].first;
    for_each_part(routes_[begin].first, tokens, most_tokens,
                  [&](int first_token, int size) { top_tasks_.push_back({begin, end, first_token, size}); });
  }
}

void Projector::plan_reductions(int count) {
  for (const Route& route : routes_) {
    for (int linear = first_; linear < first_ + count; ++linear) {
      const Linear& layer = route.linears[linear];
      if (!layer.a.data) continue;
      rank_ = std::max(rank_, layer.a.rows);
      for_each_part(route.first, route.tokens, kSmallTaskTokens, [&](int first_token, int size) {
        reductions_.push_back({&layer, linear, first_token, size});
      });
    }
  }
  if (reductions_.empty()) return;
  thread_local Scratch<float> memory;
  reduced_ = memory.reserve(count * rank_ * tokens_);
}

Projector::Task Projector::task(int linear, int64_t index) const {
  const int64_t strips = divide_up(rows(linear), task_rows_);
  Task task = top_tasks_[index / strips];
  task.first_row = index % strips * task_rows_;
  task.rows = std::min<int64_t>(task_rows_, rows(linear) - task.first_row);
  return task;
}

// A thread that finds no reduction left goes on to the base matrix, and the others are done by the time it
// needs their results.
void Projector::compute(int linear, const Task& task, float* out, int64_t stride,
                        TaskScratch& scratch) const {
  if (rank_) reducing_.help(reductions_.size(), [&](int64_t index) { reduce(reductions_[index]); });
  const Matrix& weight = routes_[task.first_route].linears[linear].weight;
  if (weight.scales) {
    multiply_codes(weight, task, out, stride, scratch);
  } else {
    multiply_floats(linear, task, out, stride, scratch);
  }
  if (rank_) reducing_.wait(reductions_.size());
  for (int route = task.first_route; route < task.end_route; ++route) adapt(linear, route, task, out, stride);
}

void Projector::reduce(const Reduction& job) const {
  const Matrix& a = job.layer->a;
  float* out = reduced(job.linear, job.first_token);
  for (int64_t row = 0; row < a.rows; row += kStripRows) {
    const int rows = std::min<int64_t>(kStripRows, a.rows - row);
    processor_.kernels.multiply({a, row, rows, job.tokens, input_.row(job.first_token), input_.width, nullptr,
                                 out + row, rank_, false, nullptr, true});
  }
  for (int token = 0; token < job.tokens; ++token) multiply_by(job.layer->scale, a.rows, out + token * rank_);
}

// One product for each run of short routes, and for each run of long ones.
void Projector::multiply_floats(int linear, const Task& task, float* out, int64_t stride,
                                TaskScratch& scratch) const {
  for (int begin = task.first_route, end = begin + 1; begin < task.end_route; begin = end++) {
    const Route& route = routes_[begin];
    while (end < task.end_route && routes_[end].is_short == route.is_short) ++end;
    const auto [first, tokens] = tokens_within(task, route, routes_[end - 1]);
    if (tokens <= 0) continue;
    processor_.kernels.multiply(
        {route.linears[linear].weight, task.first_row, task.rows, tokens, input_.row(first), input_.width,
         nullptr, out + (first - task.first_token) * stride, stride, false, scratch.panel, route.is_short});
  }
}

void Projector::multiply_codes(const Matrix& weight, const Task& task, float* out, int64_t stride,
                               TaskScratch& scratch) const {
  const auto [matrix, first_row] = readable(processor_.kernels, weight, task.first_row, task.rows, scratch);
  const Group* groups = input_.groups_of(task.first_token);
  if (input_.terms == 1) {
    return processor_.kernels.multiply(
        {matrix, first_row, task.rows, task.tokens, nullptr, 0, groups, out, stride, false, scratch.panel});
  }
  // A token's two terms go through as two tokens, so the weights are still read once.
  const float* terms = scratch.results;
  processor_.kernels.multiply({matrix, first_row, task.rows, 2 * task.tokens, nullptr, 0, groups,
                               scratch.results, kStripRows, false, scratch.panel});
  for (int token = 0; token < task.tokens; ++token, terms += 2 * kStripRows, out += stride) {
    for (int row = 0; row < task.rows; ++row) out[row] = terms[row] + terms[kStripRows + row];
  }
}

// Adds the second half of the route's adapter, and its bias, to those of the task's tokens that are the
// route's.
void Projector::adapt(int linear, int index, const Task& task, float* out, int64_t stride) const {
  const Route& route = routes_[index];
  const Linear& layer = route.linears[linear];
  const auto [first, tokens] = tokens_within(task, route, route);
  if (tokens <= 0) return;
  out += (first - task.first_token) * stride;
  if (layer.b.data) {
    // Each update prefetches a later one, in this task or the next. All at once, most would be dropped.
    const int count = task.end_route - task.first_route, later = index - task.first_route + kUpdatesAhead;
    const Matrix& upcoming = routes_[task.first_route + later % count].linears[linear].b;
    processor_.kernels.add_update({layer.b, task.first_row, task.rows, tokens, reduced(linear, first), rank_,
                                   nullptr, out, stride, true, nullptr},
                                  upcoming, task.first_row / kStripRows + later / count);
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
