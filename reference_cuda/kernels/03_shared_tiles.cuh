// Bottleneck removed: two global loads for every multiply-add.
//
// A block copies a 32x32 tile of a and one of b to shared memory, where each element is used 32
// times.
#pragma once

#include "common.cuh"

namespace shared_tiles {

constexpr int kSide = 32;

__global__ void kernel(Gemm whole) {
  __shared__ float a_tile[kSide][kSide];
  __shared__ float b_tile[kSide][kSide];
  const int row = threadIdx.y, col = threadIdx.x;

  Gemm gemm = whole.for_block<kSide, kSide>();
  float sum = 0.0f;
  for (; gemm.a.cols > 0; gemm.advance(kSide)) {
    a_tile[row][col] = gemm.a.load(row, col);
    b_tile[row][col] = gemm.b.load(row, col);
    __syncthreads();  // the tiles are whole
#pragma unroll
    for (int k = 0; k < kSide; ++k) sum += a_tile[row][k] * b_tile[k][col];
    __syncthreads();  // nobody still reads them
  }
  gemm.store(row, col, sum);
}

inline cudaError_t launch(const Gemm& gemm, cudaStream_t stream) {
  return launch_tiles<kSide, kSide>(kernel, dim3(kSide, kSide), gemm, stream);
}

}  // namespace shared_tiles
