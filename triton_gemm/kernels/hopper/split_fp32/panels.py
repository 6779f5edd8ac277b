"""Divides a product that needs too much scratch into panels, which reuse the same scratch."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from triton_gemm.core.operand import VECTOR_BYTES, Operand, round_up
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.padded import float32_room

_SIDE_UNIT = 128
_MOST_PANELS = 512
_LEAST_PANEL_SIDE = 1024  # or splitting again for each panel would take longer than multiplying
# A layer's long operand is among a model's largest tensors, so scratch for all of it would show in
# the peak of memory. Two panels cost little there, since the short operand is split only once.
_LARGE_SCRATCH, _LONG_SIDE, _LONG_OVER_SHORT = 128 * 2**20, 4096, 4


def panel_sides(problem: Problem, scratch_bytes: Callable[[Problem], int]) -> list[int] | None:
    """A panel's extent along each batch dimension, M and N. None if K is too long for them."""
    whole, limit = _sides(problem), float32_room(problem)
    sides, origin = whole.copy(), [0] * len(whole)
    is_long = max(whole[-2:]) >= max(_LONG_SIDE, _LONG_OVER_SHORT * min(whole[-2:]))
    if is_long and (undivided := scratch_bytes(problem)) > _LARGE_SCRATCH:
        limit = min(limit, undivided - 1)
    while scratch_bytes(_panel(problem, origin, sides)) > limit:
        # Batches go first: halving both M and N means splitting an operand twice.
        batch_dims = [dim for dim in range(len(problem.batch)) if sides[dim] > 1]
        dim = batch_dims[0] if batch_dims else max(-2, -1, key=sides.__getitem__)
        sides[dim] = round_up(-(-sides[dim] // 2), 1 if batch_dims else _SIDE_UNIT)
        if not batch_dims and sides[dim] < _LEAST_PANEL_SIDE:
            return None
    count = math.prod(-(-size // side) for size, side in zip(whole, sides, strict=True))
    return sides if count <= _MOST_PANELS else None


def panels_of(problem: Problem, sides: list[int]) -> list[Problem]:
    starts = (range(0, size, side) for size, side in zip(_sides(problem), sides, strict=True))
    return [_panel(problem, list(start), sides) for start in itertools.product(*starts)]


def _sides(problem: Problem) -> list[int]:
    return [*problem.batch, problem.m, problem.n]


def _panel(problem: Problem, start: list[int], sides: list[int]) -> Problem:
    ends = zip(_sides(problem), start, sides, strict=True)
    *batch, m, n = (min(side, size - first) for size, first, side in ends)
    *matrix, row, col = start

    def part(x: Operand, corner: tuple[int, int], rows: int, cols: int) -> Operand:
        steps = zip((*matrix, *corner), x.strides, strict=True)
        offset = x.dtype.itemsize * sum(index * stride for index, stride in steps)
        aligned = x.base_aligned and offset % VECTOR_BYTES == 0
        return replace(x, rows=rows, cols=cols, base_aligned=aligned, offset=offset)

    a, b = part(problem.a, (row, 0), m, problem.k), part(problem.b, (0, col), problem.k, n)
    out, *inputs = (part(x, (row, col), m, n) for x in (problem.out, *problem.inputs))
    return replace(problem, batch=tuple(batch), a=a, b=b, out=out, inputs=tuple(inputs))
