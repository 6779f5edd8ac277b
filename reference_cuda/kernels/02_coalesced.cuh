// Bottleneck removed: uncoalesced accesses.
//
// With threadIdx.x along the columns, a warp's 32 loads of b are one 128-byte line, and its loads
// of a are one address, broadcast. The arithmetic is rung 1's.
#pragma once

#include "01_naive.cuh"

namespace coalesced {

using naive::kSide;

__global__ void kernel(Gemm gemm) {
  naive::compute_element(gemm.for_block<kSide, kSide>(), /*row=*/threadIdx.y, /*col=*/threadIdx.x);
}

inline cudaError_t launch(const Gemm& gemm, cudaStream_t stream) {
  return launch_tiles<kSide, kSide>(kernel, dim3(kSide, kSide), gemm, stream);
}

}  // namespace coalesced
