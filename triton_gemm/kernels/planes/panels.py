"""Cuts a product into panels that take the same scratch in turn, where the whole needs too much."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from triton_gemm.kernels.padded import float32_room, round_up
from triton_gemm.problem import VECTOR_BYTES, Operand, Problem

_LINE_UNIT = 128
_MOST_PANELS = 512
_LEAST_PANEL_SIDE = 1024  # or splitting again for each panel would take longer than multiplying


class Panel(NamedTuple):
    problem: Problem
    offsets: tuple[int, ...]  # in bytes, into a, b and out


def panel_sides(problem: Problem, scratch_bytes: Callable[[Problem], int]) -> list[int] | None:
    """A panel's extent along each batch dimension, M and N. None if K is too long for them."""
    whole, limit = _sides(problem), float32_room(problem)
    sides, origin = whole.copy(), [0] * len(whole)
    while scratch_bytes(_panel(problem, origin, sides).problem) > limit:
        # Batches go first: halving M or N means splitting the other operand twice.
        batch_dims = [dim for dim in range(len(problem.batch)) if sides[dim] > 1]
        dim = batch_dims[0] if batch_dims else max(-2, -1, key=sides.__getitem__)
        sides[dim] = round_up(-(-sides[dim] // 2), 1 if batch_dims else _LINE_UNIT)
        if not batch_dims and sides[dim] < _LEAST_PANEL_SIDE:
            return None
    count = math.prod(-(-size // side) for size, side in zip(whole, sides, strict=True))
    return sides if count <= _MOST_PANELS else None


def cut_into_panels(problem: Problem, sides: list[int]) -> list[Panel]:
    starts = (range(0, size, side) for size, side in zip(_sides(problem), sides, strict=True))
    return [_panel(problem, list(start), sides) for start in itertools.product(*starts)]


def _sides(problem: Problem) -> list[int]:
    return [*problem.batch, problem.m, problem.n]


def _panel(problem: Problem, start: list[int], sides: list[int]) -> Panel:
    ends = zip(_sides(problem), start, sides, strict=True)
    *batch, m, n = (min(side, size - first) for size, first, side in ends)
    *matrix, row, col = start

    def part(x: Operand, corner: tuple[int, int], rows: int, cols: int) -> tuple[Operand, int]:
        steps = zip((*matrix, *corner), x.strides, strict=True)
        offset = x.dtype.itemsize * sum(index * stride for index, stride in steps)
        aligned = x.base_aligned and offset % VECTOR_BYTES == 0
        return replace(x, rows=rows, cols=cols, base_aligned=aligned), offset

    a, a_offset = part(problem.a, (row, 0), m, problem.k)
    b, b_offset = part(problem.b, (0, col), problem.k, n)
    out, out_offset = part(problem.out, (row, col), m, n)
    panel = Problem(tuple(batch), a, b, out, problem.precision)
    return Panel(panel, (a_offset, b_offset, out_offset))
