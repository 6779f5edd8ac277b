"""The layout of an operand's copy in scratch memory: padded rows or columns that TMA can read."""

import math
from typing import NamedTuple

import torch

from triton_gemm.core.operand import (
    LINE_BYTES,
    SCRATCH,
    VECTOR_BYTES,
    Operand,
    TensorSpec,
    round_up,
)
from triton_gemm.core.problem import Problem
from triton_gemm.formats.description import Format

MOST_SCRATCH = 512 * 2**20  # bytes, for any product
_OPERAND_SHARE, _SPARE_BYTES = 2.5, 64 * 2**20  # float32 keeps to this too


class Padded(NamedTuple):
    operand: Operand
    batch: tuple[int, ...]  # with 1 where the original is broadcast
    elements: int

    @classmethod
    def like(
        cls, original: Operand, batch: tuple[int, ...], dtype: torch.dtype, *, by_columns: bool
    ) -> "Padded":
        source = original.transposed() if by_columns else original
        # Rows that start on a cache line are the fastest to read; short ones would grow too much.
        unit = LINE_BYTES if source.cols * dtype.itemsize >= 4 * LINE_BYTES else VECTOR_BYTES
        pitch = round_up(source.cols, unit // dtype.itemsize)
        batch = tuple(n if step else 1 for n, step in zip(batch, source.batch_strides, strict=True))
        whole = TensorSpec.contiguous((*batch, source.rows, pitch), dtype)
        steps = tuple(whole.stride(dim) for dim in range(-len(batch) - 2, -2))
        copy = Operand(
            SCRATCH, Format(dtype), source.rows, source.cols, pitch, 1, steps, True, True
        )
        return cls(copy.transposed() if by_columns else copy, batch, math.prod(whole.shape))

    @property
    def bytes(self) -> int:
        return self.elements * self.operand.dtype.itemsize


def scratch_limit(problem: Problem) -> float:
    """The bytes for copies of the operands and for split-K's partial sums together."""
    if problem.precision is None or problem.b.embedding:
        return MOST_SCRATCH
    elements = 0
    for spec in problem.specs()[:2]:
        distinct = math.prod(n for n, step in zip(spec.shape, spec.strides, strict=True) if step)
        elements += min(distinct, spec.span)  # an unfolded matrix's elements overlap
    allowed = _OPERAND_SHARE * elements * torch.float32.itemsize + _SPARE_BYTES
    return min(allowed, MOST_SCRATCH)
