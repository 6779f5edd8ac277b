"""The tile order of a symmetric product, which needs only the tiles that reach its lower triangle.

Tiles need not be square. With tiles of 128x256 and rasterisation groups four tiles high, a result
of 896x896 is numbered:

     0
     1
     2  4
     3  5
     6  9 12
     7 10 13
     8 11 14 15

A group is as high as some whole number of tiles is wide. So each has whole columns on its left,
and then the same staircase. As in a full product, programs that run together share blocks in L2.
"""

import functools
import math
from typing import NamedTuple

import triton
import triton.language as tl

from triton_gemm.kernels.config import Config


@functools.lru_cache(maxsize=4096)
def count_tiles(side: int, block_m: int, block_n: int) -> int:
    """Each column of tiles starts with the tile in which its first column meets the diagonal."""
    tiles_m = -(-side // block_m)
    return sum(tiles_m - col // block_m for col in range(0, side, block_n))


class Triangle(NamedTuple):
    """`locate_tile`'s `order`. All are counted in tiles."""

    tiles: int  # of one matrix
    tiles_m: int
    groups: int
    group_m: int
    group_n: int  # the width of a staircase
    staircase: int  # its tiles

    @classmethod
    def of(cls, side: int, config: Config) -> "Triangle":
        block = block_m, block_n = config.block_m, config.block_n
        period, tiles_m = math.lcm(*block), -(-side // block_m)
        height = period * max(1, min(config.option("group"), tiles_m) * block_m // period)
        group = -(-side // height), height // block_m, height // block_n
        return cls(count_tiles(side, *block), tiles_m, *group, count_tiles(height, *block))


FIELDS = tl.constexpr(len(Triangle._fields))  # tells it from a full product's order


@triton.jit
def locate_tile(
    tile: tl.tensor, order: Triangle, batched: tl.constexpr,
    block_m: tl.constexpr, block_n: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The matrix, tile row and tile column of tile number `tile`, or of a tensor of them."""
    matrix = 0
    if batched:
        matrix = tile // order.tiles
        tile -= matrix * order.tiles

    group, size = 0 * tile, 0 * tile + order.staircase
    for _ in range(1, order.groups):
        is_later = (tile >= size).to(tile.dtype)
        tile, group = tile - is_later * size, group + is_later
        size += is_later * (order.group_m * order.group_n)

    height = tl.minimum(order.tiles_m - group * order.group_m, order.group_m)
    column = tl.minimum(tile // height, group * order.group_n)
    tile_m = tile - column * height  # past `height` if it lies in a later column of the staircase
    for stair in range(1, order.group_n):
        is_later = (tile_m >= height).to(tile.dtype)
        column += is_later
        tile_m -= is_later * (height - stair * block_n // block_m)
    return matrix, group * order.group_m + tile_m, column
