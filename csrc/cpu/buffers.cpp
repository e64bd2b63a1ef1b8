#include "cpu/buffers.h"

#include <algorithm>
#include <cstring>

#include "cpu/platform.h"
#include "cpu/team.h"

namespace tlu {
namespace {

// A smaller task is over before a sleeping thread wakes.
constexpr int64_t kSmallestTask = 128 << 10;

// Writes the bytes [begin, end) of the destination.
void write_range(const RowJoin& join, int64_t begin, int64_t end) {
  for (int64_t row = begin / join.width; row * join.width < end; ++row) {
    int64_t start = row * join.width;
    for (const auto& [data, width] : join.sources) {
      const int64_t from = std::max(start, begin), to = std::min(start + width, end);
      if (from < to) std::memcpy(join.dst + from, data + row * width + (from - start), to - from);
      start += width;
    }
    const int64_t from = std::max(start, begin), to = std::min((row + 1) * join.width, end);
    if (from < to) std::memset(join.dst + from, 0, to - from);
  }
}

}  // namespace

void join_rows(const RowJoin& join, int threads) {
  const int64_t bytes = join.rows * join.width;
  // Faulting in fresh memory 4 kB at a time costs several times more than filling it.
  platform::prefer_huge_pages(join.dst, bytes);
  const int64_t task = std::max((bytes + threads - 1) / threads, kSmallestTask);
  parallel_for(threads, (bytes + task - 1) / task,
               [&](int64_t index) { write_range(join, index * task, std::min(bytes, (index + 1) * task)); });
}

}  // namespace tlu
