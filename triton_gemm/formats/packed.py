"""The format of a quantised weight that multiplies 16-bit activations (docs/internals/packed.md).

The weight is cut into blocks of 64 rows by 128 elements of K. A block is one run of bytes, so one
bulk copy fetches all that a step needs, and a panel's blocks follow each other in DRAM:

    | codes: 64 bytes of each row, twice for 8 bits | scales: groups x 64 | zero points: likewise |

Within a row's 64 bytes, the codes lie as tensor cores want them in registers. Each of four lanes
has 16 bytes. Lane t holds elements 8i + 2t and 8i + 2t + 1 as its pair i, in the low and the high
half of a word, so one shift and one mask extract both.

Users store these bytes, so the layout must not change without a new version of `QuantizedTensor`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

PANEL, DEPTH = 64, 128  # a block's rows, and its elements of K
PIECE_BYTES = 64  # of one row
GROUP_SIZES = (32, 64, DEPTH)
CODE_DTYPES = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
SCALE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Shifted into an fp16, e4m3's bits are worth this many times less. Its stored scale makes that up,
# and so stays clear of fp16's subnormals.
FP8_FACTOR = 256
INT8_ZERO_POINT = 128  # its codes are stored unsigned
LARGEST_SCALE = 255 * 2.0**114  # the cluster kernel multiplies a bf16 scale by 64


class Packing(NamedTuple):
    """A weight is (code - zero point) * scale, rounded once to the activations' dtype.

    The scale is rounded to that dtype first. A scale by channel is repeated in every block.
    """

    codes: str  # a key of `CODE_DTYPES`
    group_size: int
    scale_dtype: torch.dtype

    @property
    def bits(self) -> int:
        return 4 if self.codes == "int4" else 8

    @property
    def pieces(self) -> int:
        return DEPTH * self.bits // 8 // PIECE_BYTES

    @property
    def groups(self) -> int:
        """Along a block's K."""
        return DEPTH // self.group_size

    @property
    def scales_at(self) -> int:
        return self.pieces * PANEL * PIECE_BYTES

    @property
    def zeros_at(self) -> int:
        return self.scales_at + self.groups * PANEL * self.scale_dtype.itemsize

    @property
    def block_bytes(self) -> int:
        return self.zeros_at + self.groups * PANEL * (self.codes == "int4")

    def name(self, activations: torch.dtype) -> str:
        """Such as `int4`, `int4g32`, or `int8_fp32` if the scales are not in the usual dtype."""
        group = f"g{self.group_size}" * (self.group_size != DEPTH)
        unusual = (f"_{name}" for name, x in SCALE_DTYPES.items() if x == self.scale_dtype)
        return self.codes + group + "".join(unusual) * (self.scale_dtype != activations)


PACKINGS = [
    Packing(codes, group_size, scale_dtype)
    for codes in CODE_DTYPES
    for group_size in (GROUP_SIZES if codes == "int4" else [DEPTH])
    for scale_dtype in SCALE_DTYPES.values()
]


class PackedShape(NamedTuple):
    """What a tensor of blocks stands for: a weight of shape (n, k)."""

    packing: Packing
    n: int
    k: int

    @property
    def stored(self) -> tuple[int, int, int]:
        """The shape of the blocks, as bytes."""
        return (
            (self.n + PANEL - 1) // PANEL,
            (self.k + DEPTH - 1) // DEPTH,
            self.packing.block_bytes,
        )

    def pack(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """`scales` and `zeros` have a column for each group, or one for all.

        Padding meets zeros of x, so it must decode to something finite. It gets the zero point.
        """
        (panels, steps, _), packing = self.stored, self.packing
        rows, groups = panels * PANEL, steps * packing.groups

        def by_group(x: Tensor) -> Tensor:
            x = x.expand(-1, groups) if x.shape[1] == 1 else x
            return functional.pad(x, (0, groups - x.shape[1], 0, rows - self.n))

        def in_blocks(x: Tensor) -> Tensor:
            x = x.view(panels, PANEL, steps, packing.groups).permute(0, 2, 3, 1)
            return x.contiguous().flatten(2).view(torch.uint8)

        if packing.codes == "fp8":
            scales = scales.float() * FP8_FACTOR
        others = [in_blocks(by_group(scales.to(packing.scale_dtype)))]
        padded = codes.new_zeros((rows, steps * DEPTH), dtype=torch.uint8)
        if zeros is not None:
            others.append(in_blocks(zeros := by_group(zeros)))
            padded = zeros.clamp(max=15).repeat_interleave(packing.group_size, 1)
        padded[: self.n, : self.k] = codes.view(torch.uint8)
        if packing.codes == "int8":
            padded ^= INT8_ZERO_POINT
        ordered = padded.view(self._sides).permute(_STORED_ORDER).flatten(2)
        if packing.bits == 4:
            ordered = ordered[..., ::2] | ordered[..., 1::2] << 4
        return torch.cat([ordered, *others], 2)

    def decode(self, blocks: Tensor, dtype: torch.dtype) -> Tensor:
        """The weight. The kernels compute the very same values."""
        packing, sides = self.packing, self._sides
        codes, scales, zeros = blocks.tensor_split([packing.scales_at, packing.zeros_at], 2)
        if packing.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1)
        codes = codes.reshape([sides[i] for i in _STORED_ORDER]).permute(_WEIGHTS_ORDER)
        by_group = *sides[:3], packing.groups, packing.group_size
        stored_as = torch.float8_e4m3fn if packing.codes == "fp8" else torch.uint8
        values = codes.reshape(by_group).view(stored_as).float()

        def of_groups(x: Tensor) -> Tensor:
            return x.unflatten(2, (packing.groups, PANEL, 1)).permute(0, 3, 1, 2, 4).float()

        if packing.codes == "fp8":
            values /= FP8_FACTOR
        else:
            values -= of_groups(zeros) if packing.codes == "int4" else INT8_ZERO_POINT
        values *= of_groups(scales.view(packing.scale_dtype).to(dtype))
        whole = values.reshape(math.prod(sides[:2]), math.prod(sides[2:]))
        return whole[: self.n, : self.k].to(dtype).contiguous()

    @property
    def _sides(self) -> tuple[int, ...]:
        """Of the padded weight: panel, row, step, piece, word, pair in the word, lane, half."""
        panels, steps, _ = self.stored
        return panels, PANEL, steps, self.packing.pieces, 4, 16 // self.packing.bits, 4, 2


_STORED_ORDER = (0, 2, 3, 1, 6, 4, 7, 5)
_WEIGHTS_ORDER = tuple(map(_STORED_ORDER.index, range(len(_STORED_ORDER))))
