"""The products that a program may run next, given one that it has run.

A model's widths are fixed, but its number of tokens varies. That is M for a layer and for its
input's gradient, K for its weight's gradient, and the sequence length for attention.
"""

import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import combinations

from triton_gemm import modes
from triton_gemm.core.call import GROUPED, Call
from triton_gemm.core.lowering import lower, split_length
from triton_gemm.core.operand import Operand, TensorSpec
from triton_gemm.core.problem import Problem
from triton_gemm.tuning.features import rounded_rows

_EVERY_LENGTH, _EVERY_LENGTH_IN_A_BATCH = 2**14, 2**12
_USUAL_LENGTH = 2**11  # longer ones can wait: a step with them takes the GPU longer too
_MISALIGNMENTS = (0, 1, 2, 4, 8, 16, 32)  # a contiguous side's factors are compiled in


def varying_sides(problem: Problem) -> tuple[str, ...]:
    """Which of m, n and k count tokens, judged by the layout. Equal sides allow several answers."""
    if problem.groups:
        return (problem.groups.side,)
    # An outer product has no layout to judge by, and a symmetric one seldom counts tokens.
    if problem.k == 1 or problem.symmetric:
        return ()
    if not problem.batch:
        return ("k" if problem.is_weight_gradient and problem.m > 1 else "m",)
    if problem.m == 1:  # one query, and all the keys so far
        return ("n" if problem.b.layout == "t" else "k",)
    equal = (x + y for x, y in combinations("mnk", 2) if getattr(problem, x) == getattr(problem, y))
    return tuple(equal) or ("m",)


def family_of(problem: Problem) -> Hashable:
    """Shared by most problems that differ only in their tokens."""
    answers = varying_sides(problem)
    fixed = [getattr(problem, x) for x in "mnk" if not all(x in sides for sides in answers)]
    return problem.kind, problem.batch, problem.groups, answers, *fixed


def at_every_length(problem: Problem) -> Iterator[Problem]:
    """The first few are spread widely, and so lead to most of the binaries."""
    is_batch = problem.matrices > 1 and not problem.groups
    for length in _lengths(_EVERY_LENGTH_IN_A_BATCH if is_batch else _EVERY_LENGTH):
        for sides in varying_sides(problem):
            for short in _MISALIGNMENTS if _is_contiguous(problem, sides) else [0]:
                if length > short:
                    yield resized(problem, **dict.fromkeys(sides, length - short))


def _is_contiguous(problem: Problem, sides: str) -> bool:
    """Whether some tensor is contiguous along one of the sides."""
    down = (problem.a, problem.out, *problem.inputs)
    along_m = problem.n == 1 or any(x.row_stride == 1 for x in down)
    along = {"m": along_m, "n": True, "k": not problem.is_weight_gradient}
    return any(along[side] for side in sides)


@functools.cache
def _lengths(every: int) -> list[int]:
    """Up to `every`, one of each that the cost model tells apart. Past it, some."""
    lengths = {rounded_rows(m) for m in range(1, every + 1)}
    lengths |= {*range(every, 8 * every, every // 16), *(every << power for power in range(7))}
    return sorted(lengths, key=lambda m: (m > _USUAL_LENGTH, m // (m & -m), m))  # by odd parts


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


def backward(problem: Problem, of_a: bool, of_b: bool, *, by_torch: bool) -> Iterator[Problem]:
    """The products that give these operands' gradients."""
    if problem.a.dtype.itemsize == 1 or (problem.groups and problem.groups.side == "k"):
        return
    a, b, out = problem.specs()
    gradient = TensorSpec.contiguous(out.shape, a.dtype)
    # A gradient lies as its operand does, except in torch's batches.
    is_transposed = problem.b.layout == "t" and not (by_torch and len(a.shape) > 2)
    for_b = (_mt(gradient), a) if is_transposed else (_mt(a), gradient)
    calls = [Call((gradient, _mt(b)))] * of_a + [Call(for_b)] * of_b
    if of_a and problem.up:  # the second weight's share is added to the first's
        calls.append(Call.fused(gradient, _mt(b), TensorSpec.contiguous(a.shape, a.dtype)))
    mode = modes.INVARIANT * bool(problem.split_length)
    for call in calls:
        if problem.groups:
            call = Call((*call.tensors, problem.call().named["offs"]), op=GROUPED)
        yield lower(call._replace(mode=mode, precision=problem.precision))


def _mt(x: TensorSpec) -> TensorSpec:
    (*batch, rows, cols), (*steps, down, across) = x.shape, x.strides
    return x._replace(shape=(*batch, cols, rows), strides=(*steps, across, down))
