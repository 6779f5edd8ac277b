// What every rung shares: windows onto matrices, guarded accesses and the launch.
//
// A read past a matrix's edge gives zero and a write there is dropped, so the rungs need no edge
// cases of their own.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

// The part of a row-major matrix that lies below and to the right of some element.
struct Matrix {
  float* data;
  int pitch, rows, cols;

  __device__ float* at(int row, int col) const { return data + int64_t{row} * pitch + col; }
  __device__ bool has(int row, int col) const { return row < rows && col < cols; }
  __device__ Matrix from(int row, int col) const {
    return {at(row, col), pitch, rows - row, cols - col};
  }
  __device__ float load(int row, int col) const { return has(row, col) ? *at(row, col) : 0.0f; }

  // One 16-byte load where `kAligned` allows it: see `Gemm::aligned`.
  template <bool kAligned>
  __device__ float4 load4(int row, int col) const {
    if constexpr (kAligned) {
      return has(row, col) ? __ldg(reinterpret_cast<const float4*>(at(row, col))) : float4{};
    } else {
      return {load(row, col), load(row, col + 1), load(row, col + 2), load(row, col + 3)};
    }
  }
};

// c = alpha a b + beta c.
struct Gemm {
  Matrix a, b, c;
  float alpha, beta;

  // Whether each group of four in a row starts on 16 bytes, and is wholly inside or outside.
  bool aligned() const {
    auto rows_align = [](const Matrix& x) {
      return reinterpret_cast<uintptr_t>(x.data) % 16 == 0 && x.pitch % 4 == 0;
    };
    return rows_align(a) && rows_align(b) && rows_align(c);
  }

  // The same product, seen from the corner of this block's tile of c.
  template <int kRows, int kCols>
  __device__ Gemm for_block() const {
    const int tiles_across = (c.cols - 1) / kCols + 1;
    const int row = blockIdx.x / tiles_across * kRows, col = blockIdx.x % tiles_across * kCols;
    return {a.from(row, 0), b.from(0, col), c.from(row, col), alpha, beta};
  }

  // Only the first `depth` columns of a and rows of b.
  __device__ Gemm first(int depth) const {
    return {{a.data, a.pitch, a.rows, depth}, {b.data, b.pitch, depth, b.cols}, c, alpha, beta};
  }

  // Drop the first `depth` columns of a and rows of b.
  __device__ void advance(int depth) {
    a = a.from(0, depth);
    b = b.from(depth, 0);
  }

  // With beta 0, c is not read: it may hold NaN, and zero times NaN is NaN.
  __device__ void store(int row, int col, float sum) const {
    if (!c.has(row, col)) return;
    float* out = c.at(row, col);
    *out = beta == 0.0f ? alpha * sum : alpha * sum + beta * *out;
  }

  template <bool kAligned>
  __device__ void store4(int row, int col, const float* sums) const {
    if constexpr (kAligned) {
      if (!c.has(row, col)) return;
      float4* out = reinterpret_cast<float4*>(c.at(row, col));
      const float4 old = beta == 0.0f ? float4{} : *out;
      *out = {alpha * sums[0] + beta * old.x, alpha * sums[1] + beta * old.y,
              alpha * sums[2] + beta * old.z, alpha * sums[3] + beta * old.w};
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) store(row, col + i, sums[i]);
    }
  }
};

// Four floats on a 16-byte boundary, in one access.
__device__ inline void read4(float* to, const float* from) {
  const float4 four = *reinterpret_cast<const float4*>(from);
  to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
}
__device__ inline void write4(float* to, float4 four) { *reinterpret_cast<float4*>(to) = four; }

// sums += column x row: kRows + kCols operands feed kRows * kCols multiply-adds.
template <int kRows, int kCols>
__device__ void add_outer_product(float (&sums)[kRows][kCols], const float (&column)[kRows],
                                  const float (&row)[kCols]) {
#pragma unroll
  for (int j = 0; j < kCols; ++j) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) sums[i][j] += column[i] * row[j];
  }
}

// One block for each kRows x kCols tile of c. The grid is flat, as its y and z end at 65,535.
template <int kRows, int kCols>
cudaError_t launch_tiles(void (*kernel)(Gemm), dim3 threads, const Gemm& gemm, cudaStream_t stream,
                         int shared_bytes = 0) {
  if (gemm.c.rows == 0 || gemm.c.cols == 0) return cudaSuccess;
  const int64_t tiles = int64_t{(gemm.c.rows - 1) / kRows + 1} * ((gemm.c.cols - 1) / kCols + 1);
  if (tiles > INT32_MAX) return cudaErrorInvalidConfiguration;
  if (shared_bytes > 48 * 1024) {  // more than this must be asked for
    const cudaError_t error =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
    if (error != cudaSuccess) return error;
  }
  void* arguments[] = {const_cast<Gemm*>(&gemm)};
  return cudaLaunchKernel(kernel, dim3(tiles), threads, arguments, shared_bytes, stream);
}

// Defines the C function sgemm_NAME, which returns null or the launch's error.
#define EXPORT_SGEMM(NAME, ...)                                                                  \
  extern "C" const char* sgemm_##NAME(float* a, float* b, float* c, int m, int n, int k,         \
                                      float alpha, float beta, cudaStream_t stream) {            \
    const Gemm gemm{{a, k, m, k}, {b, n, k, n}, {c, n, m, n}, alpha, beta};                      \
    const cudaError_t error = __VA_ARGS__(gemm, stream);                                         \
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);                           \
  }
