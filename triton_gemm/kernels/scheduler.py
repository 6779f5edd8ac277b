"""Which program computes which tile of the output, and when it may start."""

from collections.abc import Iterable
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import triangle
from triton_gemm.kernels.config import Config

# Grids and indices are signed 32-bit numbers, and a pipeline looks a few blocks past the end.
MAX_COUNT = 2**30

# Tile orders, as the rows of tiles in a rasterisation group. They share one binary.
# Untuned, the first is used: it makes the patch that one wave covers nearest to a square.
_GROUPS, _WIDE_TILE_GROUPS = (8, 16, 4), (16, 8, 4)


class Tiling(NamedTuple):
    tiles_m: int
    tiles_n: int
    tiles: int  # over the whole batch; of a symmetric product, those in its lower triangle
    steps: int  # along K; an empty K takes one, with every load masked

    @classmethod
    def of(cls, problem: Problem, config: Config) -> "Tiling":
        m, n = problem.sides
        tiles_m, tiles_n = -(-m // config.block_m), -(-n // config.block_n)
        tiles = -(-problem.matrices // config.block_batch) * tiles_m * tiles_n
        if problem.groups and problem.groups.side == "m":  # at worst, each offset adds a tile row
            tiles_m = min(tiles_m + problem.matrices, m)
            tiles = tiles_m * tiles_n
        if problem.symmetric:
            tiles = problem.matrices * triangle.count_tiles(m, config.block_m, config.block_n)
        steps = max(1, -(-problem.k // config.block_k))
        return cls(tiles_m, tiles_n, tiles, steps)


def in_each_order(kernel: str, tiles: Iterable[tuple[int, int, int, int, int]]) -> list[Config]:
    """Configs for rows of (block_m, block_n, block_k, num_warps, num_stages)."""
    return [
        Config(kernel, *tile, (("group", group),))
        for tile in tiles
        for group in (_WIDE_TILE_GROUPS if tile[1] > tile[0] >= 128 else _GROUPS)
    ]


def tile_order(tiling: Tiling, config: Config) -> tuple[int, int, int]:
    """`locate_tile`'s `order`. A rasterisation group taller than the result might overflow."""
    return tiling.tiles_m, tiling.tiles_n, min(config.option("group"), tiling.tiles_m)


def order_of(problem: Problem, config: Config) -> tuple[int, ...]:
    """`tile_corner`'s `order`."""
    if problem.symmetric:
        return triangle.Triangle.of(problem.m, config)
    return tile_order(Tiling.of(problem, config), config)


def even_programs(tiles: int, programs: int) -> int:
    """The fewest programs that need no more waves: equal work keeps them in step in L2."""
    return -(-tiles // -(-tiles // programs))


def uses_pdl(device: Device) -> bool:
    """Programmatic dependent launch. Off under an SM limit: it would occupy the SMs left free."""
    return device.architecture.has_pdl and not (device.interpreted or device.limited)


@triton.jit
def locate_tile(tile: tl.tensor, order: tl.tuple, batched: tl.constexpr) -> tl.tuple:
    """The matrix, tile row and tile column of tile number `tile`.

    Numbers run down the columns of a rasterisation group of `group_m` rows. Programs that run
    together then cover a near-square patch, and find each other's blocks of a and b in L2. Odd
    groups run right to left, so each starts on the columns of b that the last one left in L2.
    """
    tiles_m, tiles_n, group_m = order
    matrix = 0
    if batched:
        matrix = tile // (tiles_m * tiles_n)
        tile -= matrix * (tiles_m * tiles_n)
    group = tile // (group_m * tiles_n)
    height = tl.minimum(tiles_m - group * group_m, group_m)
    in_group = tile - group * group_m * tiles_n
    column = in_group // height
    tile_m = group * group_m + in_group - column * height
    return matrix, tile_m, tl.where(group % 2 == 0, column, tiles_n - 1 - column)


@triton.jit
def tile_corner(
    tile: tl.tensor, batch: tl.tuple, order: tl.tuple, block_m: tl.constexpr, block_n: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The matrix, first row and first column of tile number `tile`."""
    if len(order) == triangle.FIELDS:
        matrix, tile_m, tile_n = triangle.locate_tile(tile, order, len(batch) > 0, block_m, block_n)
    else:
        matrix, tile_m, tile_n = locate_tile(tile, order, len(batch) > 0)
    return matrix, tile_m * block_m, tile_n * block_n


@triton.jit
def wait_for_previous_kernel(pdl: tl.constexpr) -> None:
    """Call before touching any operand: the kernel before may still be reading or writing it.

    Programmatic dependent launch overlaps our start with its tail. This also lets the next start.
    """
    if pdl:
        gdc_wait()
        gdc_launch_dependents()
