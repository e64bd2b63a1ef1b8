// The kernels that make quantised matrices, and the matrices that wait to be repacked.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "cpu/deferred.h"
#include "cpu/team.h"
#include "python/weights.h"

namespace tlu::python {
namespace {

using namespace nb::literals;

template <class Element, class Shape>
using Typed = nb::ndarray<const Element, Shape, nb::c_contig, nb::device::cpu>;

void quantize(const Kernels& kernels, int threads, const Handle<Matrix>& matrix, const OutputArray& codes,
              const OutputArray& scales, int bits) {
  const Matrix& source = matrix.view;
  require(!source.scales, "the matrix is quantised already");
  const Matrix target = quantized_matrix<OutputArray>(
      codes, scales, std::nullopt, read_layout({bits, kGroupColumns, 0}), source.rows, source.columns);
  require(is_plain(target), "the quantiser makes 3 to 8 bits, with float16 scales");
  nb::gil_scoped_release release;
  parallel_for(threads, divide_up(source.rows, kBlockRows), [&](int64_t block) {
    kernels.quantize_block(source, block, bits, static_cast<uint8_t*>(codes.data()), scales.data());
  });
}

using Source = Typed<uint8_t, nb::ndim<3>>;
using Moves = Typed<int32_t, nb::shape<-1, 5>>;
using Inverted = Typed<int32_t, nb::ndim<1>>;

template <class Any>
void require_memory(const Any& array) {
  require(reinterpret_cast<uintptr_t>(array.data()) % array.itemsize() == 0, "an array is misaligned");
  require(array.data(), "an array has no memory");
}

// A job with no outputs yet.
Repacking checked_repacking(const Source& source, const Moves& moves, const Inverted& inverted) {
  require(in_range(source.shape(0)) && in_range(source.shape(1)) && source.shape(2) <= 4 * kMaxUnitWords &&
              in_range(moves.shape(0)) && inverted.shape(0) <= kMaxUnitWords,
          "a size is out of range");
  require_memory(source);
  require_memory(moves);
  require_memory(inverted);
  const Repacking job{source.data(),
                      int64_t(source.shape(0)),
                      int64_t(source.shape(1)),
                      int(source.shape(2)),
                      reinterpret_cast<const Move*>(moves.data()),
                      int(moves.shape(0)),
                      reinterpret_cast<const uint32_t*>(inverted.data()),
                      int(inverted.shape(0))};
  for (const Move* move = job.moves; move < job.moves + job.move_count; ++move) {
    require(move->word < divide_up(job.unit_bytes, 4) && move->target < inverted.shape(0) &&
                move->left < 32 && move->right < 32,
            "a move is out of range");
  }
  return job;
}

void repack(const Kernels& kernels, int threads, const Source& source, const Moves& moves,
            const Inverted& inverted, const std::vector<OutputArray>& outputs) {
  require(outputs.size() <= 3, "the number of outputs is out of range");
  Repacking job = checked_repacking(source, moves, inverted);
  const int64_t blocks = divide_up(job.rows, kBlockRows), slots = blocks * job.units * kBlockRows;
  int64_t targets = 0;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const int64_t count = outputs[i].size() / slots, size = outputs[i].itemsize();
    require(
        outputs[i].data() && size <= 4 && count <= job.targets && count * slots == int64_t(outputs[i].size()),
        "an output does not fit the source");
    job.outputs[i] = {static_cast<uint8_t*>(outputs[i].data()), int(count), int(size)};
    targets += count;
  }
  require(targets == job.targets, "the outputs do not fit the plan");
  nb::gil_scoped_release release;
  parallel_for(threads, blocks, [&](int64_t block) { kernels.repack_block(job, block); });
}

// It keeps the repacked matrix's memory alive.
struct HeldDeferred : Deferred {
  std::vector<Array> arrays;
};

// Its scales are float16.
Handle<Matrix> make_deferred_matrix(const Source& source, const Moves& moves, const Inverted& inverted,
                                    const std::optional<Typed<int64_t, nb::ndim<1>>>& row_order,
                                    const std::vector<int>& numbers, bool has_multipliers) {
  const auto deferred = std::make_shared<HeldDeferred>();
  Repacking& job = deferred->job;
  job = checked_repacking(source, moves, inverted);
  const Layout layout = read_layout(numbers);
  const int groups = 1 << layout.scale_shift, factors = layout.offsets ? 2 : 1;
  const int64_t columns = job.units * groups * kGroupColumns;
  require(columns <= kMaxDeferredColumns, "the width is out of range");
  job.outputs[0] = {nullptr, groups * layout.bits, 4};
  job.outputs[1] = {nullptr, factors, 2};
  job.outputs[2] = {nullptr, has_multipliers ? groups * group_parts(layout.bits) * factors : 0, 1};
  require(job.outputs[0].count + factors + job.outputs[2].count == job.targets,
          "the layout does not fit the plan");

  Handle<Matrix> handle{
      {job.source, job.source, Format::kFloat16, job.rows, columns, nullptr, layout, nullptr, deferred.get()},
      {Array(source), Array(moves), Array(inverted)},
      {},
      {deferred}};
  if (!row_order) return handle;
  require_memory(*row_order);
  require_shape(*row_order, {job.rows});
  job.row_order = row_order->data();
  const auto is_row = [&](int64_t row) { return row >= 0 && row < job.rows; };
  require(std::all_of(job.row_order, job.row_order + job.rows, is_row), "a row is out of range");
  handle.arrays.push_back(Array(*row_order));
  return handle;
}

// From now on, all that was made from the deferred `matrix` reads `repacked`. Only the first call counts.
void settle_matrix(const Handle<Matrix>& matrix, const Handle<Matrix>& repacked) {
  const Matrix &before = matrix.view, &after = repacked.view;
  require(before.deferred && after.scales && !after.deferred && !after.input_scales &&
              before.rows == after.rows && before.columns == after.columns,
          "expected a deferred matrix, and a quantised one of its size");
  auto& deferred = static_cast<HeldDeferred&>(*matrix.deferred[0]);
  if (deferred.is_repacked.load()) return;
  deferred.arrays = repacked.arrays;
  deferred.repacked = after;
  deferred.is_repacked.store(true, std::memory_order_release);
}

}  // namespace

void define_converters(nb::module_& module, nb::class_<Kernels>& kernels) {
  module.attr("max_deferred_columns") = kMaxDeferredColumns;
  module.def("deferred_matrix", make_deferred_matrix, "source"_a.noconvert(), "moves"_a.noconvert(),
             "inverted"_a.noconvert(), "row_order"_a.noconvert().none(), "layout"_a, "has_multipliers"_a);
  module.def("settle_matrix", settle_matrix, "matrix"_a, "repacked"_a);
  kernels
      .def("quantize", quantize, "threads"_a, "matrix"_a, "codes"_a.noconvert(), "scales"_a.noconvert(),
           "bits"_a)
      .def("repack", repack, "threads"_a, "source"_a.noconvert(), "moves"_a.noconvert(),
           "inverted"_a.noconvert(), "outputs"_a.noconvert());
}

}  // namespace tlu::python
