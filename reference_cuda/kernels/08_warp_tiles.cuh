// Bottleneck removed: a warp's long, thin strip of results.
//
// Shared memory serves a warp, and lanes that want the same address share one read. So far a warp
// has computed 16x128 results, for which it reads 144 floats at each k. A 32x64 tile takes 96.
//
// A thread's groups of four columns are now spread across the warp's tile, with adjacent lanes on
// adjacent groups. That alone frees b's reads of conflicts and coalesces c's stores.
#pragma once

#include "06_padded.cuh"

namespace warp_tiles {

// Warps lie 4 down and 2 across. A warp's lanes form a 4x8 grid, which covers 16x32 results at a
// time, twice down and twice across.
struct Share {
  __device__ static int row(int group) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    return (warp / 2 * 2 + group) * 16 + lane / 8 * 4;
  }
  __device__ static int col(int group) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    return (warp % 2 * 2 + group) * 32 + lane % 8 * 4;
  }
};

// Only a's tile still needs rung 6's padding.
struct Layout : vectorized::PlainLayout {
  static constexpr int kAFloats = padded::Layout::kAFloats;
  __device__ static int a(int k, int row) { return padded::Layout::a(k, row); }
};

inline cudaError_t launch(const Gemm& gemm, cudaStream_t stream) {
  return vectorized::launch<Layout, Share>(gemm, stream);
}

}  // namespace warp_tiles
