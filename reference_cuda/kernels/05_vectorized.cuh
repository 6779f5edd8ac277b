// Bottleneck removed: one instruction for every float moved.
//
// Loads and stores take issue slots from the multiply-adds, and a float4 moves four floats in one.
// A thread wants a column of a, so a's tile is transposed on its way into shared memory.
//
// Rungs 6 to 9 keep these steps, and change one of two parameters: the `Layout` of the shared
// tiles, or the `Share` of the block's results that a thread computes.
#pragma once

#include "common.cuh"

namespace vectorized {

constexpr int kSide = 128;
constexpr int kOwned = 8;
constexpr int kThreads = 256;
// Two blocks on an SM: one computes while the other loads. That caps a thread at 128 registers.
constexpr int kResident = 2;

using Sums = float[kOwned][kOwned];

// Where a's element (row, k) and b's element (k, col) lie in their shared tiles.
struct PlainLayout {
  static constexpr int kDepth = 16;
  static constexpr int kAFloats = kDepth * kSide, kBFloats = kDepth * kSide;
  __device__ static int a(int k, int row) { return k * kSide + row; }
  __device__ static int b(int k, int col) { return k * kSide + col; }
  __device__ static void read_a(float* to, const float* from) { read4(to, from); }
};

template <class Layout>
struct Tiles {
  alignas(16) float a[Layout::kAFloats];
  alignas(16) float b[Layout::kBFloats];
};

// Where each of a thread's two groups of four rows, and of four columns, begins.
struct SquareShare {
  __device__ static int row(int group) { return threadIdx.x / 16 * kOwned + 4 * group; }
  __device__ static int col(int group) { return threadIdx.x % 16 * kOwned + 4 * group; }
};

template <bool kAligned, class Layout>
__device__ void copy_tiles(Tiles<Layout>& tiles, const Gemm& gemm) {
  constexpr int kDepth = Layout::kDepth;
#pragma unroll
  for (int pass = 0; pass < kSide * kDepth / (4 * kThreads); ++pass) {
    const int index = 4 * (pass * kThreads + threadIdx.x);
    const int a_row = index / kDepth, a_k = index % kDepth;
    const int b_k = index / kSide, b_col = index % kSide;
    const float4 a = gemm.a.load4<kAligned>(a_row, a_k);
    const float4 b = gemm.b.load4<kAligned>(b_k, b_col);
    tiles.a[Layout::a(a_k + 0, a_row)] = a.x;
    tiles.a[Layout::a(a_k + 1, a_row)] = a.y;
    tiles.a[Layout::a(a_k + 2, a_row)] = a.z;
    tiles.a[Layout::a(a_k + 3, a_row)] = a.w;
    write4(&tiles.b[Layout::b(b_k, b_col)], b);
  }
}

template <class Share, class Layout>
__device__ void multiply_tiles(Sums& sums, const Tiles<Layout>& tiles) {
#pragma unroll
  for (int k = 0; k < Layout::kDepth; ++k) {
    float a_column[kOwned], b_row[kOwned];
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      Layout::read_a(&a_column[4 * group], &tiles.a[Layout::a(k, Share::row(group))]);
      read4(&b_row[4 * group], &tiles.b[Layout::b(k, Share::col(group))]);
    }
    add_outer_product(sums, a_column, b_row);
  }
}

template <bool kAligned, class Share, class Layout>
__device__ void accumulate(Sums& sums, Tiles<Layout>& tiles, Gemm gemm) {
  for (; gemm.a.cols > 0; gemm.advance(Layout::kDepth)) {
    copy_tiles<kAligned>(tiles, gemm);
    __syncthreads();
    multiply_tiles<Share>(sums, tiles);
    __syncthreads();
  }
}

template <bool kAligned, class Share, int kRows>
__device__ void store_sums(const Gemm& gemm, const float (&sums)[kRows][kOwned]) {
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      gemm.store4<kAligned>(Share::row(i / 4) + i % 4, Share::col(group), &sums[i][4 * group]);
    }
  }
}

template <bool kAligned, class Layout, class Share, int kBlocks>
__global__ void __launch_bounds__(kThreads, kBlocks) kernel(Gemm whole) {
  __shared__ Tiles<Layout> tiles;
  const Gemm gemm = whole.for_block<kSide, kSide>();
  Sums sums = {};
  accumulate<kAligned, Share>(sums, tiles, gemm);
  store_sums<kAligned, Share>(gemm, sums);
}

template <class Layout = PlainLayout, class Share = SquareShare>
cudaError_t launch(const Gemm& gemm, cudaStream_t stream) {
  const auto chosen = gemm.aligned() ? kernel<true, Layout, Share, kResident>
                                     : kernel<false, Layout, Share, kResident>;
  return launch_tiles<kSide, kSide>(chosen, kThreads, gemm, stream);
}

}  // namespace vectorized
