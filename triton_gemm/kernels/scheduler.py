"""Which program computes which tile of the output, and when it may start."""

from collections.abc import Iterable
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from triton_gemm.core.device import HOPPER, Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config

# Grids and indices are signed 32-bit numbers, and a pipeline looks a few blocks past the end.
MAX_COUNT = 2**30

# Tile orders, as the rows of tiles in a band. A run-time argument, so they share one binary.
# Untuned, the first is used: it makes the patch that one wave covers nearest to a square.
_GROUPS, _WIDE_TILE_GROUPS = (8, 16, 4), (16, 8, 4)


class Tiling(NamedTuple):
    tiles_m: int
    tiles_n: int
    tiles: int  # over the whole batch
    steps: int  # along K; an empty K takes one, with every load masked

    @classmethod
    def of(cls, problem: Problem, config: Config) -> "Tiling":
        m, n = problem.sides
        tiles_m, tiles_n = -(-m // config.block_m), -(-n // config.block_n)
        tiles = -(-problem.matrices // config.block_batch) * tiles_m * tiles_n
        if problem.groups and problem.groups.side == "m":  # the most: each offset may cut a tile
            tiles_m = min(tiles_m + problem.matrices, m)
            tiles = tiles_m * tiles_n
        return cls(tiles_m, tiles_n, tiles, max(1, -(-problem.k // config.block_k)))


def in_each_order(kernel: str, tiles: Iterable[tuple[int, int, int, int, int]]) -> list[Config]:
    """Configs for rows of (block_m, block_n, block_k, num_warps, num_stages)."""
    return [
        Config(kernel, *tile, (("group", group),))
        for tile in tiles
        for group in (_WIDE_TILE_GROUPS if tile[1] > tile[0] >= 128 else _GROUPS)
    ]


def band_rows(tiling: Tiling, config: Config) -> int:
    """`locate_tile`'s `group`. No more rows than there are, so a band's size cannot overflow."""
    return min(config.option("group"), tiling.tiles_m)


def tile_order(tiling: Tiling, config: Config) -> tuple[int, int, int]:
    """`tile_corner`'s `order`."""
    return tiling.tiles_m, tiling.tiles_n, band_rows(tiling, config)


def even_programs(tiles: int, programs: int) -> int:
    """The fewest programs that need no more waves: equal shares keep them in step in L2."""
    return -(-tiles // -(-tiles // programs))


def can_start_early(device: Device) -> bool:
    """Not under a limit on SMs: the early kernel would wait on those that should stay free."""
    return device.capability >= HOPPER and not (device.interpreted or device.limited)


@triton.jit
def locate_tile(
    tile: tl.tensor,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    group: tl.tensor,
    batched: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The matrix, tile row and tile column of tile number `tile`.

    Numbers run down the columns of a band of `group` rows. Programs that run together then
    cover a near-square patch, and find each other's blocks of a and b in L2. Every other band
    runs right to left, so it starts on the columns of b that the last one left there.
    """
    matrix = 0
    if batched:
        matrix = tile // (tiles_m * tiles_n)
        tile -= matrix * (tiles_m * tiles_n)
    band = tile // (group * tiles_n)
    height = tl.minimum(tiles_m - band * group, group)
    in_band = tile - band * group * tiles_n
    column = in_band // height
    tile_m = band * group + in_band - column * height
    return matrix, tile_m, tl.where(band % 2 == 0, column, tiles_n - 1 - column)


@triton.jit
def tile_corner(
    tile: tl.tensor, batch: tl.tuple, order: tl.tuple, block_m: tl.constexpr, block_n: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The matrix, first row and first column of tile number `tile`."""
    matrix, tile_m, tile_n = locate_tile(tile, order[0], order[1], order[2], len(batch) > 0)
    return matrix, tile_m * block_m, tile_n * block_n


@triton.jit
def await_previous_kernel(starts_early: tl.constexpr) -> None:
    """Call before touching any operand: the kernel before may still be reading or writing it.

    Starting early hides the launch behind that kernel's tail, and we let the next do the same.
    """
    if starts_early:
        gdc_wait()
        gdc_launch_dependents()
