// The causal convolution, and the block that is built around it.
#include "cpu/blocks.h"

namespace tlu {
namespace {

// The input row `back` tokens before this one, which may be from before the step.
const float* earlier_row(const Batch& batch, const Taps& taps, const Activations& x, int token, int back) {
  const int segment = batch.segment_of(token), index = token - back - batch.first_token(segment);
  return index >= 0 ? x.row(token - back)
                    : batch.state_before(segment) + (taps.count - 1 + index) * taps.channels;
}

}  // namespace

void convolve_token(const Batch& batch, const Taps& taps, const Activations& x, int token, float* out) {
  const float* rows[kMaxTaps];
  for (int tap = 0; tap < taps.count; ++tap)
    rows[tap] = earlier_row(batch, taps, x, token, taps.count - 1 - tap);
  batch.processor.kernels.convolve(taps, rows, out);
  if (!batch.is_last(token)) return;
  float* recent = batch.state_after(batch.segment_of(token));
  for (int tap = 1; tap < taps.count; ++tap) recent = std::copy_n(rows[tap], taps.channels, recent);
}

void run_convolution(const Batch& batch, const Activations& x, float* out) {
  const auto routes = batch.routes([&](int segment) { return batch.block<Convolution>(segment).linears; });
  const int64_t width = x.width;
  thread_local Buffer projected_buffer, output_buffer;
  // Each row is the gate before, the gate after, and the values.
  const Activations projected = projected_buffer.reserve(batch.tokens(), 3 * width);
  Projector(batch.processor, routes, x, Convolution::kInput).compute_all({projected.values});
  for_each_token(batch.processor, batch.tokens(), [&](int token) {
    multiply_each(projected.row(token) + 2 * width, width, projected.row(token));
  });

  const Forms forms = forms_read(routes, Convolution::kOutput).with_floats();
  const Activations convolved = output_buffer.reserve(batch.tokens(), width, forms);
  for_each_token(batch.processor, batch.tokens(), [&](int token) {
    const Taps& taps = batch.block<Convolution>(batch.segment_of(token)).taps;
    convolve_token(batch, taps, projected, token, convolved.row(token));
    multiply_each(projected.row(token) + width, width, convolved.row(token));
    convolved.quantize(batch.processor.kernels, token);
  });
  Projector(batch.processor, routes, convolved, Convolution::kOutput).compute_all({out});
}

}  // namespace tlu
