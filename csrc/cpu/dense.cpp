// The gated MLP, and the smaller one that takes a token's per-layer input.
#include "cpu/blocks.h"

namespace tlu {

void run_mlps(Processor processor, const std::vector<Route>& routes, Activation activation,
              const Activations& x, float* out) {
  const Kernels& kernels = processor.kernels;
  const Projector projector(processor, routes, x, Dense::kGate, 2);
  thread_local Buffer buffer;
  const Activations inner = buffer.reserve(routes.back().first + routes.back().tokens,
                                           projector.rows(Dense::kGate), forms_read(routes, Dense::kDown));

  // A task does the same strip of gate and up, and finishes it while it is in cache.
  parallel_for(processor.threads, projector.tasks(Dense::kGate), [&](int64_t index, TaskScratch& scratch) {
    const Projector::Task task = projector.task(Dense::kGate, index);
    Forms down;  // Each expert's is turned in its own way.
    for (int route = task.first_route; route < task.end_route; ++route)
      down.add(routes[route].linears[Dense::kDown]);
    const float* input_scales = down.input_scales ? down.input_scales + task.first_row : nullptr;
    prefetch_floats(input_scales, task.rows);
    float *gate = scratch.results, *up = gate + task.tokens * kStripRows;
    projector.compute(Dense::kGate, task, gate, kStripRows, scratch);
    projector.compute(Dense::kUp, task, up, kStripRows, scratch);
    for (int token = task.first_token; token < task.first_token + task.tokens; ++token) {
      kernels.activate(activation, gate, up, task.rows);
      if (inner.values) std::copy_n(gate, task.rows, inner.row(token) + task.first_row);
      if (inner.groups)
        kernels.quantize_activations(gate, input_scales, task.rows,
                                     inner.groups_of(token) + task.first_row / kGroupColumns);
      gate += kStripRows, up += kStripRows;
    }
  });
  Projector(processor, routes, inner, Dense::kDown).compute_all({out});
}

void run_dense(const Batch& batch, const Activations& x, float* out) {
  const auto routes = batch.routes([&](int segment) { return batch.block<Dense>(segment).linears; });
  run_mlps(batch.processor, routes, batch.block<Dense>().activation, x, out);
  if (!batch.block<Dense>().linears[Dense::kOutputGate].weight.rows) return;
  thread_local Buffer buffer;
  float* gates = buffer.reserve(batch.tokens(), 1).values;
  Projector(batch.processor, routes, x, Dense::kOutputGate).compute_all({gates});
  batch.processor.kernels.activate(Activation::kSigmoid, gates, nullptr, batch.tokens());
  for_each_token(batch.processor, batch.tokens(),
                 [&](int token) { multiply_by(gates[token], x.width, out + token * x.width); });
}

void run_per_layer_gate(const Batch& batch, const Activations& x, float* out) {
  const auto routes = batch.routes([&](int segment) { return batch.block<PerLayerGate>(segment).linears; });
  const Projector projector(batch.processor, routes, x, PerLayerGate::kGate);
  thread_local Buffer buffer;
  const Forms forms = forms_read(routes, PerLayerGate::kOutput).with_floats();
  const Activations inner = buffer.reserve(batch.tokens(), projector.rows(PerLayerGate::kGate), forms);
  projector.compute_all({inner.values});
  for_each_token(batch.processor, batch.tokens(), [&](int token) {
    batch.processor.kernels.activate(batch.block<PerLayerGate>().activation, inner.row(token),
                                     batch.per_layer_input(token), inner.width);
    inner.quantize(batch.processor.kernels, token);
  });
  Projector(batch.processor, routes, inner, PerLayerGate::kOutput).compute_all({out});
}

}  // namespace tlu
