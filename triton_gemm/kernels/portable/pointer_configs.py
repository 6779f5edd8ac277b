"""The pointer kernel's tiles, for each kind of arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

FP32_IN_FP64, PACKED = "fp32 in fp64", "packed"

Tile = tuple[int, int, int, int, int]  # block_m, block_n, block_k, num_warps, num_stages
_HALF_TILES = [
    (128, 256, 64, 8, 3),
    (256, 128, 64, 8, 3),
    (128, 256, 32, 8, 4),
    (128, 128, 64, 8, 3),
    (128, 128, 32, 4, 4),
    (128, 64, 64, 4, 4),
    (64, 128, 64, 4, 4),
    (128, 64, 32, 4, 3),
    (64, 128, 32, 8, 3),
    (64, 64, 128, 4, 4),
    (64, 64, 64, 4, 3),
    (64, 64, 32, 4, 3),
    (64, 32, 128, 4, 5),
    (64, 16, 128, 4, 5),
    (32, 64, 64, 4, 3),
    (32, 32, 128, 4, 5),
    (32, 32, 32, 2, 2),
    (16, 128, 128, 4, 4),
    (16, 64, 128, 4, 4),
    (16, 64, 64, 4, 3),
    (16, 32, 256, 4, 5),
    (16, 16, 256, 4, 5),
    (16, 16, 16, 1, 2),
]
# In a batch of thin matrices, a wider tile would be mostly padding.
_THIN_TILES = [(128, 16, 32, 4, 2), (32, 16, 16, 1, 2), (16, 64, 16, 1, 2)]
_FP32_TILES = [
    (128, 128, 32, 8, 3),
    *((128, 128, 16, 8, stages) for stages in (1, 2, 3, 4)),  # the tile of the CUDA ladder's rung 9
    (128, 64, 32, 4, 3),
    (64, 128, 32, 4, 3),
    (64, 64, 32, 4, 3),
    (32, 128, 32, 4, 3),
    (32, 64, 32, 4, 3),
    (32, 32, 32, 4, 4),
    (16, 128, 32, 4, 4),
    (16, 32, 64, 4, 4),
    (16, 16, 16, 1, 2),
]
# With a K of one step, starting a program takes longer than its work.
_SHALLOW_TILES = [(64, 32, 16, 2, 2), (32, 32, 16, 1, 2), (32, 16, 16, 1, 2), (16, 64, 16, 1, 2)]
_FP32_IN_FP64_TILES = [
    *(tile for tile in _FP32_TILES if tile[0] * tile[1] <= 64 * 64),  # larger ones would spill
    *_SHALLOW_TILES,
    (64, 64, 16, 4, 3),
    (32, 32, 64, 2, 4),
    (16, 16, 64, 2, 4),
]
_TF32_TILES = [
    (128, 128, 32, 8, 3),
    (128, 64, 32, 4, 3),
    (64, 32, 64, 4, 4),
    (32, 32, 64, 4, 4),
    (16, 32, 128, 4, 4),
    *_SHALLOW_TILES,
    (16, 16, 16, 1, 2),
]
_FP64_TILES = [
    (128, 64, 16, 4, 3),
    (64, 64, 16, 4, 3),
    (32, 32, 32, 4, 3),
    (16, 32, 64, 4, 3),
    (16, 16, 16, 1, 2),
]
# A step is one block of scales.
_BYTE_TILES = [
    (128, 256, 128, 8, 3),
    (128, 128, 128, 8, 3),
    (64, 128, 128, 4, 3),
    (64, 64, 128, 4, 3),
    (64, 16, 128, 4, 4),
    (32, 32, 128, 4, 4),
    (16, 64, 128, 4, 4),
    (16, 16, 128, 4, 3),
]
# A step is one block of a quantised weight.
_PACKED_TILES = [
    (128, 64, 128, 8, 2),
    (64, 64, 128, 4, 3),
    (16, 64, 128, 4, 3),
    (16, 32, 128, 4, 3),
]
_HALF_SPLIT_TILES = [
    (64, 64, 64, 4, 3),
    (64, 16, 128, 4, 3),
    (32, 32, 64, 4, 3),
    (16, 64, 128, 4, 3),
    (16, 16, 128, 4, 3),
]
_WIDE_SPLIT_TILES = [(64, 64, 32, 4, 3), (32, 32, 32, 4, 3), (16, 32, 64, 4, 3)]
_BYTE_SPLIT_TILES = [(64, 64, 128, 4, 3), (64, 16, 128, 4, 3), (16, 16, 128, 4, 3)]
_FP32_IN_FP64_SPLIT_TILES = [*_WIDE_SPLIT_TILES, (32, 32, 64, 2, 4), (16, 16, 128, 2, 4)]
_TF32_SPLIT_TILES = [
    *_WIDE_SPLIT_TILES,
    (32, 64, 32, 2, 4),
    (16, 128, 32, 4, 4),
    (16, 64, 32, 2, 4),
]
_FP64_SPLIT_TILES = [*_WIDE_SPLIT_TILES[1:], (64, 16, 16, 2, 4), (16, 64, 16, 2, 4)]


class Tiles(NamedTuple):
    whole: list[Tile]
    split: list[Tile]  # the tiles that may use split-K
    # Batch-invariant mode's one tile. Outside 8- and 16-bit wgmma, tiles may sum in other orders.
    invariant: Tile = (64, 64, 32, 4, 3)
    batched: Sequence[Tile] = ()  # more whole ones, for batches only


TILES = {
    "fp8": Tiles(_BYTE_TILES, _BYTE_SPLIT_TILES, (32, 32, 128, 4, 4)),
    "int8": Tiles([*_BYTE_TILES, (128, 64, 64, 4, 3)], _BYTE_SPLIT_TILES, (32, 32, 128, 4, 4)),
    "fp16": Tiles(_HALF_TILES, _HALF_SPLIT_TILES, batched=_THIN_TILES),
    "bf16": Tiles(_HALF_TILES, _HALF_SPLIT_TILES, batched=_THIN_TILES),
    PACKED: Tiles(_PACKED_TILES, _PACKED_TILES[1:3], _PACKED_TILES[1]),
    "fp32": Tiles(_FP32_TILES, _WIDE_SPLIT_TILES),
    FP32_IN_FP64: Tiles(_FP32_IN_FP64_TILES, _FP32_IN_FP64_SPLIT_TILES),
    # With fewer than 64 rows, TF32 takes the same instruction in every layout.
    "tf32": Tiles(_TF32_TILES, _TF32_SPLIT_TILES, (32, 64, 32, 4, 3)),
    "fp64": Tiles(_FP64_TILES, _FP64_SPLIT_TILES, (64, 64, 16, 4, 3)),
}
