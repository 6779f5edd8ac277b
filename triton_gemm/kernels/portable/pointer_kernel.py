"""The kernel that takes every problem: one tile a program, masked loads through pointers.

Triton turns the loads into a pipeline of `num_stages` asynchronous copies (cp.async) wherever it
can prove that a thread's access is at least 4 bytes wide. The launch tells it how wide.
"""

import triton
import triton.language as tl

from triton_gemm.kernels import embedding, groups, split_k, triangle
from triton_gemm.kernels.addressing import Strided, inside, pointers_to, unravel
from triton_gemm.kernels.arguments import labelled
from triton_gemm.kernels.arithmetic import multiply_add
from triton_gemm.kernels.epilogue import (
    EpilogueArguments,
    Place,
    run_by_blocks,
    run_epilogue,
    store,
    store_twice,
)
from triton_gemm.kernels.packed import load_weights
from triton_gemm.kernels.scales import apply_scale, load_scales, promote
from triton_gemm.kernels.scheduler import locate_tile, wait_for_previous_kernel
from triton_gemm.kernels.stream_k import StreamK, locate_unit


@triton.jit(repr=labelled("pointer_gemm"))
def pointer_gemm(
    a: Strided,
    b: Strided,
    up: Strided,
    out: Strided,
    epilogue_args: EpilogueArguments,
    scales: tl.tuple,
    offsets: tl.tuple,
    workspace: tl.tuple,
    batch: tl.tuple,
    first_tile: tl.tensor,
    order: tl.tuple,
    stream_k: StreamK,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    acc_per_thread: tl.constexpr,
    many_tiles: tl.constexpr,
    tf32: tl.constexpr,
    acc_type: tl.constexpr,
    scaling: tl.constexpr,
    packing: tl.constexpr,
    grouped: tl.constexpr,
    pdl: tl.constexpr,
    epilogue: tl.constexpr,
    label: tl.constexpr,
) -> None:
    """With `up`, the tile has two accumulators, and so half as many columns."""
    is_blockwise: tl.constexpr = scaling.applies == "each block"
    width: tl.constexpr = block_n if up is None else block_n // 2
    tile, first_step, last_step = first_tile + tl.program_id(0), 0, stream_k.steps
    if workspace is not None:
        tile, split, first_step, last_step = locate_unit(tile, stream_k)
    if many_tiles:  # 64-bit division is slow, so only where 32 bits cannot number the tiles
        tile, order = tile.to(tl.int64), [x.to(tl.int64) for x in order]
    m, a_k, b_k = a.sizes[0], a.sizes[1], b.sizes[0]
    start = tl.cast(first_step, tl.int64) * block_k
    if len(order) == triangle.FIELDS:
        matrix, tile_m, tile_n = triangle.locate_tile(tile, order, len(batch) > 0, block_m, width)
        row, col = tile_m.to(tl.int64) * block_m, tile_n.to(tl.int64) * width
    elif grouped == "":
        matrix, tile_m, tile_n = locate_tile(tile, order, len(batch) > 0)
        row, col = tile_m.to(tl.int64) * block_m, tile_n.to(tl.int64) * width
    else:
        wait_for_previous_kernel(pdl)
        window = groups.first_window(tl.arange(0, groups.LANES))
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

    wait_for_previous_kernel(pdl)
    if workspace is not None:
        slot = tile - stream_k.whole_tiles
    acc = tl.zeros((block_m, width), acc_type)
    up_acc = acc
    tl.assume(first_step < last_step)  # or ptxas may serialise wgmma
    for step in range(first_step, last_step):
        # Past K both blocks must read as zero: zero times a stray NaN would still be NaN.
        done = tl.cast(step, a_k.dtype) * block_k
        if len(a) > embedding.STRIDED_FIELDS:
            a_block = embedding.load(a, batch, matrix, rows, done + depth[None, :], "")
        else:
            a_block = tl.load(a_pointers, (rows < m) & (depth < a_k - done)[None, :], 0.0)
        if len(b) > embedding.STRIDED_FIELDS:
            b_block = embedding.load(b, batch, matrix, done + depth[:, None], cols, "")
        elif packing is None:
            b_block = _load(b_pointers, (b_k, b.sizes[1]), done, depth, cols)
        else:
            b_block = _unpack(b, col + tl.arange(0, width), step, packing)
        if scaling.promotes:
            zeros = tl.zeros(acc.shape, tl.int32 if a_block.dtype == tl.int8 else tl.float32)
            scale = _scale_of(scales, rows, cols, step, scaling) if is_blockwise else 1.0
            acc = promote(acc, multiply_add(a_block, b_block, zeros, tf32), scale)
        else:
            acc = multiply_add(a_block, b_block, acc, tf32)
        a_pointers += a_step
        b_pointers += b_step
        if up is not None:
            if packing is None:
                up_block = _load(up_pointers, up.sizes, done, depth, cols)
            else:
                up_block = _unpack(up, col + tl.arange(0, width), step, packing)
            up_acc = multiply_add(a_block, up_block, up_acc, tf32)
            up_pointers += tl.cast(up.strides[len(batch)], tl.int64) * block_k

    totals, is_last = (acc,) if up is None else (acc, up_acc), True
    if workspace is not None and slot >= 0:
        places = tl.arange(0, block_m)[:, None] * width + tl.arange(0, width)[None, :]
        saved_at = (places,) if up is None else (places, places + block_m * width)
        totals, is_last = split_k.fix_up(
            totals, saved_at, workspace, slot, split, stream_k.splits, acc_per_thread
        )
    if scaling.applies == "the total":
        totals = (apply_scale(totals[0], _scale_of(scales, rows, cols, 0, scaling)),)
    if grouped == "m":  # rows past the last offset are zeros
        totals, is_last = (tl.where(number < offsets.count, acc, 0.0),), rows < m
    if epilogue.is_by_blocks:
        run_by_blocks(totals[0], out, epilogue_args, epilogue, rows, col, is_last)
    elif len(order) == triangle.FIELDS:
        place = Place(unravel(matrix, batch), rows, cols, is_last)
        if row >= col + width:  # the masks are then uniform, and stores can be wide
            store_twice(totals, out, epilogue_args, epilogue, place, crosses_the_diagonal=False)
        else:
            store_twice(totals, out, epilogue_args, epilogue, place, crosses_the_diagonal=True)
    else:
        place = Place(unravel(matrix, batch), rows, cols, is_last)
        results = run_epilogue(totals, epilogue_args, epilogue, place)
        if epilogue.adds_to_out:
            results += tl.load(pointers_to(out, batch, matrix, rows, cols), inside(out, rows, cols))
        store(out, results, place)


@triton.jit
def _load(
    pointers: tl.tensor, sizes: tl.tuple, done: tl.tensor, depth: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    k, n = sizes
    return tl.load(pointers, (depth < k - done)[:, None] & (cols < n), 0.0)


@triton.jit
def _unpack(b: Strided, cols: tl.tensor, step: tl.tensor, packing: tl.constexpr) -> tl.tensor:
    return load_weights(b.pointer, cols, step, b.sizes[1], b.sizes[0], packing).T


@triton.jit
def _scale_of(
    scales: tl.tuple, rows: tl.tensor, cols: tl.tensor, block: tl.tensor, scaling: tl.constexpr
) -> tl.tensor:
    block = tl.cast(block, tl.int64)
    of_rows = load_scales(scales[0], rows, scaling.a_rows, block)
    return of_rows * load_scales(scales[1], cols, scaling.b_rows, block)
