"""How every main loop scales and promotes the accumulators of 8-bit operands.

Tensor cores keep only about 14 bits of an FP8 sum. So each 128 elements of K are summed from zero
and then added to float32 totals on the CUDA cores, which is also where a block's scales apply.
The method is DeepSeek-V3's (DeepSeek-AI, 2024).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_gemm.core.problem import Problem
from triton_gemm.formats import scaled
from triton_gemm.kernels.launch import Argument, Pointer
from triton_gemm.kernels.scheduler import MAX_COUNT

BLOCK = tl.constexpr(scaled.BLOCK)


class Scales(NamedTuple):
    """One operand's scales, as a kernel's argument. As in its `Format`, b is seen transposed."""

    pointer: Any
    rows: Any  # of the operand
    blocks: Any  # along K
    row_stride: Any
    block_stride: Any


@dataclass(frozen=True)
class ScaleTraits:
    """What the kernel knows of the scales at compile time."""

    applies: str  # to "each block", to "the total", or "" with no scales
    a_rows: int  # rows that share a scale; a per-tensor scale counts as `BLOCK`, with a stride of 0
    b_rows: int
    promotes: bool

    @classmethod
    def of(cls, problem: Problem) -> "ScaleTraits":
        if problem.a.scales is None:
            return cls("", 0, 0, problem.promotes)
        a_rows, b_rows = (x.format.scale_rows or scaled.BLOCK for x in (problem.a, problem.b))
        applies = "each block" if problem.has_block_scales else "the total"
        return cls(applies, a_rows, b_rows, problem.promotes)


def why_unreadable(problem: Problem) -> str | None:
    """Why a kernel for Hopper cannot take these 8-bit operands or their scales."""
    if problem.a.dtype.itemsize == 1 and problem.a.layout + problem.b.layout != "nt":
        return "needs 8-bit operands to be contiguous along K"
    if any(x.scales and x.scales.spec().span > MAX_COUNT for x in (problem.a, problem.b)):
        return "finds scales by 32-bit offsets, and these lie too far apart"
    return None


def scales_argument(problem: Problem) -> Argument:
    """`Scales` for a and for b, or nothing."""
    return tuple(
        Scales(Pointer(x.tensor, torch.float32, False, x.offset), rows, x.cols, *x.strides)
        for x, rows in ((problem.a.scales, problem.m), (problem.b.scales, problem.n))
        if x is not None
    )


@triton.jit
def locate_scales(
    scales: Scales, rows: tl.tensor, sharing: tl.constexpr, block: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers, and whether `block` lies within K. Offsets are 32-bit unless an argument is 64."""
    pointer, row_count, block_count, row_stride, block_stride = scales
    along = tl.minimum(rows, row_count - 1) // sharing * row_stride
    return pointer + (along + block * block_stride), block < block_count


@triton.jit
def load_scales(
    scales: Scales, rows: tl.tensor, sharing: tl.constexpr, block: tl.tensor
) -> tl.tensor:
    pointers, inside = locate_scales(scales, rows, sharing, block)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def promote(totals: tl.tensor, partial: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """An `fma` even for a scale of 1: Triton would move a plain addition into the tensor core."""
    if totals.dtype.is_int():
        return totals + partial.to(totals.dtype)
    else:
        return tl.fma(partial.to(tl.float32), scale, totals)


@triton.jit
def apply_scale(totals: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """An `fma`, which no compiler merges with the bias's addition, so all binaries round alike."""
    return tl.fma(totals.to(tl.float32), scale, 0.0)
