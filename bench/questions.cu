// The experiments behind the questions in docs/internals/cuda-ladder.md. questions.py runs them.
#include <cuda/pipeline>

#include "08_warp_tiles.cuh"

static const char* last_error() {
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// Global to shared memory, with any lane reading any element and writing any other.
namespace copying {

constexpr int kWarps = 4, kSlots = 2, kSlotBytes = 4096, kRepeats = 64;

// Each warp takes runs of 32 elements. `lanes` holds each lane's source, then each one's target.
// `seen` gets what the first warp's first slot held at the end.
template <class Element, bool kAsync>
__global__ void kernel(const Element* source, int run_mask, const int* lanes, Element* seen) {
  __shared__ Element tiles[kWarps][kSlots][kSlotBytes / sizeof(Element)];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int from = lanes[lane], to = lanes[32 + lane];
  auto pipe = cuda::make_pipeline();
#pragma unroll 1
  for (int repeat = kRepeats - 1; repeat >= 0; --repeat) {
    const int first_run = ((repeat * gridDim.x + blockIdx.x) * kWarps + warp) * kSlots & run_mask;
    pipe.producer_acquire();
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const Element* element = source + (first_run + slot) * 32 + from;
      if constexpr (kAsync) {
        const cuda::aligned_size_t<sizeof(Element)> size(sizeof(Element));
        cuda::memcpy_async(&tiles[warp][slot][to], element, size, pipe);
      } else {
        tiles[warp][slot][to] = __ldg(element);
      }
    }
    pipe.producer_commit();
    cuda::pipeline_consumer_wait_prior<0>(pipe);
    __syncwarp();
  }
  if (blockIdx.x == 0 && warp == 0) seen[lane] = tiles[0][0][to];
}

template <class Element>
const char* launch(bool async, void* source, int run_mask, int* lanes, void* seen, int blocks,
                   cudaStream_t stream) {
  const auto chosen = async ? kernel<Element, true> : kernel<Element, false>;
  chosen<<<blocks, 32 * kWarps, 0, stream>>>(static_cast<Element*>(source), run_mask, lanes,
                                             static_cast<Element*>(seen));
  return last_error();
}

// Asks for kBytes with a promise of 16-byte alignment, and shows what arrived in 64 zeroed bytes.
// A size that is no multiple of 16 breaks that promise; both buffers are large enough anyway.
template <int kBytes>
__global__ void sized_kernel(const char* source, char* seen) {
  __shared__ alignas(16) char tile[64];
  for (char& byte : tile) byte = 0;
  __syncthreads();
  auto pipe = cuda::make_pipeline();
  pipe.producer_acquire();
  cuda::memcpy_async(tile, source, cuda::aligned_size_t<16>(kBytes), pipe);
  pipe.producer_commit();
  pipe.consumer_wait();
  for (int i = 0; i < 64; ++i) seen[i] = tile[i];
}

}  // namespace copying

extern "C" const char* copy_runs(int bytes, bool async, void* source, int run_mask, int* lanes,
                                 void* seen, int blocks, cudaStream_t stream) {
  const auto launch = bytes == 16 ? copying::launch<float4> : copying::launch<float>;
  return launch(async, source, run_mask, lanes, seen, blocks, stream);
}

extern "C" const char* copy_sized(int bytes, char* source, char* seen, cudaStream_t stream) {
  using copying::sized_kernel;
  const auto chosen = bytes == 4    ? sized_kernel<4>
                      : bytes == 16 ? sized_kernel<16>
                      : bytes == 24 ? sized_kernel<24>
                                    : sized_kernel<32>;
  chosen<<<1, 1, 0, stream>>>(source, seen);
  return last_error();
}

