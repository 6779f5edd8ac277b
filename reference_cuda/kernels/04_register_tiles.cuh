// Bottleneck removed: two shared loads for every multiply-add.
//
// An SM can multiply four times as many floats a clock as it can read from shared memory. A thread
// that keeps 8x8 sums in registers reads 16 floats for 64 multiply-adds.
#pragma once

#include "common.cuh"

namespace register_tiles {

constexpr int kSide = 128;  // of a block's tile
constexpr int kDepth = 8;
constexpr int kOwned = 8;  // the side of a thread's tile
constexpr int kThreadsAcross = kSide / kOwned;
constexpr int kThreads = kThreadsAcross * kThreadsAcross;

template <int kRows, int kCols>
__device__ void copy_tile(float (&tile)[kRows][kCols], const Matrix& source) {
#pragma unroll
  for (int pass = 0; pass < kRows * kCols / kThreads; ++pass) {
    const int index = pass * kThreads + threadIdx.x;
    tile[index / kCols][index % kCols] = source.load(index / kCols, index % kCols);
  }
}

__global__ void __launch_bounds__(kThreads) kernel(Gemm whole) {
  __shared__ float a_tile[kSide][kDepth];
  __shared__ float b_tile[kDepth][kSide];
  const int row = threadIdx.x / kThreadsAcross * kOwned;
  const int col = threadIdx.x % kThreadsAcross * kOwned;

  Gemm gemm = whole.for_block<kSide, kSide>();
  float sums[kOwned][kOwned] = {};  // registers, as long as every index is a constant
  for (; gemm.a.cols > 0; gemm.advance(kDepth)) {
    copy_tile(a_tile, gemm.a);
    copy_tile(b_tile, gemm.b);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < kDepth; ++k) {
      float a_column[kOwned], b_row[kOwned];
#pragma unroll
      for (int i = 0; i < kOwned; ++i) {
        a_column[i] = a_tile[row + i][k];
        b_row[i] = b_tile[k][col + i];
      }
      add_outer_product(sums, a_column, b_row);
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kOwned; ++i) {
#pragma unroll
    for (int j = 0; j < kOwned; ++j) gemm.store(row + i, col + j, sums[i][j]);
  }
}

inline cudaError_t launch(const Gemm& gemm, cudaStream_t stream) {
  return launch_tiles<kSide, kSide>(kernel, kThreads, gemm, stream);
}

}  // namespace register_tiles
