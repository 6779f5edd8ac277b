"""The Gluon kernel's configs, for each kind of product."""

from dataclasses import replace

from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.hopper.gluon.traits import with_stream_k
from triton_gemm.kernels.resources import WGMMA_ROWS
from triton_gemm.kernels.scheduler import in_each_order

_NARROWEST_SWIZZLE = 32  # bytes, which a staged mask's last subtile must have
_NARROWEST_GATED = 32  # columns of an accumulator, which is stored as half as many

# Rows of (block_m, block_n, block_k, num_warps, num_stages). The producer's warp is not counted.
_COOPERATIVE_TILES = [
    (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 4),
    (192, 256, 64, 12, 3),
    (192, 192, 64, 12, 4),
    (192, 160, 64, 12, 4),
    (192, 144, 64, 12, 4),
    (192, 128, 64, 12, 5),
    (144, 192, 64, 12, 4),
    (128, 192, 64, 8, 4),
    (128, 128, 128, 8, 3),
    (128, 96, 64, 8, 7),
    (128, 80, 64, 8, 7),
    (128, 64, 128, 8, 4),
    (128, 32, 128, 4, 5),
    (96, 128, 64, 8, 7),
    (80, 128, 64, 8, 7),
    (64, 128, 128, 4, 4),
    (64, 96, 128, 4, 5),
    (64, 64, 128, 4, 6),
    (64, 32, 256, 4, 4),
    (64, 16, 256, 4, 5),
    (64, 16, 128, 4, 5),
    (32, 64, 256, 4, 4),
    (32, 64, 128, 4, 8),
    (16, 64, 256, 4, 4),
    (16, 64, 128, 4, 5),
]
# For one full wave of 16-bit tiles, where 128x256 would make two and 192x256 leave SMs idle.
_BETWEEN_TILES = [
    (256, 160, 64, 8, 3),
    (160, 256, 64, 8, 3),
    (144, 256, 64, 8, 3),
]
_PING_PONG_TILES = [
    (128, 192, 64, 8, 4),
    (128, 128, 64, 8, 5),
    (128, 64, 64, 8, 8),
    (64, 128, 64, 8, 8),
    (64, 64, 64, 8, 8),
]
# Tiles that win on few sizes, as (block_m, block_n, ping-pong) after any swap of the operands.
NICHES = {
    *((256, block_n, False) for block_n in (128, 144, 160)),
    *((192, block_n, False) for block_n in (128, 144, 160, 256)),
    *((128, block_n, False) for block_n in (32, 80, 96, 128, 192)),
    (64, 96, False),
    (128, 64, True),
    (64, 128, True),
}
_SPACE = with_stream_k(
    [
        *in_each_order("gluon", _COOPERATIVE_TILES),
        *(config.with_option("turns", 1) for config in in_each_order("gluon", _PING_PONG_TILES)),
    ]
)
_HALF_SPACE = _SPACE + in_each_order("gluon", _BETWEEN_TILES)
# A triangle of 128x128 tiles is often a few more than whole waves.
_TRIANGLE_TILES = [(128, 144, 64, 8, 5), (128, 160, 64, 8, 5), (128, 128, 64, 8, 6)]
# Stream-K over those few makes the square ping-pong tile far slower than the cost model expects.
_TRIANGLE_SPACE = [
    c
    for c in _HALF_SPACE + with_stream_k(in_each_order("gluon", _TRIANGLE_TILES))
    if not (c.ping_pong and c.option("stream") and c.block_m == c.block_n == 128)
]

# Sides are after any swap of the operands. A stage has as many bytes as with 16-bit tiles.
_TF32_TILES = [
    (128, 256, 32, 8, 4),
    (192, 192, 32, 12, 4),
    (128, 128, 64, 8, 3),
    (128, 64, 64, 8, 4),
    (64, 64, 64, 4, 6),
    (64, 16, 128, 4, 5),
]
_TF32_SPACE = with_stream_k(in_each_order("gluon", _TF32_TILES))
_TF32_SWAPPED_SPACE = with_stream_k(
    in_each_order("gluon", [(n, m, k, warps, stages) for m, n, k, warps, stages in _TF32_TILES])
)
_TF32_FEW_ROWS = [config for config in _TF32_SWAPPED_SPACE if config.block_m < WGMMA_ROWS]