// Reading all of a buffer, where the lanes that cover one 128-byte segment stay together.
namespace segments {

constexpr int kLoads = 8;

// The buffer has 2^bits segments. Apart, a warp's segments lie in different halves or quarters of
// it; scattered, an odd multiplier also parts each warp from its neighbours.
template <class Element>
__global__ void kernel(const Element* source, int bits, bool apart, unsigned scatter, float* sums) {
  constexpr unsigned kLanes = 128 / sizeof(Element), kPerWarp = 32 / kLanes;
  const unsigned count = 1u << bits;
  float sum = 0.0f;
#pragma unroll
  for (int load = 0; load < kLoads; ++load) {
    const unsigned thread = (blockIdx.x * kLoads + load) * blockDim.x + threadIdx.x;
    unsigned segment = thread / kLanes & (count - 1);
    if (apart) segment = segment % kPerWarp * (count / kPerWarp) + segment / kPerWarp;
    segment = segment * scatter & (count - 1);
    const Element value = __ldcg(source + segment * kLanes + thread % kLanes);
    sum += value.x + value.y;
    if constexpr (sizeof(Element) == 16) sum += value.z + value.w;
  }
  if (sum != sum) *sums = sum;  // the compiler cannot know that no input is NaN
}

}  // namespace segments

extern "C" const char* read_segments(int bytes, void* source, int bits, bool apart,
                                     unsigned scatter, float* sums, int read_mib,
                                     cudaStream_t stream) {
  const int blocks = (int64_t{read_mib} << 20) / (256 * segments::kLoads * bytes);
  if (bytes == 16) {
    segments::kernel<<<blocks, 256, 0, stream>>>((float4*)source, bits, apart, scatter, sums);
  } else {
    segments::kernel<<<blocks, 256, 0, stream>>>((float2*)source, bits, apart, scatter, sums);
  }
  return last_error();
}

// Rung 5 with padded tiles, and no cap on its registers.
namespace padding {

using vectorized::kSide;

// kAPad floats after each k of a, and kBPad after every 32 columns of b.
template <int kTileDepth, int kAPad, int kBPad>
struct Layout {
  static constexpr int kDepth = kTileDepth, kBPitch = kSide + kSide / 32 * kBPad;
  static constexpr int kAFloats = kDepth * (kSide + kAPad), kBFloats = kDepth * kBPitch;
  __device__ static int a(int k, int row) { return k * (kSide + kAPad) + row; }
  __device__ static int b(int k, int col) { return k * kBPitch + col / 32 * kBPad + col; }
  // A pad may break the alignment, so the compiler is left to widen what it can.
  __device__ static void read_a(float* to, const float* from) {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = from[i];
  }
};

template <class Share, int kDepth, int kAPad, int kBPad>
cudaError_t launch(const Gemm& gemm, cudaStream_t stream) {
  const auto kernel = vectorized::kernel<true, Layout<kDepth, kAPad, kBPad>, Share, 0>;
  return launch_tiles<kSide, kSide>(kernel, vectorized::kThreads, gemm, stream);
}

}  // namespace padding

#define EXPORT_PADDING(NAME, SHARE, DEPTH, A, B) \
  EXPORT_SGEMM(NAME##_##DEPTH##_##A##_##B, padding::launch<SHARE, DEPTH, A, B>)
#define EXPORT_PADDINGS(NAME, SHARE, DEPTH) \
  EXPORT_PADDING(NAME, SHARE, DEPTH, 0, 0)  \
  EXPORT_PADDING(NAME, SHARE, DEPTH, 1, 0)  \
  EXPORT_PADDING(NAME, SHARE, DEPTH, 2, 0)  \
  EXPORT_PADDING(NAME, SHARE, DEPTH, 4, 0)  \
  EXPORT_PADDING(NAME, SHARE, DEPTH, 5, 0)  \
  EXPORT_PADDING(NAME, SHARE, DEPTH, 0, 4)  \
  EXPORT_PADDING(NAME, SHARE, DEPTH, 4, 4)

EXPORT_PADDINGS(thread, vectorized::SquareShare, 8)
EXPORT_PADDINGS(thread, vectorized::SquareShare, 16)
EXPORT_PADDINGS(warp, warp_tiles::Share, 8)
EXPORT_PADDINGS(warp, warp_tiles::Share, 16)
