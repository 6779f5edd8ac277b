// Bottleneck removed: issue slots spent on anything but multiply-adds.
//
// A scheduler issues one instruction a clock and can retire one warp's multiply-add a clock, so
// each load, each address and each stall is lost arithmetic. This rung has as few as it can:
//   - 16x8 sums a thread: 6 shared loads feed 128 multiply-adds.
//   - That takes most of the registers, so only 8 warps fit an SM, too few to hide latency by
//     taking turns. Each hides its own: the next tiles are fetched while these are multiplied,
//     and the next k's operands are read while this k's are.
//   - With two shared buffers, one barrier a step is enough.
#pragma once

#include "05_vectorized.cuh"

namespace double_buffered {

constexpr int kRows = 128, kCols = 256, kDepth = 8;
constexpr int kOwnedRows = 16, kOwnedCols = 8;
constexpr int kThreads = 256;

struct Tiles {
  alignas(16) float a[kDepth][kRows + 4];  // the gap parts a warp's two groups of k by 16 banks
  alignas(16) float b[kDepth][kCols];
};

// Warps of 64x64 results, 2 down and 4 across. Lanes fill their 4x8 grid in 2x2 squares, so four
// lanes in a row want only two float4s of a and two of b, and shared loads broadcast within them.
struct Share {
  __device__ static int row(int group) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    return warp / 4 * 64 + group * 16 + (lane / 16 * 2 + lane % 2) * 4;
  }
  __device__ static int col(int group) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    return warp % 4 * 64 + group * 32 + lane / 2 % 8 * 4;
  }
};

// One thread's part of the next tiles, on its way from global to shared memory.
template <bool kAligned>
struct Loader {
  static constexpr int kBRows = kThreads * 4 / kCols;  // that one load of each thread covers

  const int a_row = threadIdx.x / 2, a_k = threadIdx.x % 2 * 4;
  const int b_k = threadIdx.x * 4 / kCols, b_col = threadIdx.x * 4 % kCols;
  const float *a_next, *b_next;
  int64_t b_stride;
  int b_inside;  // of this thread's four columns
  float4 a, b[2];

  // The step that may be short goes first, with guarded loads. The rest need no guards: past an
  // edge they read the last row of a or columns of b again, for results that are never stored.
  __device__ Loader(const Gemm& gemm, int first_depth) {
    const Gemm first = gemm.first(first_depth);
    a = first.a.load4<kAligned>(a_row, a_k);
    b[0] = first.b.load4<kAligned>(b_k, b_col);
    b[1] = first.b.load4<kAligned>(b_k + kBRows, b_col);

    const int col = min(b_col, gemm.b.cols - (kAligned ? 4 : 1));
    a_next = gemm.a.at(min(a_row, gemm.a.rows - 1), first_depth + a_k);
    b_next = gemm.b.at(first_depth + b_k, col);
    b_stride = int64_t{kBRows} * gemm.b.pitch;
    b_inside = gemm.b.cols - col;
  }

  __device__ static float4 load4(const float* from, int inside) {
    if constexpr (kAligned) return __ldg(reinterpret_cast<const float4*>(from));
    return {from[0], inside > 1 ? from[1] : 0, inside > 2 ? from[2] : 0, inside > 3 ? from[3] : 0};
  }

  __device__ void fetch() {
    a = load4(a_next, 4);
    a_next += kDepth;
#pragma unroll
    for (int i = 0; i < 2; ++i, b_next += b_stride) b[i] = load4(b_next, b_inside);
  }

  __device__ void deposit(Tiles& tiles) const {
    tiles.a[a_k + 0][a_row] = a.x;
    tiles.a[a_k + 1][a_row] = a.y;
    tiles.a[a_k + 2][a_row] = a.z;
    tiles.a[a_k + 3][a_row] = a.w;
    write4(&tiles.b[b_k][b_col], b[0]);
    write4(&tiles.b[b_k + kBRows][b_col], b[1]);
  }
};

// A thread's operands at one k.
struct Fragments {
  float a_column[kOwnedRows], b_row[kOwnedCols];

  __device__ void read(const Tiles& tiles, int k) {
#pragma unroll
    for (int i = 0; i < kOwnedRows / 4; ++i) read4(&a_column[4 * i], &tiles.a[k][Share::row(i)]);
#pragma unroll
    for (int j = 0; j < kOwnedCols / 4; ++j) read4(&b_row[4 * j], &tiles.b[k][Share::col(j)]);
  }

  // In a zigzag, each multiply-add shares an operand with the one before. That operand comes from
  // the reuse cache, and the register file's two banks need supply only the other two.
  __device__ void add_product_to(float (&sums)[kOwnedRows][kOwnedCols]) const {
#pragma unroll
    for (int i = 0; i < kOwnedRows; ++i) {
#pragma unroll
      for (int turn = 0; turn < kOwnedCols; ++turn) {
        const int j = i % 2 ? kOwnedCols - 1 - turn : turn;
        sums[i][j] += a_column[i] * b_row[j];
      }
    }
  }
};

template <bool kAligned>
__global__ void __launch_bounds__(kThreads, 1) kernel(Gemm whole) {
  __shared__ Tiles tiles[2];
  const Gemm gemm = whole.for_block<kRows, kCols>();
  const int first_depth = (gemm.a.cols - 1) % kDepth + 1;
  float sums[kOwnedRows][kOwnedCols] = {};
  Fragments fragments[2];
  Loader<kAligned> loader(gemm, first_depth);
  loader.deposit(tiles[0]);
  int steps_after = (gemm.a.cols - 1) / kDepth;
  if (steps_after > 0) loader.fetch();
  __syncthreads();
  fragments[0].read(tiles[0], 0);

  // The fetch stands right after the deposit that frees its registers, a whole step before its
  // use. At the top of the next step, the compiler would sink it until its latency showed.
  int current = 0;
  auto step = [&](bool deposit, bool fetch) {
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (deposit && k == kDepth - 1) {  // this k's operands are in registers already
        loader.deposit(tiles[current ^ 1]);
        if (fetch) loader.fetch();
        current ^= 1;
        __syncthreads();
      }
      fragments[(k + 1) % 2].read(tiles[current], (k + 1) % kDepth);
      fragments[k % 2].add_product_to(sums);
    }
  };
#pragma unroll 1
  for (; steps_after > 1; --steps_after) step(/*deposit=*/true, /*fetch=*/true);
  if (steps_after > 0) step(/*deposit=*/true, /*fetch=*/false);
  step(/*deposit=*/false, /*fetch=*/false);
  vectorized::store_sums<kAligned, Share>(gemm, sums);
}

inline cudaError_t launch(const Gemm& gemm, cudaStream_t stream) {
  const auto chosen = gemm.aligned() ? kernel<true> : kernel<false>;
  return launch_tiles<kRows, kCols>(chosen, kThreads, gemm, stream);
}

}  // namespace double_buffered
