"""Shifts a tile that would hang over an edge of the result back inside, over its neighbour.

TMA fills a row past an edge with zeros several times more slowly than it fetches one, and holds up
other SMs meanwhile. A shifted tile computes some results again, and stores the same bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_gemm.core.operand import SECTOR_BYTES, Operand, round_up
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.launch import Multiple
from triton_gemm.kernels.scheduler import Tiling, tile_order

# Tiles start on multiples of this many elements. TMA needs 16 bytes; 8-bit operands are K-major.
UNIT = tl.constexpr(8)


class Edge(NamedTuple):
    last_start: Multiple
    # An edge tile is not shifted if only one of it and its neighbour uses split-K. Their summation
    # orders differ, so the overlap could get two different values. These tile numbers stay put.
    first_staying: int
    end_staying: int


def may_shift(problem: Problem) -> bool:
    """An update in place would add twice, and a tile must keep to its group, its block of scales
    or its triangle."""
    adds = problem.may_update_in_place or problem.epilogue.adds_to_out
    return not (adds or problem.groups or problem.has_block_scales or problem.symmetric)


def argument(problem: Problem, config: Config, whole_tiles: int) -> tuple[Edge, ...]:
    """The bottom edge and the right one, or none."""
    if not may_shift(problem):
        return ()
    tiling, (m, n) = Tiling.of(problem, config), problem.sides
    last_row = last_start(problem.a, config.block_m * problem.m // m)
    last_col = last_start(problem.b.transposed(), config.block_n * problem.n // n)
    if whole_tiles in (0, tiling.tiles):
        return Edge(last_row, 0, 0), Edge(last_col, 0, 0)
    # Unsplit tiles have the lower numbers, and the tile above always comes earlier, so an unsplit
    # tile may shift up. The tile to the left comes later if a rasterisation group runs backward.
    beside = tile_order(tiling, config)[2]
    above = 1 if (tiling.tiles_m - 1) % beside else (beside + 1) * tiling.tiles_n
    end = min(whole_tiles + above, tiling.tiles)
    return (
        Edge(last_row, whole_tiles, end),
        Edge(last_col, max(whole_tiles - beside, 0), end + beside),
    )


def last_start(operand: Operand, block: int, factor: int = UNIT.value) -> Multiple:
    """`operand` has K as its columns. Columns that start on a sector still do after the shift."""
    unit = factor
    if operand.layout == "t":
        sector = min(operand.pitch_alignment, SECTOR_BYTES) // operand.dtype.itemsize
        unit = max(factor, UNIT.value, sector)
    return Multiple(max(round_up(operand.rows, unit) - block, 0), factor)


@triton.jit
def shift_inside(
    tile: tl.tensor, row: tl.tensor, col: tl.tensor, edges: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    if len(edges) > 0:
        row, col = _shifted(tile, row, edges[0]), _shifted(tile, col, edges[1])
    return row, col


@triton.jit
def _shifted(tile: tl.tensor, start: tl.tensor, edge: Edge) -> tl.tensor:
    stays = (tile >= edge.first_staying) & (tile < edge.end_staying)
    return tl.where(stays, start, tl.minimum(start, edge.last_start))
