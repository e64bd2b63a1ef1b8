// A few tokens times a matrix. The time goes into reading the matrix, so each weight is loaded once and
// used for every token, and each thread has several loads under way before it waits for the first.
#include "cuda/matrices.cuh"

namespace tlu::cuda {
namespace {

constexpr int kWarp = 32;

template <int kTokens>
using Sums = float[kTokens][kTileRows];

template <class Matrix, int kTokens, bool kAligned>
__device__ void accumulate(const Matvec& job, const typename Matrix::Tile& tile, int step,
                           Sums<kTokens>& sums) {
#pragma unroll
  for (int offset = 0; offset < Matrix::kColumns; offset += 4) {
    const int column = Matrix::column(step, offset);
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      // Spare tokens repeat the last, like spare rows. Neither is stored.
      const float* row = job.x + int64_t{min(token, job.tokens - 1)} * job.columns;
      const auto x = read<kAligned, 4>(row + column, job.columns - column);
#pragma unroll
      for (int i = 0; i < kTileRows * 4; ++i) {
        const int r = i % kTileRows, c = i / kTileRows;
        sums[token][r] = fmaf(Matrix::widen(tile, r, offset + c), x.values[c], sums[token][r]);
      }
    }
  }
}

// Adds up the block's sums across lanes and then across warps, always in the same order.
template <class Matrix, int kTokens>
__device__ void store(const Matvec& job, Sums<kTokens>& sums) {
  constexpr int kWarps = Matrix::kThreads / kWarp, kRows = Matrix::kTilesDown * kTileRows;
  static_assert(kTokens * kRows <= Matrix::kThreads);
  __shared__ float partial[kWarps][kTokens * kRows];
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < kTokens * kTileRows; ++i) {
    const int token = i / kTileRows, r = i % kTileRows;
    float sum = sums[token][r];
#pragma unroll
    for (int gap = kWarp / 2; gap >= Matrix::kTilesDown; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
    if (lane < Matrix::kTilesDown) partial[threadIdx.x / kWarp][token * kRows + lane * kTileRows + r] = sum;
  }
  __syncthreads();

  const int token = threadIdx.x / kRows, row = blockIdx.x * kRows + threadIdx.x % kRows;
  if (token >= job.tokens || row >= job.rows) return;
  float total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += partial[warp][threadIdx.x];
  job.out[int64_t{token} * job.rows + row] = total;
}

template <class Matrix, int kTokens, bool kAligned>
__global__ void __launch_bounds__(Matrix::kThreads) multiply(Matvec job) {
  constexpr int kStride = Matrix::kThreads / Matrix::kTilesDown;
  constexpr int kTiles = kAligned ? Matrix::kTilesInFlight : 1;
  const int row = (blockIdx.x * Matrix::kTilesDown + threadIdx.x % Matrix::kTilesDown) * kTileRows;
  const int steps = Matrix::steps(job);
  Sums<kTokens> sums = {};
  for (int first = threadIdx.x / Matrix::kTilesDown; first < steps; first += kTiles * kStride) {
    typename Matrix::Tile tiles[kTiles];
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      tiles[i] = Matrix::template fetch<kAligned>(job, row, min(first + i * kStride, steps - 1));
    }
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const int step = first + i * kStride;
      if (step < steps) accumulate<Matrix, kTokens, kAligned>(job, tiles[i], step, sums);
    }
  }
  store<Matrix, kTokens>(job, sums);
}

template <class Matrix>
void launch_for(const Matvec& job, Stream stream) {
  const bool aligned = (address(job.x) | address(job.weight) | address(job.scales)) % 16 == 0 &&
                       job.columns % Matrix::kColumnMultiple == 0;
  // Models have aligned matrices, so one general kernel is enough for all the others.
  const auto kernel = !aligned          ? multiply<Matrix, kMaxTokens, false>
                      : job.tokens == 1 ? multiply<Matrix, 1, true>
                      : job.tokens == 2 ? multiply<Matrix, 2, true>
                      : job.tokens <= 4 ? multiply<Matrix, 4, true>
                                        : multiply<Matrix, kMaxTokens, true>;
  constexpr int kRows = Matrix::kTilesDown * kTileRows;
  launch(kernel, (job.rows + kRows - 1) / kRows, Matrix::kThreads, stream, job);
}

}  // namespace

void matvec(const Matvec& job, Stream stream) {
  if (job.tokens == 0 || job.rows == 0) return;
  switch (job.format) {
    case Format::kFloat32:
      return launch_for<Dense<float>>(job, stream);
    case Format::kFloat16:
      return launch_for<Dense<__half>>(job, stream);
    case Format::kBFloat16:
      return launch_for<Dense<__nv_bfloat16>>(job, stream);
    case Format::kInt8:
      return launch_for<Quantized<8>>(job, stream);
    case Format::kInt4:
      return launch_for<Quantized<4>>(job, stream);
  }
}

}  // namespace tlu::cuda
