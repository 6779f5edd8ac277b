"""Finds a grouped product's tiles on the device, from offsets that the host never reads.

A group has as many rows of tiles as its size needs, so a tile's group follows from a running sum.
A warp keeps that sum for a window of groups, a lane for each, and moves the window on as its
program's tile numbers rise.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_gemm.core.problem import Problem
from triton_gemm.kernels.launch import Argument, Pointer
from triton_gemm.kernels.scheduler import locate_tile

LANES = tl.constexpr(32)
_NONE = tl.constexpr(2**31 - 1)


class Offsets(NamedTuple):
    pointer: Any
    stride: Any
    count: Any
    limit: Any  # the size of the side that they divide, M or K


def argument(problem: Problem) -> Argument:
    """A kernel's `offsets`, or () if there are no groups."""
    if (groups := problem.groups) is None:
        return ()
    pointer = Pointer("offs", groups.dtype, aligned=False)
    return Offsets(pointer, groups.stride, problem.matrices, getattr(problem, groups.side))


@triton.jit
def first_window(lanes: tl.tensor) -> tl.tuple:
    """An empty window. A lane has a group's number, start, end, and first and end row of tiles."""
    return lanes - LANES, lanes * 0, lanes * 0, lanes * 0, lanes * 0


@triton.jit
def locate(
    tile: tl.tensor,
    window: tl.tuple,
    offsets: Offsets,
    order: tl.tuple,
    side: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tuple]:
    """The new window, the tile's (group, first row, first column), and its group's (start, end).

    Group `count` holds the rows past the last offset, and a larger one means that there is no
    such tile. `tile` must not fall from call to call.
    """
    tiles_m, tiles_n, group_m = order
    tile_row = tile // tiles_n
    numbers, starts, ends, firsts, lasts = window
    while (tl.max(lasts, 0) <= tile_row) & (tl.max(numbers, 0) < offsets[2]):
        numbers += LANES
        least = tl.max(ends, 0)
        starts, ends = _ends(offsets, numbers - 1, least), _ends(offsets, numbers, least)
        if side == "m":
            heights = (ends - starts + (block_m - 1)) // block_m
        else:
            heights = tl.where(numbers < offsets[2], tiles_m, 0)
        lasts = tl.max(lasts, 0) + tl.cumsum(heights, 0)
        firsts = lasts - heights

    # All five rise from lane to lane, so a masked minimum picks the group that holds this tile.
    reaches = lasts > tile_row
    group, start, end = _least(numbers, reaches), _least(starts, reaches), _least(ends, reaches)
    first, last = _least(firsts, reaches), _least(lasts, reaches)
    row, col = 0, 0
    if group != _NONE:
        within = (last - first, tiles_n, group_m)
        _, tile_m, tile_n = locate_tile(tile - first * tiles_n, within, False)
        row, col = tile_m * block_m + (start if side == "m" else 0), tile_n * block_n
    return (numbers, starts, ends, firsts, lasts), (group, row, col), (start, end)


@triton.jit
def _ends(offsets: Offsets, numbers: tl.tensor, least: tl.tensor) -> tl.tensor:
    """The groups' ends, clamped so that even bad offsets never decrease or pass the limit."""
    pointer, stride, count, limit = offsets
    given = tl.load(pointer + numbers.to(tl.int64) * stride, (numbers >= 0) & (numbers < count), 0)
    given = tl.where(numbers < count, tl.minimum(tl.maximum(given, least), limit), limit)
    return tl.associative_scan(given.to(tl.int32), 0, _larger)


@triton.jit
def _least(values: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(wanted, values, _NONE), 0)


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second)
