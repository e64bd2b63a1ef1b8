// How one thread reads each matrix format: in tiles of four rows by `kColumns`, with 16-byte loads.
//
// A reader has `steps`, the number of tiles across a matrix; `column`, where a step's tile starts; `fetch`,
// which only issues the tile's loads; and `widen`, which turns what arrived into floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/launch.cuh"

namespace tlu::cuda {

constexpr int kTileRows = 4;

// The kernels count in 32 bits.
TLU_SHARED inline int rows(const Matvec& job) { return job.matrix.rows; }
TLU_SHARED inline int columns(const Matvec& job) { return job.matrix.columns; }
TLU_SHARED inline int groups(const Matvec& job) { return (columns(job) + kGroupColumns - 1) / kGroupColumns; }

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

  static __device__ int steps(const Matvec& job) { return (columns(job) + kColumns - 1) / kColumns; }

  static __device__ int column(int step, int offset) { return step * kColumns + offset; }

  template <bool kAligned>
  static __device__ Tile fetch(const Matvec& job, int row, int step) {
    const int first = column(step, 0);
    const T* data = static_cast<const T*>(job.matrix.data) + first;
    Tile tile;
#pragma unroll
    for (int r = 0; r < kTileRows; ++r) {
      const int64_t start = int64_t{min(row + r, rows(job) - 1)} * columns(job);
      tile.rows[r] = read<kAligned, kColumns>(data + start, columns(job) - first);
    }
    return tile;
  }

  static __device__ float widen(const Tile& tile, int r, int c) { return tile.rows[r].values[c]; }
};

// int8 and int4. A tile is a quarter of a run of 64 bytes. A block takes half of each run, a whole 32-byte
// sector, and the next block the other half: that doubles the blocks of a short matrix with no sum across
// blocks.
template <int kBits>
struct Plain {
  static constexpr int kThreads = 256;
  static constexpr int kTilesDown = 2;
  static constexpr int kTilesInFlight = 4;
  static constexpr int kColumns = kGroupColumns / kBits;
  static constexpr int kColumnMultiple = kGroupColumns;

  struct Tile {
    Pack<uint32_t, kTileRows> codes;
    Pack<__half, kTileRows> scales;
  };

  static __device__ int steps(const Matvec& job) { return groups(job) * kBits; }

  // int4 keeps a tile's second four columns, which lie half a group further on, in the high nibbles.
  static __device__ int column(unsigned step, int offset) {
    return step / kBits * kGroupColumns + step % kBits * 4 + offset * 4;
  }

  template <bool kAligned>
  static __device__ Tile fetch(const Matvec& job, unsigned row, unsigned step) {
    const int64_t first_group = int64_t{row / kBlockRows} * groups(job);
    const auto* codes = static_cast<const uint8_t*>(job.matrix.data) + row % kBlockRows * 4;
    const auto* scales = static_cast<const __half*>(job.matrix.scales) + row % kBlockRows;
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

// Any quantised layout. Its fetch does the arithmetic too, and neighbouring steps share their loads in cache.
struct Quantized {
  static constexpr int kThreads = 256;
  static constexpr int kTilesDown = 2;
  static constexpr int kTilesInFlight = 2;
  static constexpr int kColumns = 4;
  static constexpr int kColumnMultiple = kGroupColumns;
  static constexpr int kSteps = kGroupColumns / kColumns;

  using Tile = Pack<float, kTileRows * kColumns>;
  using Words = Pack<uint32_t, kTileRows>;
  using Factors = Pack<float, kTileRows>;

  static __device__ int steps(const Matvec& job) { return groups(job) * kSteps; }

  static __device__ int column(int step, int offset) { return step * kColumns + offset; }

  template <bool kAligned>
  static __device__ Tile fetch(const Matvec& job, unsigned row, unsigned step) {
    const Matrix& m = job.matrix;
    const int bits = m.layout.bits, low = low_plane(bits), lane = row % kBlockRows, own = step % kSteps;
    const int64_t group = int64_t{row / kBlockRows} * groups(job) + step / kSteps;
    const uint8_t* runs = static_cast<const uint8_t*>(m.data) + group * bits * kRunBytes + lane * 4;
    const Words lows = plane<kAligned>(runs, low, own);
    const Words highs = bits > low ? plane<kAligned>(runs + low * kRunBytes, bits - low, own) : Words{};
    const Factors scales = factors<kAligned>(m, group, own, lane);
    const Factors offsets =
        m.layout.offsets ? factors<kAligned>(m, group, own, kBlockRows + lane) : Factors{};
    const int zero = m.layout.offsets ? 0 : 1 << (bits - 1);
    Tile tile;
#pragma unroll
    for (int i = 0; i < kTileRows * kColumns; ++i) {
      const int r = i / kColumns, code = (lows.values[r] | highs.values[r] << low) >> i % kColumns * 8 & 255;
      const float value = m.layout.has_table ? m.layout.table[code] : code - zero;
      tile.values[i] = fmaf(value, scales.values[r], offsets.values[r]);
    }
    return tile;
  }

  static __device__ float widen(const Tile& tile, int r, int c) { return tile.values[r * kColumns + c]; }

 private:
  template <bool kAligned>
  static __device__ Words plane(const uint8_t* runs, int width, int step) {
    const auto bytes = read<kAligned, 16>(runs + (step & (width - 1)) * kRunBytes);
    Words words;
    memcpy(&words, &bytes, sizeof(bytes));
#pragma unroll
    for (uint32_t& word : words.values) word = word >> (step & -width) & ((1u << width) - 1) * 0x01010101u;
    return words;
  }

  template <bool kAligned, class T>
  static __device__ Factors read_floats(const void* data, int64_t index) {
    const auto stored = read<kAligned, kTileRows>(static_cast<const T*>(data) + index);
    return {
        {float(stored.values[0]), float(stored.values[1]), float(stored.values[2]), float(stored.values[3])}};
  }

  // Scales, or offsets for a lane past the block's rows, times their multipliers.
  template <bool kAligned>
  static __device__ Factors factors(const Matrix& m, int64_t group, int step, int lane) {
    const int lanes = kBlockRows << m.layout.offsets, parts = group_parts(m.layout.bits);
    const int64_t index = (group >> m.layout.scale_shift) * lanes + lane;
    Factors found = m.format == Format::kFloat16    ? read_floats<kAligned, __half>(m.scales, index)
                    : m.format == Format::kBFloat16 ? read_floats<kAligned, __nv_bfloat16>(m.scales, index)
                                                    : read_floats<kAligned, float>(m.scales, index);
    if (!m.multipliers) return found;
    const Factors own =
        read_floats<kAligned, int8_t>(m.multipliers, (group * parts + step * parts / kSteps) * lanes + lane);
#pragma unroll
    for (int r = 0; r < kTileRows; ++r) found.values[r] *= own.values[r];
    return found;
  }
};

}  // namespace tlu::cuda
