"""An operand's format."""

from typing import NamedTuple

import torch

from triton_gemm.formats.packed import Packing


class Format(NamedTuple):
    """A value is a stored element, times a scale if the format has any.

    A format sees its operand with K along the columns: a as it is, and b transposed.
    """

    dtype: torch.dtype
    scaling: str = ""  # a key of `scaled.SCALINGS`, or "" for a dense operand
    # The block of elements that share one scale. 0 means the whole side.
    scale_rows: int = 0
    scale_depth: int = 0
    # A quantised weight's. `dtype` is then what it is unpacked to, and its strides are nominal.
    packing: Packing | None = None
    conjugated: bool = False  # a complex value is the stored element's conjugate

    @property
    def bits(self) -> int:
        return self.packing.bits if self.packing else 8 * self.dtype.itemsize

    def scale_shape(self, rows: int, depth: int) -> tuple[int, int]:
        down = (rows + self.scale_rows - 1) // self.scale_rows if self.scale_rows else 1
        along = (depth + self.scale_depth - 1) // self.scale_depth if self.scale_depth else 1
        return down, along

    def scales_by_row(self, scales: torch.Tensor, rows: int) -> torch.Tensor:
        """`scales`, repeated so that each row of the operand has its own row of them."""
        return _repeated(scales, 0, self.scale_rows, rows).expand(rows, -1)

    def decode(
        self, stored: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        rows, depth = stored.shape
        scales = _repeated(self.scales_by_row(scales, rows), 1, self.scale_depth, depth)
        return stored.to(dtype) * scales


def _repeated(scales: torch.Tensor, dim: int, block: int, size: int) -> torch.Tensor:
    return scales.repeat_interleave(block, dim).narrow(dim, 0, size) if block > 1 else scales
