// Bottleneck removed: every issue slot that is not a multiply-add.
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

// Warps of 64x64 results, 2 down and 4 across. Lanes fill their 4x8 grid in 2x2 squares: when the
// four lanes of each square want only two float4s, a load is served in half the passes.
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

// One thread's part of the next tiles, in registers on its way from global to shared memory.
struct InFlight {
  float4 a, b[2];

  __device__ static int a_row() { return threadIdx.x / 2; }
  __device__ static int a_k() { return threadIdx.x % 2 * 4; }
  __device__ static int b_k() { return threadIdx.x / 32; }
  __device__ static int b_col(int half) { return half * kCols / 2 + threadIdx.x % 32 * 4; }

  template <bool kAligned>
  __device__ void fetch(const Gemm& step) {
    a = step.a.load4<kAligned>(a_row(), a_k());
    b[0] = step.b.load4<kAligned>(b_k(), b_col(0));
    b[1] = step.b.load4<kAligned>(b_k(), b_col(1));
  }

  __device__ void deposit(Tiles& tiles) const {
    tiles.a[a_k() + 0][a_row()] = a.x;
    tiles.a[a_k() + 1][a_row()] = a.y;
    tiles.a[a_k() + 2][a_row()] = a.z;
    tiles.a[a_k() + 3][a_row()] = a.w;
    write4(&tiles.b[b_k()][b_col(0)], b[0]);
    write4(&tiles.b[b_k()][b_col(1)], b[1]);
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
  Gemm gemm = whole.for_block<kRows, kCols>();
  float sums[kOwnedRows][kOwnedCols] = {};
  InFlight next;
  Fragments fragments[2];

  // The step that may be short goes first, so that the loop's edge tests never change.
  const int first_depth = (gemm.a.cols - 1) % kDepth + 1;
  next.fetch<kAligned>(gemm.first(first_depth));
  gemm.advance(first_depth);
  next.deposit(tiles[0]);
  __syncthreads();
  fragments[0].read(tiles[0], 0);

  int current = 0;
  auto step = [&](bool more) {
    if (more) next.fetch<kAligned>(gemm.first(kDepth));
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      if (more && k == kDepth - 1) {  // this k's operands are in registers already
        current ^= 1;
        next.deposit(tiles[current]);
        __syncthreads();
      }
      fragments[(k + 1) % 2].read(tiles[current], (k + 1) % kDepth);
      fragments[k % 2].add_product_to(sums);
    }
  };
  for (; gemm.a.cols > 0; gemm.advance(kDepth)) step(true);
  step(false);
  vectorized::store_sums<kAligned, Share>(gemm, sums);
}

inline cudaError_t launch(const Gemm& gemm, cudaStream_t stream) {
  const auto chosen = gemm.aligned() ? kernel<true> : kernel<false>;
  return launch_tiles<kRows, kCols>(chosen, kThreads, gemm, stream);
}

}  // namespace double_buffered
