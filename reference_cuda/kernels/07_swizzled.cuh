// Bottleneck removed: the same bank conflicts with no padding, and half-used sectors in c's stores.
//
// An XOR moves each element to the bank that rung 6's padding gave it, but within its own row.
#pragma once

#include "05_vectorized.cuh"

namespace swizzled {

using vectorized::kOwned, vectorized::kResident, vectorized::kSide, vectorized::kThreads;
using vectorized::SquareShare, vectorized::Sums, vectorized::Tiles;

// Neither XOR touches the low two bits, so a float4 stays whole.
struct Layout : vectorized::PlainLayout {
  __device__ static int a(int k, int row) { return k * kSide + (row ^ (k / 4 * 8)); }
  __device__ static int b(int k, int col) { return k * kSide + (col ^ (col / 32 % 2 * 4)); }
};

// A thread owns 8 adjacent columns, so a warp that stores one float4 each fills only half of every
// 32-byte sector. Passing a row through b's idle tile lets adjacent threads store adjacent float4s.
template <bool kAligned>
__device__ void store_coalesced(Gemm gemm, const Sums& sums, float* exchange) {
  // Scaling first leaves the compiler free to spread the sums over the register banks. Stored as
  // they are, each four would be tied to four registers in a row.
  const float alpha = gemm.alpha;
  gemm.alpha = 1.0f;
  const int slot = threadIdx.x / 16;  // a half-warp holds one whole row of the tile
#pragma unroll
  for (int i = 0; i < kOwned; ++i) {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const float* own = &sums[i][4 * group];
      write4(&exchange[Layout::b(slot, SquareShare::col(group))],
             {alpha * own[0], alpha * own[1], alpha * own[2], alpha * own[3]});
    }
    __syncwarp();
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      const int col = group * kSide / 2 + threadIdx.x % 16 * 4;
      float four[4];
      read4(four, &exchange[Layout::b(slot, col)]);
      gemm.store4<kAligned>(SquareShare::row(0) + i, col, four);
    }
    __syncwarp();
  }
}

template <bool kAligned>
__global__ void __launch_bounds__(kThreads, kResident) kernel(Gemm whole) {
  __shared__ Tiles<Layout> tiles;
  const Gemm gemm = whole.for_block<kSide, kSide>();
  Sums sums = {};
  vectorized::accumulate<kAligned, SquareShare>(sums, tiles, gemm);
  store_coalesced<kAligned>(gemm, sums, tiles.b);
}

inline cudaError_t launch(const Gemm& gemm, cudaStream_t stream) {
  const auto chosen = gemm.aligned() ? kernel<true> : kernel<false>;
  return launch_tiles<kSide, kSide>(chosen, kThreads, gemm, stream);
}

}  // namespace swizzled
