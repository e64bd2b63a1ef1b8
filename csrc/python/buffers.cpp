#include "python/buffers.h"

namespace tlu::python {

RowJoin checked_join(const Output& dst, const std::vector<Input>& sources, int64_t rows, int device_type) {
  require_device(dst, dst, device_type);
  require(rows > 0 && dst.nbytes() % rows == 0, "the destination does not divide into that many rows");
  RowJoin join{static_cast<std::byte*>(dst.data()), rows, static_cast<int64_t>(dst.nbytes() / rows), {}};
  int64_t room = join.width;
  for (const Input& source : sources) {
    require_device(source, dst, device_type);
    require(source.nbytes() % rows == 0, "a source does not divide into that many rows");
    const auto* data = static_cast<const std::byte*>(source.data());
    const int64_t width = source.nbytes() / rows;
    if (width == 0) continue;
    require(width <= room, "the sources are larger than the destination");
    require(data + source.nbytes() <= join.dst || join.dst + dst.nbytes() <= data,
            "a source overlaps the destination");
    join.sources.push_back({data, width});
    room -= width;
  }
  return join;
}

void define_buffers(nb::module_& module) {
  module.def(
      "join_rows",
      [](const Output& dst, const std::vector<Input>& sources, int64_t rows, int threads) {
        require(threads > 0, "threads must be positive");
        const RowJoin join = checked_join(dst, sources, rows, nb::device::cpu::value);
        nb::gil_scoped_release release;
        join_rows(join, threads);
      },
      nb::arg("dst").noconvert(), nb::arg("sources").noconvert(), nb::arg("rows"), nb::arg("threads"));
#ifdef TLU_CUDA_VERSION
  module.attr("cuda_version") = TLU_CUDA_VERSION;
  define_cuda(module);
#else
  module.attr("cuda_version") = nb::none();
#endif
}

}  // namespace tlu::python
