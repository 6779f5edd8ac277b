"""How every main loop scales and promotes the sums of 8-bit operands.

Tensor cores keep only about 14 bits of an FP8 sum. So each 128 elements of K are summed from zero
and then added to float32 totals on the CUDA cores, which is also where a block's scales apply.
The method is DeepSeek-V3's (DeepSeek-AI, 2024).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_gemm import scales
from triton_gemm.core.problem import Problem, Scale
from triton_gemm.kernels.launch import Argument, Pointer, Slot

BLOCK = tl.constexpr(scales.BLOCK)


class Factors(NamedTuple):
    """One operand's scales as a kernel's argument. Lines are a's rows, or b's columns."""

    pointer: Any
    lines: Any
    blocks: Any  # along K
    line_stride: Any
    block_stride: Any


@dataclass(frozen=True)
class Scaling:
    """What is compiled in."""

    applies: str  # to "each block", to "the total", or "" with no scales
    a_lines: int  # that share a scale
    b_lines: int
    promotes: bool

    @classmethod
    def of(cls, problem: Problem) -> "Scaling":
        if (found := problem.scales) is None:
            return cls("", 0, 0, problem.promotes)
        applies = "each block" if found.blockwise else "the total"
        return cls(applies, found.a.lines, found.b.lines, problem.promotes)


def argument(problem: Problem) -> Argument:
    """A kernel's `scales`: `Factors` for a and for b, or nothing."""
    if (found := problem.scales) is None:
        return ()

    def factors(slot: Slot, scale: Scale, lines: int) -> Factors:
        pointer = Pointer(slot, torch.float32, aligned=False)
        return Factors(pointer, lines, scales.blocks(problem.k), *scale[1:])

    slots = (Slot.SCALE_B, Slot.SCALE_A) if found.swapped else (Slot.SCALE_A, Slot.SCALE_B)
    return tuple(map(factors, slots, (found.a, found.b), (problem.m, problem.n)))


@triton.jit
def locate(
    factors: Factors, lines: tl.tensor, sharing: tl.constexpr, block: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers, and whether the block lies within K. Offsets have the width of the arguments."""
    pointer, line_count, block_count, line_stride, block_stride = factors
    along = tl.minimum(lines, line_count - 1) // sharing * line_stride
    return pointer + (along + block * block_stride), block < block_count


@triton.jit
def load(factors: Factors, lines: tl.tensor, sharing: tl.constexpr, block: tl.tensor) -> tl.tensor:
    pointers, inside = locate(factors, lines, sharing, block)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def promoted(totals: tl.tensor, sums: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """An `fma` even for a factor of 1: Triton would move a plain addition into the tensor core."""
    if totals.dtype.is_int():
        return totals + sums.to(totals.dtype)
    else:
        return tl.fma(sums.to(tl.float32), factor, totals)


@triton.jit
def scaled(totals: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """An `fma`, which no compiler merges with the bias's addition, so all binaries round alike."""
    return tl.fma(totals.to(tl.float32), factor, 0.0)
