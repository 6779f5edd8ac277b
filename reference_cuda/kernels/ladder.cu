// The library's entry points, in the ladder's order.
#include "01_naive.cuh"
#include "02_coalesced.cuh"
#include "03_shared_tiles.cuh"
#include "04_register_tiles.cuh"
#include "05_vectorized.cuh"
#include "06_padded.cuh"
#include "07_swizzled.cuh"
#include "08_warp_tiles.cuh"
#include "09_pipeline.cuh"
#include "10_double_buffered.cuh"

EXPORT_SGEMM(naive, naive::launch)
EXPORT_SGEMM(coalesced, coalesced::launch)
EXPORT_SGEMM(shared_tiles, shared_tiles::launch)
EXPORT_SGEMM(register_tiles, register_tiles::launch)
EXPORT_SGEMM(vectorized, vectorized::launch)
EXPORT_SGEMM(padded, padded::launch)
EXPORT_SGEMM(swizzled, swizzled::launch)
EXPORT_SGEMM(warp_tiles, warp_tiles::launch)
EXPORT_SGEMM(pipeline_1, pipeline::launch<1>)
EXPORT_SGEMM(pipeline_2, pipeline::launch<2>)
EXPORT_SGEMM(pipeline_3, pipeline::launch<3>)
EXPORT_SGEMM(pipeline_4, pipeline::launch<4>)
EXPORT_SGEMM(double_buffered, double_buffered::launch)
