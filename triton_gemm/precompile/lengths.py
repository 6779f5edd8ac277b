"""The products that a program may run next, given one that it has run.

A model's widths are fixed, but its number of tokens varies. That is M for a layer and for its
input's gradient, K for its weight's gradient, and the sequence length for attention.
"""

import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace

from triton_gemm import modes
from triton_gemm.core.call import Call
from triton_gemm.core.lowering import lower, split_length
from triton_gemm.core.operand import Operand, TensorSpec
from triton_gemm.core.problem import Problem
from triton_gemm.tuning.features import rounded_rows

EVERY_LENGTH_TO, _LONGEST = 2**14, 2**20
_LONGEST_IN_A_BATCH = 2**12
_MISALIGNMENTS = (0, 1, 2, 4, 8, 16, 32)  # a contiguous side's factors are compiled in


def varying_sides(problem: Problem) -> str:
    """Which of m, n and k count tokens, judged by the layout."""
    if problem.groups:
        return problem.groups.side
    if not problem.batch:
        return "k" if problem.a.layout + problem.b.layout == "tn" and problem.m > 1 else "m"
    if problem.m == 1:  # one query, and all the keys so far
        return "n" if problem.b.layout == "t" else "k"
    return "mn" if problem.m == problem.n else "mk" if problem.m == problem.k else "m"


def family_of(problem: Problem) -> Hashable:
    """Shared by most problems that differ only in their tokens."""
    sides = varying_sides(problem)
    return problem.kind, sides, *(getattr(problem, side) for side in "mnk" if side not in sides)


def at_every_length(problem: Problem) -> Iterator[Problem]:
    """The first few are spread widely, and so lead to most of the binaries."""
    sides = varying_sides(problem)
    is_batch = problem.matrices > 1 and not problem.groups
    extents = {"m": problem.a.layout == "t", "n": True, "k": problem.a.layout != "t"}
    is_contiguous = any(extents[side] for side in sides)
    for i, length in enumerate(_lengths(_LONGEST_IN_A_BATCH if is_batch else _LONGEST)):
        yield resized(problem, **dict.fromkeys(sides, length))
        if is_contiguous and length > max(_MISALIGNMENTS):
            length -= _MISALIGNMENTS[i % len(_MISALIGNMENTS)]
            yield resized(problem, **dict.fromkeys(sides, length))


@functools.cache
def _lengths(longest: int) -> list[int]:
    """One of each that the cost model tells apart, and fewer past `EVERY_LENGTH_TO`."""
    lengths = {rounded_rows(m) for m in range(1, min(longest, EVERY_LENGTH_TO) + 1)}
    lengths |= set(range(EVERY_LENGTH_TO, min(longest, 8 * EVERY_LENGTH_TO), EVERY_LENGTH_TO // 16))
    lengths |= {2**power for power in range(longest.bit_length())}
    return sorted(lengths, key=lambda m: (m // (m & -m), m))  # by their odd parts


def resized(problem: Problem, **sides: int) -> Problem:
    m, n, k = (sides.get(side, getattr(problem, side)) for side in "mnk")

    def like(x: Operand, rows: int, cols: int) -> Operand:
        return _resized(x, problem.batch, rows, cols)

    is_split = problem.split_length and not problem.groups
    return replace(
        problem,
        a=like(problem.a, m, k),
        b=like(problem.b, k, n),
        out=like(problem.out, m, n),
        up=problem.up and like(problem.up, k, n),
        inputs=tuple(like(x, m, n) for x in problem.inputs),
        split_length=split_length(n, k) if is_split else problem.split_length and k,
    )


def _resized(x: Operand, batch: tuple[int, ...], rows: int, cols: int) -> Operand:
    """It keeps its pitch if its contiguous side keeps its length, and is otherwise dense."""
    if (rows, cols) == (x.rows, x.cols):
        return x
    is_bias = x.tensor.endswith("addend") and x.form != "matrix"
    if is_bias:
        return replace(x, rows=rows, cols=cols)
    if x.layout == "t" and x.cols > 1:
        return _resized(x.transposed(), batch, cols, rows).transposed()
    pitch, steps = x.row_stride or x.cols, x.batch_strides
    if cols != x.cols:
        dense = (rows * cols * math.prod(batch[dim + 1 :]) for dim in range(len(batch)))
        pitch, steps = cols, tuple(new * bool(old) for new, old in zip(dense, steps, strict=True))
    return replace(
        x, rows=rows, cols=cols, row_stride=pitch * (rows > 1),
        col_stride=(x.col_stride or 1) * (cols > 1), batch_strides=steps,
    )  # fmt: skip


def backward(problem: Problem, of_a: bool, of_b: bool) -> Iterator[Problem]:
    """The products that give these operands' gradients. Each lies as its operand does."""
    if problem.groups or problem.a.dtype.itemsize == 1:
        return
    a, b, out = problem.specs()
    gradient = TensorSpec.contiguous(out.shape, a.dtype)
    for_b = (_mt(gradient), a) if problem.b.layout == "t" else (_mt(a), gradient)
    mode = modes.INVARIANT * bool(problem.split_length)
    for operands in [(gradient, _mt(b))] * of_a + [for_b] * of_b:
        yield lower(Call(operands, mode=mode, precision=problem.precision))


def _mt(x: TensorSpec) -> TensorSpec:
    (*batch, rows, cols), (*steps, down, across) = x.shape, x.strides
    return x._replace(shape=(*batch, cols, rows), strides=(*steps, across, down))
