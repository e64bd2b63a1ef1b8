// A few tokens times a matrix. The time goes into reading the matrix, so each weight is loaded once and
// used for every token, and each thread has several loads under way before it waits for the first.
#include "cuda/matrices.cuh"

namespace tlu::cuda {
namespace {

constexpr int kWarp = 32;

template <int kTokens>
using Sums = float[kTokens][kTileRows];

template <class Reader, int kTokens, bool kAligned>
__device__ void accumulate(const Matvec& job, const typename Reader::Tile& tile, int step,
                           Sums<kTokens>& sums) {
#pragma unroll
  for (int offset = 0; offset < Reader::kColumns; offset += 4) {
    const int column = Reader::column(step, offset);
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      // Spare tokens repeat the last, like spare rows. Neither is stored.
      const float* row = job.x + int64_t{min(token, job.tokens - 1)} * columns(job);
      const auto x = read<kAligned, 4>(row + column, columns(job) - column);
#pragma unroll
      for (int i = 0; i < kTileRows * 4; ++i) {
        const int r = i % kTileRows, c = i / kTileRows;
        sums[token][r] = fmaf(Reader::widen(tile, r, offset + c), x.values[c], sums[token][r]);
      }
    }
  }
}

// Adds up the block's sums across lanes and then across warps, always in the same order.
template <class Reader, int kTokens>
__device__ void store(const Matvec& job, Sums<kTokens>& sums) {
  constexpr int kWarps = Reader::kThreads / kWarp, kRows = Reader::kTilesDown * kTileRows;
  static_assert(kTokens * kRows <= Reader::kThreads);
  __shared__ float partial[kWarps][kTokens * kRows];
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < kTokens * kTileRows; ++i) {
    const int token = i / kTileRows, r = i % kTileRows;
    float sum = sums[token][r];
#pragma unroll
    for (int gap = kWarp / 2; gap >= Reader::kTilesDown; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
    if (lane < Reader::kTilesDown) partial[threadIdx.x / kWarp][token * kRows + lane * kTileRows + r] = sum;
  }
  __syncthreads();

  const int token = threadIdx.x / kRows, row = blockIdx.x * kRows + threadIdx.x % kRows;
  if (token >= job.tokens || row >= rows(job)) return;
  float total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += partial[warp][threadIdx.x];
  job.out[int64_t{token} * rows(job) + row] = total;
}

template <class Reader, int kTokens, bool kAligned>
__global__ void __launch_bounds__(Reader::kThreads) multiply(Matvec job) {
  constexpr int kStride = Reader::kThreads / Reader::kTilesDown;
  constexpr int kTiles = kAligned ? Reader::kTilesInFlight : 1;
  const int row = (blockIdx.x * Reader::kTilesDown + threadIdx.x % Reader::kTilesDown) * kTileRows;
  const int steps = Reader::steps(job);
  Sums<kTokens> sums = {};
  for (int first = threadIdx.x / Reader::kTilesDown; first < steps; first += kTiles * kStride) {
    typename Reader::Tile tiles[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      tiles[i] = Reader::template fetch<kAligned>(job, row, min(first + i * kStride, steps - 1));
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const int step = first + i * kStride;
      if (step < steps) accumulate<Reader, kTokens, kAligned>(job, tiles[i], step, sums);
    }
  }
  store<Reader, kTokens>(job, sums);
}

template <class Reader>
void launch_for(const Matvec& job, Stream stream) {
  const Matrix& m = job.matrix;
  const bool aligned =
      (address(job.x) | address(m.data) | address(m.scales) | address(m.multipliers)) % 16 == 0 &&
      columns(job) % Reader::kColumnMultiple == 0;
  // Models have aligned matrices, so one general kernel is enough for all the others.
  const auto kernel = !aligned          ? multiply<Reader, kMaxTokens, false>
                      : job.tokens == 1 ? multiply<Reader, 1, true>
                      : job.tokens == 2 ? multiply<Reader, 2, true>
                      : job.tokens <= 4 ? multiply<Reader, 4, true>
                                        : multiply<Reader, kMaxTokens, true>;
  constexpr int kRows = Reader::kTilesDown * kTileRows;
  launch(kernel, (rows(job) + kRows - 1) / kRows, Reader::kThreads, stream, job);
}

}  // namespace

void load(int device) {
  cudaFuncAttributes attributes;
  check(cudaSetDevice(device));
  check(cudaFuncGetAttributes(&attributes, multiply<Dense<float>, 1, true>));
}

void matvec(const Matvec& job, Stream stream) {
  if (job.tokens == 0 || rows(job) == 0) return;
  const Matrix& m = job.matrix;
  if (is_plain(m) && m.layout.bits % 4 == 0)
    return m.layout.bits == 8 ? launch_for<Plain<8>>(job, stream) : launch_for<Plain<4>>(job, stream);
  if (m.layout.bits) return launch_for<Quantized>(job, stream);
  switch (m.format) {
    case Format::kFloat32:
      return launch_for<Dense<float>>(job, stream);
    case Format::kFloat16:
      return launch_for<Dense<__half>>(job, stream);
    default:
      return launch_for<Dense<__nv_bfloat16>>(job, stream);
  }
}

}  // namespace tlu::cuda
