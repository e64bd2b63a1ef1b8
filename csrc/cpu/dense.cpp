// The gated MLP.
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
    float *gate = scratch.results, *up = gate + task.tokens * kStripRows;
    projector.compute(Dense::kGate, task, gate, kStripRows, scratch);
    projector.compute(Dense::kUp, task, up, kStripRows, scratch);
    for (int token = task.first_token; token < task.first_token + task.tokens; ++token) {
      kernels.activate(activation, gate, up, task.rows);
      if (inner.values) std::copy_n(gate, task.rows, inner.row(token) + task.first_row);
      if (inner.groups)
        kernels.quantize_activations(gate, task.rows,
                                     inner.groups_of(token) + task.first_row / kGroupColumns);
      gate += kStripRows, up += kStripRows;
    }
  });
  Projector(processor, routes, inner, Dense::kDown).compute_all({out});
}

void run_dense(const Batch& batch, const Activations& x, float* out) {
  const auto routes = batch.routes([&](int segment) { return batch.block<Dense>(segment).linears; });
  run_mlps(batch.processor, routes, batch.block<Dense>().activation, x, out);
}

}  // namespace tlu
