"""The warp-specialised main loop: one warp loads, and up to three warpgroups multiply.

The loader fills a ring of stages by TMA. No barrier joins the roles, so it runs ahead into the
next tile while this one is stored.

Triton's tensors have power-of-two sides, so other tiles are put together from pieces: rows come
from the number of consumers, and columns from a wide accumulator and a narrow one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from triton_gemm.kernels import groups, names, split_k
from triton_gemm.kernels.addressing import unravel
from triton_gemm.kernels.hopper.edges import move_inside
from triton_gemm.kernels.hopper.gluon import (
    blocks,
    mainloop,
    mainloop_fp64,
    prefetch,
    stores,
)
from triton_gemm.kernels.hopper.gluon.pipeline import Ring, allocate, landing, wait_until_empty
from triton_gemm.kernels.hopper.split_fp32.split import INEXACT, first_plane
from triton_gemm.kernels.scheduler import await_previous_kernel, tile_corner
from triton_gemm.kernels.stream_k import first_job, locate_job, next_job


@gluon.jit(repr=names.labelled("gluon_gemm"))
def gluon_gemm(
    a: tma.tensor_descriptor,
    a_up: tma.tensor_descriptor,
    b_wide: tma.tensor_descriptor,
    b_narrow: tma.tensor_descriptor,
    up_wide: tma.tensor_descriptor,
    up_narrow: tma.tensor_descriptor,
    out_wide: tma.tensor_descriptor,
    out_narrow: tma.tensor_descriptor,
    out_strided: gl.tuple,
    kept_wide: tma.tensor_descriptor,
    kept_narrow: tma.tensor_descriptor,
    kept_up_wide: tma.tensor_descriptor,
    kept_up_narrow: tma.tensor_descriptor,
    staged_wide: tma.tensor_descriptor,
    staged_narrow: tma.tensor_descriptor,
    terms: gl.tuple,
    scales: gl.tuple,
    offsets: gl.tuple,
    scratch: gl.tuple,
    planes: gl.tuple,
    batch: gl.tuple,
    order: gl.tuple,
    edges: gl.tuple,
    shares: gl.tuple,
    first_tile: gl.tensor,
    design: gl.constexpr,
    recipe: gl.constexpr,
    scale: gl.constexpr,
    label: gl.constexpr,
) -> None:
    """For split float32, `planes` has each tile's route, and the notes on a's and b's lines."""
    left, right = _present(a, a_up), (_present(b_wide, up_wide),)
    if b_narrow is not None:
        right += (_present(b_narrow, up_narrow),)
    ring = allocate(left, right, design, scale)
    tiling = (batch, order, edges)
    work = (tiling, shares, first_tile, () if planes is None else planes, offsets, scales)
    out = out_strided if out_wide is None else _present(out_wide, out_narrow)
    kept = () if kept_wide is None else (_present(kept_wide, kept_narrow),)
    if kept_up_wide is not None:
        kept += (_present(kept_up_wide, kept_up_narrow),)
    # `terms` goes by itself. Stored in a tuple, its constant strides would become run-time values.
    ends = (out, kept, _present(staged_wide, staged_narrow))
    # The first role runs on the launch's own warps, with the registers that the others leave.
    if design.consumers == 1:
        gl.warp_specialize(
            [
                (_consume, (ring, work, ends, terms, scratch, design, recipe, scale, 0)),
                (_load, (ring, work, left, right, design, scale)),
            ],
            [1],
            [design.loader_registers],
        )
    elif design.consumers == 2:
        gl.warp_specialize(
            [
                (_consume, (ring, work, ends, terms, scratch, design, recipe, scale, 0)),
                (_consume, (ring, work, ends, terms, scratch, design, recipe, scale, 1)),
                (_load, (ring, work, left, right, design, scale)),
            ],
            [4, 1],
            [design.registers, design.loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, work, ends, terms, scratch, design, recipe, scale, 0)),
                (_consume, (ring, work, ends, terms, scratch, design, recipe, scale, 1)),
                (_consume, (ring, work, ends, terms, scratch, design, recipe, scale, 2)),
                (_load, (ring, work, left, right, design, scale)),
            ],
            [4, 4, 1],
            [design.registers, design.registers, design.loader_registers],
        )


@gluon.jit
def _present(first: tma.tensor_descriptor, second: tma.tensor_descriptor) -> gl.tuple:
    """Those that are not None. A launch cannot pass descriptors in a tuple."""
    if first is None:
        return ()
    elif second is None:
        return (first,)
    else:
        return first, second


