"""Addressing by pointers: what the compiler is told of sizes and strides, and element offsets."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_gemm.core.operand import Operand, round_up
from triton_gemm.kernels.launch import Constant, Multiple, Pointer


class Strided(NamedTuple):
    """An operand as a kernel's argument."""

    pointer: Any
    sizes: Any  # the rows and the columns
    strides: Any  # for each batch dimension, then for the rows and the columns


def strided(operand: Operand, *, wide: bool = True) -> Strided:
    """Tells the compiler what it needs to widen accesses.

    An access is vectorised only if it is provably aligned and has one mask for all its elements.
    So we state which stride is 1, and a factor of the other strides and of the contiguous side.
    A kernel that makes no `wide` accesses is told less, and so needs fewer binaries.
    """
    vector = operand.vector if wide else 1

    def side(size: int, stride: int) -> Multiple:
        factor = vector if stride == 1 else 1
        size = round_up(size, factor) if operand.zero_padded else size
        return Multiple(size, math.gcd(size, factor))

    stored = torch.uint8 if operand.format.packing else operand.dtype
    return Strided(
        Pointer(operand.tensor, stored, wide and operand.base_aligned, operand.offset),
        (side(operand.rows, operand.row_stride), side(operand.cols, operand.col_stride)),
        tuple(Constant(1) if step == 1 else Multiple(step, vector) for step in operand.strides),
    )


@triton.jit
def unravel(matrix: tl.tensor, batch: tl.tuple) -> tl.tuple:
    """The index in each batch dimension of matrix number `matrix`."""
    indices = ()
    for dim in tl.static_range(len(batch) - 1, -1, -1):
        indices = (matrix % batch[dim] if dim > 0 else matrix,) + indices  # noqa: RUF005
        matrix = matrix // batch[dim]
    return indices


@triton.jit
def pointers_to(
    operand: Strided, batch: tl.tuple, matrix: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    return pointers_at(operand, unravel(matrix, batch), rows, cols)


@triton.jit
def pointers_at(operand: Strided, matrix: tl.tuple, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """Offsets take 64 bits: a small view can have strides that overflow 32."""
    pointer, strides = operand[0], operand[2]
    start = tl.cast(0, tl.int64)
    for dim in tl.static_range(len(matrix)):
        start += matrix[dim].to(tl.int64) * strides[dim]
    row_offsets = start + rows.to(tl.int64) * strides[len(matrix)]
    return pointer + (row_offsets + cols.to(tl.int64) * strides[len(matrix) + 1])


@triton.jit
def inside(operand: Strided, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    sizes = operand[1]
    return (rows < sizes[0]) & (cols < sizes[1])
