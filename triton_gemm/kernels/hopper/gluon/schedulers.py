"""The tile schedulers: one for a batch of matrices, and one for each side that groups divide.

The first takes only a triangle of each matrix if `Schedule.order` is a `triangle.Triangle`.
"""

from dataclasses import dataclass, replace
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.core.problem import Problem
from triton_gemm.internals.triton_internals import FunctionTable
from triton_gemm.kernels import groups
from triton_gemm.kernels.addressing import unravel
from triton_gemm.kernels.hopper.edges import shift_inside
from triton_gemm.kernels.hopper.gluon import blocks
from triton_gemm.kernels.hopper.gluon.arguments import Schedule, Source, Tile, Work
from triton_gemm.kernels.hopper.gluon.blocks import compute_now
from triton_gemm.kernels.scheduler import tile_corner, wait_for_previous_kernel
from triton_gemm.kernels.stream_k import locate_unit


@dataclass(frozen=True, eq=False, repr=False)
class Scheduler(FunctionTable):
    """The producer and each consumer run their own copy, and must all get the same answers."""

    start: Any  # (warps) -> the state that it carries from unit to unit
    locate: Any  # (unit, state, schedule, traits) -> the new state, `Work`
    place: Any  # (work, schedule, traits) -> `Tile`
    source: Any  # (work, tile, step, traits) -> `Source`
    clip: Any  # (totals, out, tile, schedule, traits) -> the three as they are to be stored


@gluon.jit
def _no_state(warps: gl.constexpr) -> gl.tuple:
    return ()


@gluon.jit
def _locate(unit: gl.tensor, state: gl.tuple, schedule: Schedule, traits: gl.constexpr) -> gl.tuple:
    tile, split, first_step, last_step = locate_unit(unit, schedule.stream_k)
    return state, Work(tile, split, first_step, last_step, gl.to_tensor(1), ())


@gluon.jit
def _place(work: Work, schedule: Schedule, traits: gl.constexpr) -> Tile:
    height: gl.constexpr = traits.block_m // traits.row_products
    width: gl.constexpr = traits.block_n // traits.col_products
    number, row, col = tile_corner(work.tile, schedule.batch, schedule.order, height, width)
    row, col = shift_inside(work.tile, row, col, schedule.edges)
    # Without `now`, the compiler would sink the divisions to where they delay a load or a store.
    return Tile(unravel(number, schedule.batch), compute_now(row), compute_now(col), schedule.rows)


@gluon.jit
def _source(work: Work, tile: Tile, step: gl.tensor, traits: gl.constexpr) -> Source:
    return Source(tile, step, tile.matrix, step * traits.block_k)


@gluon.jit
def _unclipped(
    totals: gl.tuple, out: gl.tuple, tile: Tile, schedule: Schedule, traits: gl.constexpr
) -> gl.tuple:
    return totals, out, tile


@gluon.jit
def _first_window(warps: gl.constexpr) -> gl.tuple:
    """Each warp keeps its own window of groups, so none waits for another."""
    wait_for_previous_kernel(True)
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [warps], [0])
    return groups.first_window(gl.arange(0, groups.LANES, layout))


@gluon.jit
def _locate_in_group(
    unit: gl.tensor, window: gl.tuple, schedule: Schedule, traits: gl.constexpr
) -> gl.tuple:
    """A tile of zeros takes one step too, so that it goes through the pipeline like any other."""
    tile, split, first_step, _ = locate_unit(unit, schedule.stream_k)
    side: gl.constexpr = traits.grouped
    window, corner, span = groups.locate(
        tile, window, schedule.offsets, schedule.order, side, traits.block_m, traits.block_n
    )
    if side == "m":
        steps = gl.where(corner[0] < schedule.offsets.count, schedule.stream_k.steps, 1)
    else:
        steps = gl.maximum((span[1] - span[0] + (traits.block_k - 1)) // traits.block_k, 1)
    steps = compute_now(steps)  # or the assumption that it is positive is lost, and wgmma stalls
    exists = (corner[0] <= schedule.offsets.count).to(gl.int32)
    return window, Work(tile, split, first_step, steps, exists, (corner, span))


@gluon.jit
def _place_in_group(work: Work, schedule: Schedule, traits: gl.constexpr) -> Tile:
    corner, span = work.group
    end = span[1] if traits.grouped == "m" else schedule.rows
    return Tile((corner[0],), corner[1], corner[2], end)


@gluon.jit
def _source_in_group(work: Work, tile: Tile, step: gl.tensor, traits: gl.constexpr) -> Source:
    """The loads stop at the end of the group's range of K, and TMA fills the rest with zeros."""
    start, end = work.group[1]
    return Source(tile, step, *blocks.clip(start + step * traits.block_k, end))


@gluon.jit
def _clip_to_group(
    totals: gl.tuple, out: gl.tuple, tile: Tile, schedule: Schedule, traits: gl.constexpr
) -> gl.tuple:
    """Rows past the last offset are zeros, and the store leaves the next group's rows alone."""
    totals = [gl.where(tile.matrix[0] < schedule.offsets.count, each, 0.0) for each in totals]
    if traits.store.buffers:
        matrix, row = blocks.clip(tile.row, tile.end)
        return totals, out, Tile(matrix, row, tile.col, tile.end)
    else:
        return totals, (out[0], (tile.end, out[1][1]), out[2]), tile


_BATCHED = Scheduler(_no_state, _locate, _place, _source, _unclipped)
_GROUPED = replace(_BATCHED, start=_first_window, locate=_locate_in_group, place=_place_in_group)
_BY_GROUPED_SIDE = {
    "m": replace(_GROUPED, clip=_clip_to_group),
    "k": replace(_GROUPED, source=_source_in_group),
}


def scheduler_for(problem: Problem) -> Scheduler:
    return _BY_GROUPED_SIDE[problem.groups.side] if problem.groups else _BATCHED
