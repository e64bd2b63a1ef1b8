// The kernels that make quantised matrices, as methods of one instruction set.
#include <nanobind/stl/vector.h>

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

void repack(const Kernels& kernels, int threads, const Typed<uint8_t, nb::ndim<3>>& source,
            const Typed<int32_t, nb::shape<-1, 5>>& moves, const Typed<int32_t, nb::ndim<1>>& inverted,
            const std::vector<OutputArray>& outputs) {
  require(in_range(source.shape(0)) && in_range(source.shape(1)) && source.shape(2) <= 4 * kMaxUnitWords &&
              in_range(moves.shape(0)) && inverted.shape(0) <= kMaxUnitWords && outputs.size() <= 3,
          "a size is out of range");
  require(reinterpret_cast<uintptr_t>(moves.data()) % 4 == 0 &&
              reinterpret_cast<uintptr_t>(inverted.data()) % 4 == 0,
          "an array is misaligned");
  require(source.data() && moves.data() && inverted.data(), "an array has no memory");
  Repacking job{source.data(),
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

}  // namespace

void define_converters(nb::class_<Kernels>& kernels) {
  kernels
      .def("quantize", quantize, "threads"_a, "matrix"_a, "codes"_a.noconvert(), "scales"_a.noconvert(),
           "bits"_a)
      .def("repack", repack, "threads"_a, "source"_a.noconvert(), "moves"_a.noconvert(),
           "inverted"_a.noconvert(), "outputs"_a.noconvert());
}

}  // namespace tlu::python
