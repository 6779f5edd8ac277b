"""Brings the scales of 8-bit operands ahead of their use, so that a consumer waits for no memory.

Those of blocks come through the ring with their stage: L2 takes longer than a step to answer. TMA
would need them contiguous and aligned, so the loader's lanes copy them one by one (cp.async).
Lines that share a scale take one number: no accumulator lies across two blocks.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from triton_gemm.kernels import scaling

# Triton 3.8 renamed it.
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def allocate(design: gl.constexpr, scale: gl.constexpr) -> gl.tuple:
    """For each block of each stage: the scales of each consumer's rows, and each accumulator's."""
    if scale.applies == "each block":
        count: gl.constexpr = design.num_stages * design.block_k // scaling.BLOCK
        rows: gl.constexpr = design.rows if scale.a_lines == 1 else 1
        cols: gl.constexpr = design.widths[0] if scale.b_lines == 1 else 1
        plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        return (
            gl.allocate_shared_memory(gl.float32, [count * design.sharers, rows], plain),
            gl.allocate_shared_memory(gl.float32, [count * len(design.widths), cols], plain),
        )
    else:
        return ()


@gluon.jit
def request(
    buffers: gl.tuple,
    scales: gl.tuple,
    corner: gl.tuple,
    step: gl.tensor,
    stage: gl.tensor,
    full: gl.shared_memory_descriptor,
    design: gl.constexpr,
    scale: gl.constexpr,
) -> None:
    """For the loader, before it arrives on `full`, which then waits for these copies too."""
    per_step: gl.constexpr = design.block_k // scaling.BLOCK
    a_lines: gl.constexpr = scale.a_lines
    b_lines: gl.constexpr = scale.b_lines
    for part in gl.static_range(per_step):
        place, block = stage * per_step + part, step * per_step + part
        for i in gl.static_range(gl.constexpr(design.sharers)):
            buffer = buffers[0].index(place * design.sharers + i)
            _request(buffer, scales[0], corner[0] + i * design.rows, a_lines, block)
        for i in gl.static_range(len(design.widths)):
            buffer = buffers[1].index(place * len(design.widths) + i)
            _request(buffer, scales[1], corner[1] + i * design.widths[0], b_lines, block)
    async_copy.mbarrier_arrive(full)


@gluon.jit
def of_block(
    buffers: gl.tuple,
    place: gl.tensor,
    consumer: gl.constexpr,
    i: gl.constexpr,
    sums: gl.tensor,
    design: gl.constexpr,
) -> gl.tensor:
    """The factor for each of `sums`, which is accumulator `i`. `place` counts the ring's blocks."""
    if len(buffers) > 0:
        rows = buffers[0].index(place * design.sharers + consumer)
        cols = buffers[1].index(place * len(design.widths) + i)
        of_rows = rows.load(gl.SliceLayout(1, sums.type.layout))
        return of_rows[:, None] * cols.load(gl.SliceLayout(0, sums.type.layout))[None, :]
    else:
        return gl.full_like(sums, 1.0, dtype=gl.float32)


@gluon.jit
def of_tile(
    scales: gl.tuple, corner: gl.tuple, design: gl.constexpr, scale: gl.constexpr
) -> gl.tuple:
    """For `apply`. In wgmma's layout a thread would hold a quarter of the columns' scales, so
    they wait out the products spread over all threads."""
    found = ()
    if scale.applies == "the total":
        spread: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
        width: gl.constexpr = design.widths[0]
        wgmma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])
        rows = corner[0]
        if scale.a_lines == 1:
            rows += gl.arange(0, design.rows, gl.SliceLayout(1, wgmma))
        found += (scaling.load(scales[0], rows, 1, 0),)
        for i in gl.static_range(len(design.widths)):
            cols = corner[1] + i * design.widths[0]
            if scale.b_lines == 1:
                cols += gl.arange(0, design.widths[i], spread)
            found += (scaling.load(scales[1], cols, 1, 0),)
    return found


@gluon.jit
def apply(sums: gl.tuple, fetched: gl.tuple, scale: gl.constexpr) -> gl.tuple:
    results = ()
    for i in gl.static_range(len(sums)):
        of_rows, of_cols = fetched[0], fetched[1 + i]
        if scale.a_lines == 1:
            of_rows = gl.convert_layout(of_rows, gl.SliceLayout(1, sums[i].type.layout))[:, None]
        if scale.b_lines == 1:
            of_cols = gl.convert_layout(of_cols, gl.SliceLayout(0, sums[i].type.layout))[None, :]
        results += (scaling.scaled(sums[i], of_rows * of_cols),)
    return results


@gluon.jit
def _request(
    buffer: gl.shared_memory_descriptor,
    factors: gl.tuple,
    first: gl.tensor,
    sharing: gl.constexpr,
    block: gl.tensor,
) -> None:
    lines = first + gl.arange(0, buffer.shape[0], gl.BlockedLayout([1], [32], [1], [0]))
    pointers, inside = scaling.locate(factors, lines, sharing, block)
    _copy(buffer, pointers, inside)
