"""A complex product as a real one of twice the N and K, which is what the kernels compute.

    (ar ai) ( br bi) = (ar br - ai bi   ar bi + ai br)
            (-bi br)

Real and imaginary parts alternate along the rows of a and of the result, as they do in memory. Each
element of b becomes a 2x2 block, its real embedding. The kernels make those as they load, and a
conjugate of either operand only changes their signs.
"""

import functools
from dataclasses import replace

import torch

from triton_gemm.core.operand import Embedding, Operand
from triton_gemm.core.problem import Problem
from triton_gemm.formats.description import Format

# `Embedding.signs`, as a block's rows from the bottom right to the top left.
_PRODUCT, _CONJUGATE_A, _CONJUGATE_B = 0b01_00, 0b11_00, 0b01_10


def has_real_rows(x: Operand) -> bool:
    """Whether its memory is a real matrix twice as wide, as the epilogue's tensors must be."""
    return _is_interleaved(x) and not x.format.conjugated


def as_real(problem: Problem) -> Problem:
    return _embedded(problem) if problem.is_complex else problem


@functools.lru_cache(maxsize=64)  # planning a call asks several times
def _embedded(problem: Problem) -> Problem:
    a, b = problem.a, problem.b
    signs = _PRODUCT ^ _CONJUGATE_A * a.format.conjugated ^ _CONJUGATE_B * b.format.conjugated
    b = replace(_in_pairs(b), rows=2 * b.rows, embedding=Embedding(True, True, signs))
    a, out, *inputs = (
        replace(_in_pairs(x), col_stride=1, embedding=None) if _is_interleaved(x) else _in_pairs(x)
        for x in (a, problem.out, *problem.inputs)
    )
    split_length = 2 * problem.split_length  # K has doubled
    return replace(problem, a=a, b=b, out=out, inputs=tuple(inputs), split_length=split_length)


def _is_interleaved(x: Operand) -> bool:
    return x.col_stride == 1 or x.cols <= 1


def _in_pairs(x: Operand) -> Operand:
    *batch, down, across = (2 * stride for stride in x.strides)
    return replace(
        x, format=Format(torch.float32), cols=2 * x.cols, row_stride=down, col_stride=across,
        batch_strides=tuple(batch), embedding=Embedding(False, True, 0),
    )  # fmt: skip
