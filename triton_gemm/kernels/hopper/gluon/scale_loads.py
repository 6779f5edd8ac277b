"""Brings the scales of 8-bit operands ahead of their use, so that a consumer waits for no memory.

Block scales come through the pipeline with their stage: L2 takes longer than a step to answer.
TMA would need them contiguous and aligned, so the producer's lanes copy them one by one (cp.async).
If rows share a scale, one number serves an accumulator, since none spans two blocks.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from triton_gemm.internals.triton_internals import async_load
from triton_gemm.kernels.hopper.gluon.arguments import Source, Tile
from triton_gemm.kernels.scales import BLOCK, apply_scale, load_scales, locate_scales


@gluon.jit
def allocate(traits: gl.constexpr) -> gl.tuple:
    """For each block of each stage: the scales of each consumer's rows, and each accumulator's."""
    if traits.scaling.applies == "each block":
        count: gl.constexpr = traits.stages * traits.block_k // BLOCK
        rows: gl.constexpr = traits.rows if traits.scaling.a_rows == 1 else 1
        cols: gl.constexpr = traits.widths[0] if traits.scaling.b_rows == 1 else 1
        plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        return (
            gl.allocate_shared_memory(gl.float32, [count * traits.cooperating, rows], plain),
            gl.allocate_shared_memory(gl.float32, [count * len(traits.widths), cols], plain),
        )
    else:
        return ()


@gluon.jit
def request(
    buffers: gl.tuple, scales: gl.tuple, source: Source, stage: gl.tensor,
    full: gl.shared_memory_descriptor, traits: gl.constexpr,
) -> None:  # fmt: skip
    """For the producer, before it arrives on `full`, which then waits for these copies too."""
    per_step: gl.constexpr = traits.block_k // BLOCK
    for part in gl.static_range(per_step):
        place, block = stage * per_step + part, source.step * per_step + part
        for i in gl.static_range(gl.constexpr(traits.cooperating)):
            buffer, row = buffers[0].index(place * traits.cooperating + i), i * traits.rows
            _request(buffer, scales[0], source.tile.row + row, traits.scaling.a_rows, block)
        for i in gl.static_range(len(traits.widths)):
            buffer, col = buffers[1].index(place * len(traits.widths) + i), i * traits.widths[0]
            _request(buffer, scales[1], source.tile.col + col, traits.scaling.b_rows, block)
    async_copy.mbarrier_arrive(full)


@gluon.jit
def of_block(
    buffers: gl.tuple, place: gl.tensor, consumer: gl.constexpr,
    i: gl.constexpr, like: gl.tensor, traits: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """The scale of each element of accumulator `i`. `place` counts the pipeline's blocks."""
    if len(buffers) > 0:
        rows = buffers[0].index(place * traits.cooperating + consumer)
        cols = buffers[1].index(place * len(traits.widths) + i)
        of_rows = rows.load(gl.SliceLayout(1, like.type.layout))
        return of_rows[:, None] * cols.load(gl.SliceLayout(0, like.type.layout))[None, :]
    else:
        return gl.full_like(like, 1.0, dtype=gl.float32)


@gluon.jit
def of_tile(scales: gl.tuple, tile: Tile, traits: gl.constexpr) -> gl.tuple:
    """Prefetch row and column scales for `apply`. In wgmma's layout each thread would hold a
    quarter of the columns' scales, so during the main loop they are spread over all threads."""
    spread: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    width: gl.constexpr = traits.widths[0]
    wgmma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])
    rows = tile.row
    if traits.scaling.a_rows == 1:
        rows += gl.arange(0, traits.rows, gl.SliceLayout(1, wgmma))
    found = (load_scales(scales[0], rows, 1, 0),)
    for i in gl.static_range(len(traits.widths)):
        cols = tile.col + i * traits.widths[0]
        if traits.scaling.b_rows == 1:
            cols += gl.arange(0, traits.widths[i], spread)
        found += (load_scales(scales[1], cols, 1, 0),)
    return found


@gluon.jit
def apply(
    accumulators: gl.tuple, prefetched: gl.tuple, scales: gl.tuple,
    tile: Tile, stages: gl.tensor, traits: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    results = ()
    for i in gl.static_range(len(accumulators)):
        acc, of_rows, of_cols = accumulators[i], prefetched[0], prefetched[1 + i]
        if traits.scaling.a_rows == 1:
            of_rows = gl.convert_layout(of_rows, gl.SliceLayout(1, acc.type.layout))[:, None]
        if traits.scaling.b_rows == 1:
            of_cols = gl.convert_layout(of_cols, gl.SliceLayout(0, acc.type.layout))[None, :]
        results += (apply_scale(acc, of_rows * of_cols),)
    return results


@gluon.jit
def _request(
    buffer: gl.shared_memory_descriptor, scales: gl.tuple,
    first: gl.tensor, sharing: gl.constexpr, block: gl.tensor,
) -> None:  # fmt: skip
    rows = first + gl.arange(0, buffer.shape[0], gl.BlockedLayout([1], [32], [1], [0]))
    async_load(buffer, *locate_scales(scales, rows, sharing, block))
