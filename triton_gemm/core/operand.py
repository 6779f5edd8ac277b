"""Where a tensor's elements lie in memory, as plain values."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from triton_gemm.formats.description import Format

# The widest access that a thread can make, and the alignment that TMA demands.
VECTOR_BYTES = 16
SECTOR_BYTES = 32  # the least that L2 sends
LINE_BYTES = 128  # of a cache line

SCRATCH = "scratch"  # memory that the runtime allocates for each call, and does not clear


class TensorSpec(NamedTuple):
    """All that a product needs to know of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    base_aligned: bool = True
    conjugated: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        aligned = tensor.data_ptr() % VECTOR_BYTES == 0
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, aligned, tensor.is_conj())

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: torch.dtype) -> "TensorSpec":
        strides = [1] * len(shape)
        for dim in reversed(range(1, len(shape))):
            strides[dim - 1] = strides[dim] * max(shape[dim], 1)
        return cls(shape, tuple(strides), dtype)

    @property
    def span(self) -> int:
        """The elements from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    @property
    def span_bytes(self) -> int:
        return self.span * self.dtype.itemsize

    def stride(self, dim: int) -> int:
        """The step along a negative `dim`: 0 where broadcasting would repeat the element."""
        return self.strides[dim] if -dim <= len(self.shape) and self.shape[dim] > 1 else 0

    def t(self) -> "TensorSpec":
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1])

    def with_unit_dim(self, position: int) -> "TensorSpec":
        return self._replace(
            shape=(*self.shape[:position], 1, *self.shape[position:]),
            strides=(*self.strides[:position], 0, *self.strides[position:]),
        )


class Embedding(NamedTuple):
    """How a real matrix is read from a complex one (`embedding.py`)."""

    pairs_rows: bool  # two rows come from one row of complex elements
    pairs_cols: bool
    signs: int  # bit 2 * (row % 2) + col % 2 negates an element

    def transposed(self) -> "Embedding":
        signs = self.signs & 0b1001 | (self.signs & 0b0010) << 1 | (self.signs & 0b0100) >> 1
        return Embedding(self.pairs_cols, self.pairs_rows, signs)


@dataclass(frozen=True)
class Operand:
    """Where a batch of matrices lies in memory.

    Strides count elements. A dimension that is broadcast, or has one element, has stride 0.
    """

    tensor: str  # its name in the call, or `SCRATCH`
    format: Format
    rows: int
    cols: int
    row_stride: int
    col_stride: int
    batch_strides: tuple[int, ...]
    base_aligned: bool
    zero_padded: bool = False  # zeros follow each contiguous row or column, up to 16 bytes
    offset: int = 0  # in bytes, from the start of the tensor
    scales: "Operand | None" = None  # as its format sees them, with K along the columns
    embedding: Embedding | None = None  # the strides then lead from pair to pair

    def transposed(self) -> "Operand":
        return Operand(
            self.tensor, self.format, self.cols, self.rows, self.col_stride, self.row_stride,
            self.batch_strides, self.base_aligned, self.zero_padded, self.offset, self.scales,
            self.embedding and self.embedding.transposed(),
        )  # fmt: skip

    def lies_like(self, other: "Operand") -> bool:
        alike = self.dtype == other.dtype and self.base_aligned == other.base_aligned
        return alike and self.strides == other.strides

    def spec(self, batch: tuple[int, ...] = ()) -> TensorSpec:
        shape = *batch, self.rows, self.cols
        return TensorSpec(
            shape, self.strides, self.dtype, self.base_aligned, self.format.conjugated
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.format.dtype

    @property
    def strides(self) -> tuple[int, ...]:
        return (*self.batch_strides, self.row_stride, self.col_stride)

    @cached_property
    def layout(self) -> str:
        """`n` for row-major, `t` for column-major and `s` for any other strides."""
        if self.col_stride == 1 and (self.rows == 1 or self.row_stride >= self.cols):
            return "n"
        if self.row_stride == 1 and (self.cols == 1 or self.col_stride >= self.rows):
            return "t"
        return "s"

    @cached_property
    def alignment(self) -> int:
        """The bytes, up to 16, that divide the address of every contiguous row or column."""
        size = self.dtype.itemsize
        if not self.base_aligned or 1 not in (self.row_stride, self.col_stride):
            return size
        outer = self.row_stride if self.col_stride == 1 else self.col_stride
        return math.gcd(VECTOR_BYTES, *(stride * size for stride in (outer, *self.batch_strides)))

    @property
    def has_huge_stride(self) -> bool:
        """Too long for TMA."""
        return max(self.strides) * self.dtype.itemsize >= 2**40

    @property
    def pitch_alignment(self) -> int:
        """Like `alignment`, but up to a cache line, and within one matrix."""
        outer = self.row_stride if self.col_stride == 1 else self.col_stride
        if self.alignment < VECTOR_BYTES:
            return self.alignment
        return math.gcd(LINE_BYTES, outer * self.dtype.itemsize)

    @cached_property
    def vector(self) -> int:
        """The elements that one aligned access can move without passing the matrix's edge."""
        contiguous = self.cols if self.col_stride == 1 else self.rows
        return math.gcd(
            self.alignment // self.dtype.itemsize, 0 if self.zero_padded else contiguous
        )

    @property
    def is_column_major(self) -> bool:
        """Or nearer to that than to row-major, for any strides."""
        return self.cols == 1 or 0 < self.row_stride < self.col_stride

    @property
    def form(self) -> str:
        """A `row` repeats down the matrix, a `column` across it, and a `matrix` neither way."""
        return "row" if not self.row_stride else "matrix" if self.col_stride else "column"

    @property
    def kind(self) -> tuple[Hashable, ...]:
        """All but the sizes."""
        return (
            self.format, self.layout, self.row_stride == 1, self.col_stride == 1,
            self.vector, self.pitch_alignment, self.has_huge_stride, self.embedding is not None,
        )  # fmt: skip


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
