#include "cpu/product.h"

#include "cpu/projector.h"

namespace tlu {
namespace {

// The most rows that a task transposes at once, and the most tokens that it multiplies them by.
constexpr int64_t kWindowRows = 1024, kWindowTokens = 512;
static_assert(kWindowRows * kStripRows * sizeof(float) <= sizeof(TaskScratch::results));

// Rounds the first `width` values of each row, if the matrix is quantised.
Activations rounded_for(Processor processor, const Matrix& matrix, const float* x, int tokens, int64_t width,
                        int64_t stride, int terms = 1) {
  thread_local Buffer buffer;
  const Activations rounded =
      buffer.reserve(tokens, width, {false, bool(matrix.scales), matrix.input_scales}, terms);
  if (!rounded.groups) return rounded;
  for_each_token(processor, tokens,
                 [&](int token) { rounded.quantize(processor.kernels, token, x + token * stride); });
  return rounded;
}

// Whether one group dwarfs all the others together.
bool has_massive_value(const Group* groups, int64_t count) {
  float peak = 0, sum = 0;
  for (int64_t g = 0; g < count; ++g) {
    const float square = groups[g].scale * groups[g].scale;
    peak = std::max(peak, square), sum += square;
  }
  return peak > 0.95f * sum;
}

// Gives the input as it was rounded.
Activations project_in_terms(Processor processor, const Linear& linear, const float* x, int tokens,
                             float* out, int terms) {
  const int64_t width = linear.weight.columns;
  Activations input = rounded_for(processor, linear.weight, x, tokens, width, width, terms);
  input.values = const_cast<float*>(x);  // A projector only reads its input.
  const std::vector<Route> routes = {{&linear, 0, tokens}};
  Projector(processor, routes, input, 0).compute_all({out});
  return input;
}

}  // namespace

void project(Processor processor, const Linear& linear, const float* x, int tokens, float* out, int terms) {
  const Activations input = project_in_terms(processor, linear, x, tokens, out, terms);
  if (!input.groups || input.input_scales || linear.a.data || terms == 2) return;
  // Language models give one token in a hundred, such as the first, a value that rounds its neighbours to
  // nothing. That alone would turn their gradients by ten degrees. So those tokens go again, in two terms.
  const int64_t rows = linear.weight.rows;
  std::vector<int> massive;
  std::vector<float> inputs;
  for (int token = 0; token < tokens; ++token) {
    if (!has_massive_value(input.groups_of(token), divide_up(input.width, kGroupColumns))) continue;
    massive.push_back(token);
    inputs.insert(inputs.end(), input.row(token), input.row(token + 1));
  }
  if (massive.empty()) return;
  std::vector<float> outputs(massive.size() * rows);
  project_in_terms(processor, linear, inputs.data(), massive.size(), outputs.data(), 2);
  for (size_t i = 0; i < massive.size(); ++i) std::copy_n(&outputs[i * rows], rows, out + massive[i] * rows);
}

// A transposed copy would triple an int4 model's memory. So each task transposes the window that it needs,
// which costs about as much as multiplying it by 50 tokens.
void project_backward(Processor processor, const Matrix& matrix, const float* gradient, int tokens,
                      float* out) {
  const Kernels& kernels = processor.kernels;
  const int64_t groups = divide_up(matrix.rows, kGroupColumns);
  const int64_t depth = divide_up(groups, divide_up(matrix.rows, kWindowRows)) * kGroupColumns;
  const int64_t strips = divide_up(matrix.columns, kStripRows);
  // Each part of the tokens transposes the matrix again, so there are no more than keep the threads busy.
  const int64_t wanted = std::min(divide_up(4 * processor.threads, strips), divide_up(tokens, 64));
  const int64_t parts = std::max(wanted, divide_up(tokens, kWindowTokens));
  for (int64_t first_row = 0; first_row < matrix.rows; first_row += depth) {
    const int rows = std::min(depth, matrix.rows - first_row);
    const Activations rounded =
        rounded_for(processor, matrix, gradient + first_row, tokens, rows, matrix.rows);
    parallel_for(processor.threads, parts * strips, [&](int64_t task, TaskScratch& scratch) {
      const int64_t part = task / strips, first_column = task % strips * kStripRows;
      const int64_t first_token = tokens * part / parts, end_token = tokens * (part + 1) / parts;
      const int columns = std::min<int64_t>(kStripRows, matrix.columns - first_column);
      kernels.multiply({
          .matrix =
              kernels.transpose_window(matrix, {first_row, first_column, rows, columns}, scratch.results),
          .first_row = 0,
          .rows = columns,
          .tokens = int(end_token - first_token),
          .x = gradient + first_token * matrix.rows + first_row,
          .x_stride = matrix.rows,
          .groups = rounded.groups ? rounded.groups_of(first_token) : nullptr,
          .out = out + first_token * matrix.columns + first_column,
          .out_stride = matrix.columns,
          .add = first_row > 0,
          .panel = scratch.panel,
      });
    });
  }
}

}  // namespace tlu
