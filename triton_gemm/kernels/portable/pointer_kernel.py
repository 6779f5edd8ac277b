"""The kernel that takes every problem: one tile a program, masked loads through pointers.

Triton turns the loads into a ring of `num_stages` asynchronous copies (cp.async) wherever it
can prove that a thread's access is at least 4 bytes wide. The launch tells it how wide.
"""

import triton
import triton.language as tl

from triton_gemm.kernels import epilogue, groups, names, scaling, split_k
from triton_gemm.kernels.addressing import Strided, inside, pointers_to, unravel
from triton_gemm.kernels.arithmetic import multiply_add, round_to
from triton_gemm.kernels.scheduler import await_previous_kernel, locate_tile
from triton_gemm.kernels.stream_k import Shares, locate_job


@triton.jit(repr=names.labelled("pointer_gemm"))
def pointer_gemm(
    a: Strided,
    b: Strided,
    up: Strided,
    out: Strided,
    terms: epilogue.Terms,
    scales: tl.tuple,
    offsets: tl.tuple,
    scratch: tl.tuple,
    batch: tl.tuple,
    first_tile: tl.tensor,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    group: tl.tensor,
    shares: Shares,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    sums_per_thread: tl.constexpr,
    many_tiles: tl.constexpr,
    tf32: tl.constexpr,
    sums_type: tl.constexpr,
    scale: tl.constexpr,
    grouped: tl.constexpr,
    starts_early: tl.constexpr,
    recipe: tl.constexpr,
    label: tl.constexpr,
) -> None:
    """With `up`, the tile has two sums for each result, and so half as many columns."""
    is_blockwise: tl.constexpr = scale.applies == "each block"
    width: tl.constexpr = block_n if up is None else block_n // 2
    tile, first_step, last_step = first_tile + tl.program_id(0), 0, shares.steps
    if scratch is not None:
        tile, part, first_step, last_step = locate_job(tile, shares)
    if many_tiles:  # 64-bit division is slow, so only where 32 bits cannot number the tiles
        tile, tiles_m, tiles_n = tile.to(tl.int64), tiles_m.to(tl.int64), tiles_n.to(tl.int64)
    m, a_k, b_k = a.sizes[0], a.sizes[1], b.sizes[0]
    start = tl.cast(first_step, tl.int64) * block_k
    if grouped == "":
        matrix, tile_m, tile_n = locate_tile(tile, tiles_m, tiles_n, group, len(batch) > 0)
        row, col = tile_m.to(tl.int64) * block_m, tile_n.to(tl.int64) * width
    else:
        await_previous_kernel(starts_early)
        window, order = groups.first_window(tl.arange(0, groups.LANES)), (tiles_m, tiles_n, group)
        _, corner, span = groups.locate(tile, window, offsets, order, grouped, block_m, width)
        number, row, col = corner
        if number > offsets.count:  # the grid allows for the worst offsets
            return
        matrix = tl.minimum(number, offsets.count - 1)
        if grouped == "m":
            m, last_step = span[1], tl.where(number < offsets.count, last_step, 1)
        else:
            start, a_k, b_k = span[0].to(tl.int64), span[1] - span[0], span[1] - span[0]
            last_step = tl.maximum(tl.cdiv(a_k, block_k), 1)
    rows = row + tl.arange(0, block_m)[:, None]
    cols = col + tl.arange(0, width)[None, :]
    depth = tl.arange(0, block_k)

    a_pointers = pointers_to(a, batch, matrix, rows, start + depth[None, :])
    b_pointers = pointers_to(b, batch, matrix, start + depth[:, None], cols)
    a_step = tl.cast(a.strides[len(batch) + 1], tl.int64) * block_k
    b_step = tl.cast(b.strides[len(batch)], tl.int64) * block_k
    if up is not None:
        up_pointers = pointers_to(up, batch, matrix, start + depth[:, None], cols)

    await_previous_kernel(starts_early)
    if scratch is not None:
        slot = tile - shares.whole_tiles
    sums = tl.zeros((block_m, width), sums_type)
    up_sums = sums
    tl.assume(first_step < last_step)  # or ptxas may serialise wgmma
    for step in range(first_step, last_step):
        # Past K both blocks must read as zero: zero times a stray NaN would still be NaN.
        done = tl.cast(step, a_k.dtype) * block_k
        a_block = tl.load(a_pointers, (rows < m) & (depth < a_k - done)[None, :], 0.0)
        b_block = _load(b_pointers, (b_k, b.sizes[1]), done, depth, cols)
        if scale.promotes:
            zeros = tl.zeros(sums.shape, tl.int32 if a_block.dtype == tl.int8 else tl.float32)
            factor = _factor(scales, rows, cols, step, scale) if is_blockwise else 1.0
            sums = scaling.promoted(sums, multiply_add(a_block, b_block, zeros, tf32), factor)
        else:
            sums = multiply_add(a_block, b_block, sums, tf32)
        a_pointers += a_step
        b_pointers += b_step
        if up is not None:
            up_sums = multiply_add(
                a_block, _load(up_pointers, up.sizes, done, depth, cols), up_sums, tf32
            )
            up_pointers += tl.cast(up.strides[len(batch)], tl.int64) * block_k

    totals, is_last = (sums,) if up is None else (sums, up_sums), True
    if scratch is not None and slot >= 0:
        places = tl.arange(0, block_m)[:, None] * width + tl.arange(0, width)[None, :]
        saved_at = (places,) if up is None else (places, places + block_m * width)
        totals, is_last = split_k.combine(
            totals, saved_at, scratch, slot, part, shares.parts, sums_per_thread
        )
    if scale.applies == "the total":
        totals = (scaling.scaled(totals[0], _factor(scales, rows, cols, 0, scale)),)
    if grouped == "m":  # rows past the last offset are zeros
        totals, is_last = (tl.where(number < offsets.count, sums, 0.0),), rows < m
    results = epilogue.finish(totals, terms, recipe, (unravel(matrix, batch), rows, cols, is_last))
    results = round_to(results, out.pointer.dtype.element_ty)
    tl.store(
        pointers_to(out, batch, matrix, rows, cols), results, inside(out, rows, cols) & is_last
    )


@triton.jit
def _load(
    pointers: tl.tensor, sizes: tl.tuple, done: tl.tensor, depth: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    k, n = sizes
    return tl.load(pointers, (depth < k - done)[:, None] & (cols < n), 0.0)


@triton.jit
def _factor(
    scales: tl.tuple, rows: tl.tensor, cols: tl.tensor, block: tl.tensor, scale: tl.constexpr
) -> tl.tensor:
    block = tl.cast(block, tl.int64)
    of_rows = scaling.load(scales[0], rows, tl.constexpr(scale.a_lines), block)
    return of_rows * scaling.load(scales[1], cols, tl.constexpr(scale.b_lines), block)
