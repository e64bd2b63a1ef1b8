#include <algorithm>

#include "cuda/launch.cuh"

namespace tlu::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 4096;  // Several times what the largest card runs at once.

// A band of the destination's columns: `copied` bytes of each row come from `src`, and the rest of its
// `width` bytes are zero. The destination's rows are `pitch` bytes apart.
struct Band {
  std::byte* dst;
  const std::byte* src;
  int64_t rows, pitch, width, copied;
};

template <class Word>
__global__ void write_band(Band band) {
  const int64_t size = sizeof(Word), stride = size * gridDim.x * kThreads;
  for (int64_t at = size * (blockIdx.x * kThreads + threadIdx.x); at < band.rows * band.width; at += stride) {
    const int64_t row = at / band.width, column = at - row * band.width;
    Word word = {};
    if (column < band.copied) word = *reinterpret_cast<const Word*>(band.src + row * band.copied + column);
    *reinterpret_cast<Word*>(band.dst + row * band.pitch + column) = word;
  }
}

// Uses the widest of the words that every address and width is a multiple of.
template <class Word, class... Narrower>
void launch_band(const Band& band, Stream stream) {
  if constexpr (sizeof...(Narrower) > 0) {
    const uintptr_t bits = address(band.dst) | address(band.src) | band.pitch | band.width | band.copied;
    if (bits % sizeof(Word) != 0) return launch_band<Narrower...>(band, stream);
  }
  const int64_t words = band.rows * band.width / sizeof(Word);
  launch(write_band<Word>, std::min((words + kThreads - 1) / kThreads, kMaxBlocks), kThreads, stream, band);
}

}  // namespace

void load(int device) {
  cudaFuncAttributes attributes;
  check(cudaSetDevice(device));
  check(cudaFuncGetAttributes(&attributes, write_band<uint8_t>));
}

// One launch for each source. The last one also writes the zeros.
void join_rows(const RowJoin& join, Stream stream) {
  size_t next = 0;
  for (int64_t start = 0; start < join.width;) {
    const RowJoin::Source source = next < join.sources.size() ? join.sources[next++] : RowJoin::Source{};
    const int64_t width = next < join.sources.size() ? source.width : join.width - start;
    const Band band{join.dst + start, source.data, join.rows, join.width, width, source.width};
    launch_band<Pack<uint32_t, 4>, uint64_t, uint32_t, uint16_t, uint8_t>(band, stream);
    start += width;
  }
}

}  // namespace tlu::cuda
