// Bottleneck removed: none. This is the definition, with one thread for each element of c.
//
// A warp is 32 consecutive values of threadIdx.x, and here they are 32 rows. Each load of a then
// touches 32 sectors of 32 bytes, and uses 4 bytes of each.
#pragma once

#include "common.cuh"

namespace naive {

constexpr int kSide = 32;

__device__ inline void compute_element(const Gemm& gemm, int row, int col) {
  if (!gemm.c.has(row, col)) return;
  float sum = 0.0f;
  for (int k = 0; k < gemm.a.cols; ++k) sum += *gemm.a.at(row, k) * *gemm.b.at(k, col);
  gemm.store(row, col, sum);
}

__global__ void kernel(Gemm gemm) {
  compute_element(gemm.for_block<kSide, kSide>(), /*row=*/threadIdx.x, /*col=*/threadIdx.y);
}

inline cudaError_t launch(const Gemm& gemm, cudaStream_t stream) {
  return launch_tiles<kSide, kSide>(kernel, dim3(kSide, kSide), gemm, stream);
}

}  // namespace naive
