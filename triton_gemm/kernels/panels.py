"""Divides a product that needs too much scratch into panels, which take the same scratch in turn.

A panel has some of the matrices, rows and columns, or a run of K. Dividing M or N may mean copying
an operand again for each panel. Dividing K does not, but each run must add to the sums before it.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from triton_gemm.core.operand import LINE_BYTES, VECTOR_BYTES, Operand, round_up
from triton_gemm.core.problem import FLOATS, Problem
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.kernels.padded import Padded

# Panels start on multiples of these, which keeps their alignment and their blocks of scales. Each
# has two or more, so that none is a lone row, whose layout would be ambiguous.
_SIDE_UNIT, _DEPTH_UNIT = 128, 256
_MOST_PANELS = 4096
# Costs, as the bytes that DRAM moves in the same time: a panel's launches and its last wave, and
# one element of a run's sums, whose traffic the other SMs' arithmetic mostly hides.
_PANEL_COST, _SUM_COST = 45e6, 4


class Needs(NamedTuple):
    """A panel's scratch, in bytes."""

    a: int
    b: int
    other: int = 0


def divided(
    problem: Problem, room: float, needs: Callable[[Problem], Needs], least_side: int = 1
) -> list[Problem] | None:
    """The panels, of which the first is the largest. None if none are small enough.

    Neighbours share an a or a b where they can, and need then copy it only once.
    """
    if sum(needs(problem)) <= room:
        return [problem]
    most, counts, sums = _most_counts(problem), [1] * len(_sides(problem)), _sums(problem)
    most[-3:-1] = (
        min(count, max(1, side // least_side))
        for count, side in zip(most[-3:-1], (problem.m, problem.n), strict=True)
    )

    def needs_of(counts: list[int]) -> Needs:
        a, b, other = needs(_first_panel(problem, counts))
        return Needs(a, b, other + _scratch_of(sums) * (counts[-1] > 1))

    def fewest(dim: int, counts: list[int]) -> list[int]:
        """Along `dim`, from its count up: as few as fit, or else as many as there can be."""
        counts = counts.copy()
        while sum(needs_of(counts)) > room and counts[dim] < most[dim]:
            counts[dim] = min(_next_count(counts[dim]), most[dim])
        return counts

    for dim in range(len(problem.batch)):  # matrices go first, since they seldom share operands
        if sum(needs_of(counts := fewest(dim, counts))) <= room:
            return _panels(problem, counts)

    best_cost, best = math.inf, None
    for least, sides in sorted(_estimates(problem, needs_of(counts), room, most)):
        if least >= best_cost:
            break
        found = needs_of(trial := fewest(-1, [*counts[:-3], *sides]))
        if sum(found) <= room and (cost := _cost(problem, trial[-3:], *found[:2])) < best_cost:
            best_cost, best = cost, trial
    return _panels(problem, best) if best else None


def _estimates(
    problem: Problem, whole: Needs, room: float, most: list[int]
) -> Iterator[tuple[float, list[int]]]:
    """The least cost of each way to divide a matrix: that of panels with no padding."""
    for_a_run = max(room - _scratch_of(_sums(problem)), 1)
    for down, across in itertools.product(*map(_counts_to, most[-3:-1])):
        a, b, other = whole.a / down, whole.b / across, whole.other / (down * across)
        runs = 1 if a + b + other <= room else max(2, math.ceil((a + b) / for_a_run))
        if runs <= most[-1] and down * across * runs <= _MOST_PANELS:
            counts = [down, across, runs]
            yield _cost(problem, counts, a / runs, b / runs), counts


def _cost(problem: Problem, counts: list[int], a_bytes: float, b_bytes: float) -> float:
    """Of one matrix. N is the inner loop, so b is copied for each panel unless N is whole."""
    down, across, runs = counts
    a_copies, b_copies = runs * down, runs * (down * across if across > 1 else 1)
    sums = (runs - 1) * problem.m * problem.n * _SUM_COST
    return a_copies * a_bytes + b_copies * b_bytes + sums + down * across * runs * _PANEL_COST


def _counts_to(most: int) -> Iterator[int]:
    count = 1
    while count < most:
        yield count
        count = _next_count(count)
    yield most


def _next_count(count: int) -> int:
    return count + 1 + count // 16


def _sides(problem: Problem) -> list[int]:
    return [*problem.batch, problem.m, problem.n, problem.k]


def _units(problem: Problem) -> list[int]:
    return [*[1] * len(problem.batch), _SIDE_UNIT, _SIDE_UNIT, _DEPTH_UNIT]


def _most_counts(problem: Problem) -> list[int]:
    """Offsets, packed blocks, row reductions and a triangle all count from the whole's corner."""
    sides = {"m", "n"} - {problem.groups and problem.groups.side, problem.packing and "n"}
    if problem.symmetric or problem.epilogue.is_by_blocks:
        sides = set()
    may_divide = "m" in sides, "n" in sides, _sums(problem) is not None
    limits = zip(_sides(problem)[-3:], _units(problem)[-3:], may_divide, strict=True)
    batch = [1] if problem.groups else problem.batch
    return [*batch, *(max(1, -(-size // unit) // 2 * may) for size, unit, may in limits)]


def _extents(size: int, count: int, unit: int) -> Iterator[range]:
    """As equal as whole units allow, the longest first."""
    (each, longer), start = divmod(-(-size // unit), count), 0
    for i in range(count):
        yield range(start, min(start := start + (each + (i < longer)) * unit, size))


def _first_panel(problem: Problem, counts: list[int]) -> Problem:
    return _part(problem, *map(next, map(_extents, _sides(problem), counts, _units(problem))))


def _panels(problem: Problem, counts: list[int]) -> list[Problem] | None:
    if math.prod(counts) > _MOST_PANELS:
        return None
    *batch, rows, cols, runs = map(_extents, _sides(problem), counts, _units(problem))
    return [
        _part(_for_a_run(problem, run), *matrices, down, across, run)
        for *matrices, run, down, across in itertools.product(*batch, runs, rows, cols)
    ]


def _part(problem: Problem, *extents: range) -> Problem:
    *matrices, rows, cols, depth = extents
    a = _block(problem.a, matrices, rows, depth)
    weights = filter(None, (problem.b, problem.up))
    b, *up = (_block(x.transposed(), matrices, cols, depth).transposed() for x in weights)
    out, *inputs = (_block(x, matrices, rows, cols) for x in (problem.out, *problem.inputs))
    return replace(
        problem, batch=tuple(map(len, matrices)), a=a, b=b, up=up[0] if up else None, out=out,
        inputs=tuple(inputs),
    )  # fmt: skip


def _block(x: Operand, matrices: list[range], rows: range, cols: range) -> Operand:
    """If it has scales, it has K along its columns, and all of that."""
    corner = rows.start, cols.start
    if x.embedding:
        corner = rows.start >> x.embedding.pairs_rows, cols.start >> x.embedding.pairs_cols
    steps = zip((*(each.start for each in matrices), *corner), x.strides, strict=True)
    offset = x.offset + x.dtype.itemsize * sum(index * stride for index, stride in steps)
    if (scales := x.scales) and (sharing := x.format.scale_rows):
        scaled = range(rows.start // sharing, -(-rows.stop // sharing))
        scales = _block(scales, [], scaled, range(scales.cols))
    aligned = x.base_aligned and offset % VECTOR_BYTES == 0
    return replace(
        x, rows=len(rows), cols=len(cols), base_aligned=aligned, offset=offset, scales=scales
    )


def _sums(problem: Problem) -> Padded | None:
    """Where the runs of K add up: in out if that is wide enough. None if K cannot be divided."""
    epilogue, out = problem.epilogue, problem.out
    if epilogue.name != PLAIN.name or epilogue.adds_to_out or problem.a.dtype not in FLOATS:
        return None
    if problem.split_length or problem.groups or problem.packing:
        return None
    if epilogue.scalars and (epilogue.activation_name or "residual" in epilogue.inputs):
        return None
    if out.dtype.itemsize > 2:
        return Padded(out, problem.batch, 0)
    return Padded.like(out, problem.batch, torch.float32, by_columns=out.is_column_major)


def _scratch_of(sums: Padded | None) -> int:
    return round_up(sums.bytes, LINE_BYTES) if sums else 0


def _for_a_run(problem: Problem, run: range) -> Problem:
    """The first run adds the addend, the others the sums, and the last applies the activation."""
    if len(run) == problem.k or not (sums := _sums(problem)):
        return problem
    epilogue = problem.epilogue
    inputs = dict(zip(epilogue.inputs, problem.inputs, strict=True))
    if run.start:  # beta would scale an addend, but leaves a residual alone
        inputs.pop("addend", None)
        inputs = {"residual" if epilogue.scalars else "addend": sums.operand} | inputs
    if run.stop < problem.k:
        inputs = {name: x for name, x in inputs.items() if x.tensor != "residual"}
        epilogue, problem = PLAIN.but(scalars=epilogue.scalars), replace(problem, out=sums.operand)
    return replace(
        problem, epilogue=epilogue.but(inputs=tuple(inputs)), inputs=tuple(inputs.values()),
        scratch_bytes=_scratch_of(sums),
    )  # fmt: skip