# Each warp reads all of b's block, so wider and taller ones would ask too much of shared memory.
_FLOAT64_TILES = [
    (128, 128, 16, 8, 4),
    (128, 64, 32, 8, 4),
    (128, 32, 32, 8, 4),
    (64, 64, 32, 4, 5),
    (64, 32, 32, 4, 6),
    (64, 16, 64, 4, 5),
    (32, 128, 32, 8, 4),
    (16, 64, 64, 4, 5),
    (16, 64, 32, 4, 5),
]
_FLOAT64_SPACE = with_stream_k(in_each_order("gluon", _FLOAT64_TILES))

# A consumer holds its totals, and beside them one accumulator of up to 64x128.
_PROMOTING_TILES = [
    (128, 256, 128, 8, 4),
    (128, 192, 128, 8, 4),
    (192, 128, 128, 12, 5),
    (192, 128, 128, 12, 4),  # leaves room for the scales of blocks
    (128, 128, 128, 8, 6),
    (128, 128, 256, 8, 3),
    (128, 64, 256, 8, 4),
    (128, 32, 256, 8, 5),
    (64, 128, 256, 4, 4),
    (64, 64, 256, 4, 6),
    (64, 16, 256, 4, 5),
    (32, 128, 256, 8, 5),
    (16, 128, 256, 8, 5),
    (16, 64, 256, 4, 5),
]
_PROMOTING_SPACE = with_stream_k(in_each_order("gluon", _PROMOTING_TILES))

_BYTE_SPACE = [
    # A step has as many bytes as in 16 bits.
    *(replace(c, block_k=2 * c.block_k) for c in _SPACE if c.block_k <= 128),
    *with_stream_k(in_each_order("gluon", [(32, 128, 256, 8, 5), (16, 128, 256, 8, 5)])),
    *in_each_order("gluon", [(256, 64, 64, 8, 6)]),  # for a short K
]

# Few rows are not swapped: the weights' bytes set the time either way. In ping-pong,
# ptxas serialises the wgmma of a grouped loop.
_GROUPED_SPACE = [
    config
    for config in in_each_order("gluon", [*_COOPERATIVE_TILES, (64, 256, 64, 4, 5)])
    if config.block_m % WGMMA_ROWS == 0 and config.block_n >= WGMMA_ROWS
]


def space(problem: Problem) -> list[Config]:
    if problem.groups:
        return _GROUPED_SPACE
    if problem.arithmetic == "fp64":
        return _FLOAT64_SPACE
    if problem.has_block_scales:  # or an accumulator could span two blocks
        return [config for config in _PROMOTING_SPACE if config.block_n.bit_count() == 1]
    if problem.a.dtype.itemsize == 1:
        return _PROMOTING_SPACE if problem.promotes else _BYTE_SPACE
    if problem.precision != "tf32":
        configs = _TRIANGLE_SPACE if problem.symmetric else _HALF_SPACE
    elif problem.b.layout != "t":
        configs = _TF32_SWAPPED_SPACE
    else:
        configs = _TF32_SPACE + _TF32_FEW_ROWS * (problem.a.layout == "n")
    if problem.up:
        return [config for config in configs if config.block_n % _NARROWEST_GATED == 0]
    if any(x.form == "matrix" and x.dtype.itemsize == 1 for x in problem.inputs):
        side = "block_m" if problem.out.layout == "t" else "block_n"
        configs = [c for c in configs if getattr(c, side) % _NARROWEST_SWIZZLE == 0]
    if problem.has_unstaged_input:  # a subtile of it needs registers
        return [c for c in configs if not (c.ping_pong and c.block_n > 128)]
    return configs
