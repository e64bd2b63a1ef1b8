// Quantised matrices that still lie in a GGUF file's own layout, as torch_lm_utils/quant/deferred.py
// describes. A task repacks the rows that it needs into its scratch, so the results are the same to the bit.
#pragma once

#include <atomic>
#include <utility>

#include "cpu/scratch.h"

namespace tlu {

struct alignas(64) Deferred {
  // Set once the whole matrix has been repacked, which may be during another thread's step.
  std::atomic<bool> is_repacked{false};
  Matrix repacked;
  Repacking job;  // Its outputs have sizes, but no memory.
};

// A matrix in our layout that has these rows of `matrix`, and the first one's index in it. They lie in one
// strip.
inline std::pair<Matrix, int64_t> readable(const Kernels& kernels, const Matrix& matrix, int64_t first_row,
                                           int rows, TaskScratch& scratch) {
  if (!matrix.deferred) return {matrix, first_row};
  if (matrix.deferred->is_repacked.load(std::memory_order_acquire))
    return {matrix.deferred->repacked, first_row};

  Repacking job = matrix.deferred->job;
  job.first_block = first_row / kBlockRows;
  const int64_t skipped = first_row % kBlockRows, blocks = divide_up(skipped + rows, kBlockRows);
  uint8_t* memory = scratch.strip;
  for (Repacking::Output& output : job.outputs) {
    output.data = output.count ? memory : nullptr;
    memory += blocks * job.units * output.count * kBlockRows * output.size;
  }
  for (int64_t block = 0; block < blocks; ++block) kernels.repack_block(job, block);
  const auto& [codes, scales, multipliers] = job.outputs;
  return {{codes.data, scales.data, matrix.format, skipped + rows, matrix.columns,
           reinterpret_cast<const int8_t*>(multipliers.data), matrix.layout},
          skipped};
}

}  // namespace tlu
