// Bottleneck removed: a block that idles while its next tiles come from global memory.
//
// memcpy_async (cp.async) copies to shared memory without passing through registers, and without
// blocking. With a ring of kStages buffers, kStages - 1 tiles are on their way during the math.
#pragma once

#include <cuda/pipeline>

#include "08_warp_tiles.cuh"

namespace pipeline {

using vectorized::kResident, vectorized::kSide, vectorized::kThreads;
using warp_tiles::Share;
using Pipeline = cuda::pipeline<cuda::thread_scope_thread>;

// A copy cannot transpose, so a moves one float at a time. A warp takes 4 rows at 8 values of k:
// whole sectors on one side and, with 4 floats after each k, 32 banks on the other.
struct Layout : vectorized::PlainLayout {
  static constexpr int kAFloats = kDepth * (kSide + 4);
  __device__ static int a(int k, int row) { return k * (kSide + 4) + row; }
};
using Tiles = vectorized::Tiles<Layout>;
constexpr int kDepth = Layout::kDepth;

// A copy from past an edge is left out. What stays in its place reaches only results that are
// past the edge too, and never stored.
template <int kFloats>
__device__ void start_copy(float* to, const Matrix& from, int row, int col, Pipeline& pipe) {
  constexpr int kBytes = kFloats * sizeof(float);
  const float* source = from.at(row, col);
  if (from.has(row, col)) cuda::memcpy_async(to, source, cuda::aligned_size_t<kBytes>(kBytes), pipe);
}

template <bool kAligned>
__device__ void start_tiles(Tiles& tiles, const Gemm& step, Pipeline& pipe) {
  const int a_row = threadIdx.x / 8, a_k = threadIdx.x % 8;
  const Matrix a = step.a.from(a_row, a_k);
#pragma unroll
  for (int row = 0; row < kSide; row += kThreads / 8) {
#pragma unroll
    for (int k = 0; k < kDepth; k += 8) {
      start_copy<1>(&tiles.a[Layout::a(a_k + k, a_row + row)], a, row, k, pipe);
    }
  }
  constexpr int kFloats = kAligned ? 4 : 1;
  const int b_k = threadIdx.x * kFloats / kSide, b_col = threadIdx.x * kFloats % kSide;
  const Matrix b = step.b.from(b_k, b_col);
#pragma unroll
  for (int k = 0; k < kDepth; k += kThreads * kFloats / kSide) {
    start_copy<kFloats>(&tiles.b[Layout::b(b_k + k, b_col)], b, k, 0, pipe);
  }
}

template <bool kAligned, int kStages>
__global__ void __launch_bounds__(kThreads, kResident) kernel(Gemm whole) {
  extern __shared__ Tiles ring[];
  Pipeline pipe = cuda::make_pipeline();
  Gemm gemm = whole.for_block<kSide, kSide>();

  // The step that may be short does need zeros, so it goes first, by ordinary loads.
  const int first_depth = (gemm.a.cols - 1) % kDepth + 1;
  pipe.producer_acquire();
  vectorized::copy_tiles<kAligned>(ring[0], gemm.first(first_depth));
  pipe.producer_commit();
  gemm.advance(first_depth);
  const int steps = 1 + gemm.a.cols / kDepth;

  // Past the last step a stage is committed empty, so that the count of stages in flight holds.
  auto start_stage = [&](int stage) {
    pipe.producer_acquire();
    if (gemm.a.cols > 0) {
      start_tiles<kAligned>(ring[stage], gemm.first(kDepth), pipe);
      gemm.advance(kDepth);
    }
    pipe.producer_commit();
  };
  for (int stage = 1; stage < kStages; ++stage) start_stage(stage);

  vectorized::Sums sums = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    cuda::pipeline_consumer_wait_prior<kStages - 1>(pipe);  // this thread's copies have landed
    __syncthreads();                                        // and so have everyone's
    vectorized::multiply_tiles<Share>(sums, ring[step % kStages]);
    __syncthreads();  // nobody still reads the stage
    start_stage(step % kStages);
  }
  vectorized::store_sums<kAligned, Share>(gemm, sums);
}

template <int kStages>
cudaError_t launch(const Gemm& gemm, cudaStream_t stream) {
  const auto chosen = gemm.aligned() ? kernel<true, kStages> : kernel<false, kStages>;
  return launch_tiles<kSide, kSide>(chosen, kThreads, gemm, stream, kStages * sizeof(Tiles));
}

}  // namespace pipeline