@gluon.jit
def _load(
    ring: Ring, work: gl.tuple, a: gl.tuple, b: gl.tuple, design: gl.constexpr, scale: gl.constexpr
) -> None:
    tiling, shares, first_tile, planes, _, scales = work
    job, position, window = first_job(shares, first_tile), 0, _first_window(1, design)
    while job < shares.jobs:
        tile, _part, first_step, last_step = locate_job(job, shares)
        if design.grouped == "":
            matrix, row, col = _corner(tile, tiling, design)
        else:
            window, corner, span, last_step, stages = _in_group(tile, window, work, design)
            matrix, row, col = corner
        # TMA is slower at zeros than at data. So where the tile could not move, a consumer whose
        # rows are all past the edge gets the last real block again, and its store drops the result.
        end = span[1] if design.grouped == "m" else blocks.rows(a[0], design.a_transposed)
        last_row = row + (end - 1 - row) // design.out_rows * design.out_rows
        await_previous_kernel(True)
        if design.grouped == "":
            stages = _stages_per_step(planes, tile)
        gl.assume(first_step < last_step)
        for step in range(first_step, last_step):
            for plane in range(stages):
                a_matrix, b_matrix = matrix, matrix
                if len(planes) > 0:
                    a_matrix = (first_plane(stages) + stages - 1 - plane,) + matrix  # noqa: RUF005
                    b_matrix = (first_plane(stages) + plane,) + matrix  # noqa: RUF005
                stage = wait_until_empty(ring, position, design)
                full, depth = ring.full.index(stage), step * design.block_k
                if design.grouped == "k":
                    a_matrix, depth = blocks.clip(span[0] + depth, span[1])
                    b_matrix = a_matrix
                if scale.applies == "each block":
                    scales.request(
                        ring.scales, scales, (row, col), step, stage, full, design, scale
                    )
                mbarrier.expect(full, design.stage_bytes)
                for i in gl.static_range(gl.constexpr(design.sharers)):
                    block = ring.a.index(stage * design.sharers + i)
                    at = (gl.minimum(row + i * design.out_rows, last_row), depth)
                    blocks.load(a, a_matrix, at, design.a_transposed, full, block)
                for i in gl.static_range(len(b)):
                    block = ring.b[i].index(stage)
                    at = (depth, col + i * (design.widths[0] // design.col_ways))
                    blocks.load(b[i], b_matrix, at, design.b_transposed, full, block)
                position += 1
        job = next_job(job, shares, first_tile)


@gluon.jit
def _consume(
    ring: Ring,
    work: gl.tuple,
    ends: gl.tuple,
    terms: gl.tuple,
    scratch: gl.tuple,
    design: gl.constexpr,
    recipe: gl.constexpr,
    scale: gl.constexpr,
    consumer: gl.constexpr,
) -> None:
    tiling, shares, first_tile, planes, offsets, scales = work
    share: gl.constexpr = consumer % design.sharers
    out, kept, staged = ends
    buffers, staging = stores.allocate(out, design), (staged, landing(ring, consumer, design))
    job, position, count, tiles_stored = first_job(shares, first_tile), 0, 0, 0
    window = _first_window(4, design)
    while job < shares.jobs:
        tile, part, first_step, last_step = locate_job(job, shares)
        if design.grouped == "":
            stages = _stages_per_step(planes, tile)
        else:
            window, corner, span, last_step, stages = _in_group(tile, window, work, design)
        steps = last_step - first_step
        if stages > 0 and (not design.turns or count % 2 == consumer):
            matrix, row, col = _corner(tile, tiling, design) if design.grouped == "" else corner
            mine = (matrix, row + share * design.out_rows, col)
            slot = (tile - shares.whole_tiles) * design.sharers + share
            await_previous_kernel(True)
            biases = prefetch.first_biases(terms, mine, design, recipe)
            fetched = scales.of_tile(scales, mine[1:], design, scale)
            if design.staged != "" and slot < 0:
                prefetch.request_first(staging, buffers, mine, design)

            if len(planes) > 0:
                route = gl.load(planes[0] + tile)
                sums = mainloop.multiply_planes(ring, position, steps, route, design, consumer)
            elif design.sums_type == gl.float64:
                sums = mainloop_fp64.multiply(ring, position, steps, design, consumer)
            elif scale.promotes:
                sums = mainloop.multiply_promoting(ring, position, steps, design, consumer)
            else:
                sums = mainloop.multiply(ring, position, steps, count, design, consumer)

            is_last = True
            if scratch is not None and slot >= 0:
                sums, is_last = _combine(sums, scratch, slot, part, shares.parts, design)
                if design.staged != "" and is_last:  # only now is the tile known to be ours
                    prefetch.request_first(staging, buffers, mine, design)
            if is_last:
                totals, target, place = sums, out, mine
                if len(planes) > 0:
                    totals = mainloop.unscale(sums[0], planes[1:], stages, matrix, mine[1:])
                elif scale.applies == "the total":
                    totals = scales.apply(sums, fetched, scale)
                elif design.grouped == "m":  # rows past the last offset are zeros
                    totals = [gl.where(matrix[0] < offsets.count, each, 0.0) for each in sums]
                    target, place = stores.up_to_row(span[1], out, mine, design)
                sink = (target, kept, buffers, terms, staging)
                stores.store(totals, place, sink, biases, tiles_stored, design, recipe)
                tiles_stored += 1
        position += steps * stages
        count += 1
        job = next_job(job, shares, first_tile)
    stores.finish(buffers)


@gluon.jit
def _stages_per_step(planes: gl.tuple, tile: gl.tensor) -> gl.tensor:
    """One, or the tile's route, which is its number of planes: 0 if the guard has computed it."""
    if len(planes) > 0:
        await_previous_kernel(True)
        return gl.load(planes[0] + tile) % INEXACT
    else:
        return 1


@gluon.jit
def _first_window(warps: gl.constexpr, design: gl.constexpr) -> gl.tuple:
    """Each warp has a copy of its own, so none waits for another."""
    if design.grouped == "":
        return ()
    else:
        await_previous_kernel(True)
        layout: gl.constexpr = gl.BlockedLayout([1], [32], [warps], [0])
        return groups.first_window(gl.arange(0, groups.LANES, layout))


@gluon.jit
def _in_group(tile: gl.tensor, window: gl.tuple, work: gl.tuple, design: gl.constexpr) -> gl.tuple:
    """`groups.locate`, then the tile's steps, and its stages for each: 0 if there is no such tile.

    Zeros take one step too, so that both roles go round the ring as for any tile.
    """
    tiling, shares, _, _, offsets, _ = work
    _, order, _ = tiling
    side: gl.constexpr = design.grouped
    block_m: gl.constexpr = design.block_m
    block_n: gl.constexpr = design.block_n
    window, corner, span = groups.locate(tile, window, offsets, order, side, block_m, block_n)
    group, row, col = corner
    if side == "m":
        steps = gl.where(group < offsets.count, shares.steps, 1)
    else:
        steps = gl.maximum((span[1] - span[0] + (design.block_k - 1)) // design.block_k, 1)
    steps = mainloop.now(steps)  # or the assumption that it is positive is lost, and wgmma stalls
    return window, ((group,), row, col), span, steps, (group <= offsets.count).to(gl.int32)


@gluon.jit
def _corner(
    tile: gl.tensor, tiling: gl.tuple, design: gl.constexpr
) -> tuple[gl.tuple, gl.tensor, gl.tensor]:
    """The tile's index in each batch dimension, and its first row and column."""
    batch, order, edges = tiling
    height: gl.constexpr = design.block_m // design.row_ways
    width: gl.constexpr = design.block_n // design.col_ways
    number, row, col = tile_corner(tile, batch, order, height, width)
    row, col = move_inside(tile, row, col, edges)
    # Put off, the divisions would delay a load or a store.
    return unravel(number, batch), mainloop.now(row), mainloop.now(col)


@gluon.jit
def _combine(
    sums: gl.tuple,
    scratch: gl.tuple,
    slot: gl.tensor,
    part: gl.tensor,
    parts: gl.tensor,
    design: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor]:
    """`partials.combine`, with the sums in the order of their registers for 16-byte accesses."""
    flat, offsets = (), ()
    for i in gl.static_range(len(sums)):
        # In each 16x8 block a thread holds two neighbours, and the two that lie 8 rows below.
        split = sums[i].reshape(design.rows // 16, 2, 8, design.widths[i] // 8, 4, 2)
        flat += (split.permute(0, 3, 2, 4, 1, 5).reshape(sums[i].numel),)
        offsets += (i * sums[0].numel + gl.arange(0, sums[i].numel, flat[i].type.layout),)
    flat, is_last = split_k.combine(flat, offsets, scratch, slot, part, parts, design.sum_registers)
    totals = ()
    for i in gl.static_range(len(sums)):
        split = flat[i].reshape(design.rows // 16, design.widths[i] // 8, 8, 4, 2, 2)
        total = split.permute(0, 4, 2, 1, 3, 5).reshape(sums[i].shape)
        totals += (gl.convert_layout(total, sums[i].type.layout, assert_trivial=True),)
    return totals, is_last
