// How one thread reads each matrix format: in tiles of four rows by `kColumns`, with 16-byte loads.
//
// A format has `steps`, the number of tiles across a matrix; `column`, where a step's tile starts; `fetch`,
// which only issues the tile's loads; and `widen`, which turns what arrived into floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/launch.cuh"

namespace tlu::cuda {

constexpr int kTileRows = 4;

// N values from `data`. Unless kAligned, `data` may be anywhere, and values from `available` on are zero.
template <bool kAligned, int N, class T>
__device__ Pack<T, N> read(const T* data, int available = N) {
  if (kAligned) return *reinterpret_cast<const Pack<T, N>*>(data);
  Pack<T, N> pack = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < available) pack.values[i] = data[i];
  }
  return pack;
}

// A block's threads lie side by side along four rows, so a warp reads 512 adjacent bytes of each.
template <class T>
struct Dense {
  static constexpr int kThreads = 128;
  static constexpr int kTilesDown = 1;
  static constexpr int kTilesInFlight = 2;
  static constexpr int kColumns = 16 / sizeof(T);
  static constexpr int kColumnMultiple = kColumns;

  struct Tile {
    Pack<T, kColumns> rows[kTileRows];
  };

  static __device__ int steps(const Matvec& job) { return (job.columns + kColumns - 1) / kColumns; }

  static __device__ int column(int step, int offset) { return step * kColumns + offset; }

  template <bool kAligned>
  static __device__ Tile fetch(const Matvec& job, int row, int step) {
    const int first = column(step, 0);
    const T* data = static_cast<const T*>(job.weight) + first;
    Tile tile;
#pragma unroll
    for (int r = 0; r < kTileRows; ++r) {
      const int64_t start = int64_t{min(row + r, job.rows - 1)} * job.columns;
      tile.rows[r] = read<kAligned, kColumns>(data + start, job.columns - first);
    }
    return tile;
  }

  static __device__ float widen(const Tile& tile, int r, int c) { return tile.rows[r].values[c]; }
};

// A tile is a quarter of a run of 64 bytes. A block takes half of each run, a whole 32-byte sector, and the
// next block the other half: that doubles the blocks of a short matrix with no sum across blocks.
template <int kBits>
struct Quantized {
  static constexpr int kThreads = 256;
  static constexpr int kTilesDown = 2;
  static constexpr int kTilesInFlight = 4;
  static constexpr int kColumns = kGroupColumns / kBits;
  static constexpr int kColumnMultiple = kGroupColumns;

  struct Tile {
    Pack<uint32_t, kTileRows> codes;
    Pack<__half, kTileRows> scales;
  };

  static __device__ int groups(const Matvec& job) {
    return (job.columns + kGroupColumns - 1) / kGroupColumns;
  }

  static __device__ int steps(const Matvec& job) { return groups(job) * kBits; }

  // int4 keeps a tile's second four columns, which lie half a group further on, in the high nibbles.
  static __device__ int column(unsigned step, int offset) {
    return step / kBits * kGroupColumns + step % kBits * 4 + offset * 4;
  }

  template <bool kAligned>
  static __device__ Tile fetch(const Matvec& job, unsigned row, unsigned step) {
    const int64_t first_group = int64_t{row / kBlockRows} * groups(job);
    const auto* codes = static_cast<const uint8_t*>(job.weight) + row % kBlockRows * 4;
    const auto* scales = static_cast<const __half*>(job.scales) + row % kBlockRows;
    codes += (first_group * kBits + step) * kBlockRows * 4;
    scales += (first_group + step / kBits) * kBlockRows;

    Tile tile;
    const auto bytes = read<kAligned, 16>(codes);
    memcpy(&tile.codes, &bytes, sizeof(bytes));
    tile.scales = read<kAligned, kTileRows>(scales);
    return tile;
  }

  // Converting an integer is slow. As the second byte of the float 2^15, a code simply adds to it, and the
  // multiply-add that takes 2^15 and the zero point away again is exact for any float16 scale.
  static __device__ float widen(const Tile& tile, int r, int c) {
    const uint32_t word = tile.codes.values[r];
    const uint32_t codes = kBits == 8 ? word : word >> (c / 4 * 4) & 0x0F0F0F0F;
    const float biased = __uint_as_float(__byte_perm(codes, 0x47000000, 0x7404 | c % 4 << 4));
    const float scale = tile.scales.values[r];
    return fmaf(biased, scale, -(32768.0f + (1 << (kBits - 1))) * scale);
  }
};

}  // namespace tlu::cuda
