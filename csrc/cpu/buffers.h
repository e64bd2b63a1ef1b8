// The one primitive under expand_buffer, copy_buffer and combine_embeddings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tlu {

// Each row of `dst` becomes the same row of every source, end to end, and then zeros. Widths are in bytes,
// rows are contiguous, and `dst` overlaps no source.
struct RowJoin {
  struct Source {
    const std::byte* data;
    int64_t width;
  };

  std::byte* dst;
  int64_t rows;
  int64_t width;
  std::vector<Source> sources;
};

void join_rows(const RowJoin& join, int threads);

}  // namespace tlu
