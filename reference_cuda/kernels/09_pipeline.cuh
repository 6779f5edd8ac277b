// Bottleneck removed: a block that idles while its next tiles come from global memory.
//
// memcpy_async (cp.async) copies to shared memory without passing through registers, and without
// blocking. With a ring of kStages buffers, kStages - 1 steps are on their way during the math.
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

// One thread's copies, step after step. A copy from past an edge is left out: what stays in its
// place reaches only results that are past the edge too, and never stored.
template <bool kAligned>
struct Copier {
  static constexpr int kARows = kThreads / 8;  // that one copy of each thread covers
  static constexpr int kBFloats = kAligned ? 4 : 1, kBRows = kThreads * kBFloats / kSide;

  const int a_row = threadIdx.x / 8, a_k = threadIdx.x % 8;
  const int b_k = threadIdx.x * kBFloats / kSide, b_col = threadIdx.x * kBFloats % kSide;
  Matrix a, b;  // from this thread's first element

  __device__ explicit Copier(const Gemm& gemm)
      : a(gemm.a.from(a_row, a_k)), b(gemm.b.from(b_k, b_col)) {}

  template <int kFloats>
  __device__ static void start_copy(float* to, const float* from, Pipeline& pipe) {
    constexpr int kBytes = kFloats * sizeof(float);
    cuda::memcpy_async(to, from, cuda::aligned_size_t<kBytes>(kBytes), pipe);
  }

  __device__ void start_step(Tiles& tiles, Pipeline& pipe) {
    const float* from = a.data;
#pragma unroll
    for (int row = 0; row < kSide; row += kARows, from += int64_t{kARows} * a.pitch) {
      float* to = &tiles.a[Layout::a(a_k, a_row + row)];
      if (row < a.rows) start_copy<1>(to, from, pipe);
      if (row < a.rows) start_copy<1>(to + Layout::a(8, 0), from + 8, pipe);
    }
    a.data += kDepth;
#pragma unroll
    for (int k = 0; k < kDepth; k += kBRows, b.data += int64_t{kBRows} * b.pitch) {
      if (b.cols > 0) start_copy<kBFloats>(&tiles.b[Layout::b(b_k + k, b_col)], b.data, pipe);
    }
  }
};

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
  Copier<kAligned> copier(gemm);
  auto start = [&](int step) {
    pipe.producer_acquire();
    if (step < steps) copier.start_step(ring[step % kStages], pipe);
    pipe.producer_commit();
  };
  for (int step = 1; step < kStages; ++step) start(step);

  vectorized::Sums sums = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    cuda::pipeline_consumer_wait_prior<kStages - 1>(pipe);  // this thread's copies have landed
    __syncthreads();                                        // and so have everyone's
    vectorized::multiply_tiles<Share>(sums, ring[step % kStages]);
    __syncthreads();  // nobody still reads the stage
    start(step + kStages);
  }
  vectorized::store_sums<kAligned, Share>(gemm, sums);
}

template <int kStages>
cudaError_t launch(const Gemm& gemm, cudaStream_t stream) {
  const auto chosen = gemm.aligned() ? kernel<true, kStages> : kernel<false, kStages>;
  return launch_tiles<kSide, kSide>(chosen, kThreads, gemm, stream, kStages * sizeof(Tiles));
}

}  // namespace pipeline
