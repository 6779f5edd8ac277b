"""Which rows `tune` and `bench` measure, and in which order (docs/reference/command.md).

A recording has a row for each layer at each number of tokens. The rows of one layer are a family,
and a few of its lengths stand for the others.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.precompile.lengths import varying_sides
from triton_gemm.tuning import baseline_formula
from triton_gemm.tuning.store import bucket
from triton_gemm.workloads.case import Case

LENGTHS = 5  # measured in each family, unless the user asks for more


@dataclass(eq=False)
class Row:
    case: Case
    is_named: bool = False  # it was given with no count, so it is always measured
    problem: Problem | None = None  # None if the GPU cannot run it
    torch_us: float = 0  # estimated, for one call
    share: float = 0  # of the estimated time of the counted rows, or of all if none has a count
    side: str = "m"  # the one whose length varies in its family
    nearby: list["Row"] = field(default_factory=list)  # unmeasured rows that this one stands for

    @property
    def length(self) -> int:
        return getattr(self.case, self.side)

    @property
    def calls(self) -> int:
        return 1 if self.case.count is None else self.case.count

    @property
    def cost_us(self) -> float:
        return self.calls * self.torch_us


class Agenda(NamedTuple):
    rows: list[Row]  # to be measured, in this order
    everything: list[Row]

    @classmethod
    def of(cls, cases: Sequence[Case], device: Device, lengths: float = LENGTHS) -> "Agenda":
        """Named rows that their family would leave out come last."""
        rows = _rows(cases, device)
        buckets_us: dict[Row, float] = {}  # the time that each chosen row stands for
        named: list[Row] = []
        for family in _families([row for row in rows if row.problem]):
            chosen = _choose(family, lengths)
            buckets_us |= {row: row.cost_us for row in chosen}
            for row in (row for row in family if row not in buckets_us):
                if nearest := _nearest(row, chosen):
                    buckets_us[nearest] += row.cost_us
                if row.is_named:
                    named.append(row)
                elif nearest:
                    nearest.nearby.append(row)
        unsupported = [row for row in rows if not row.problem]
        first = sorted(buckets_us, key=lambda row: -buckets_us[row])
        return cls(unsupported + first + sorted(named, key=lambda row: -row.cost_us), rows)


def _rows(cases: Sequence[Case], device: Device) -> list[Row]:
    """Each case once, with the calls of all its repeats."""
    merged: dict[Case, Row] = {}
    for case in cases:
        row = merged.setdefault(case, Row(replace(case, count=None)))
        if case.count is None:
            row.is_named = True
        else:
            row.case = replace(case, count=(row.case.count or 0) + case.count)
    rows = list(merged.values())
    for row in rows:
        if not row.case.unsupported_on(device):
            row.problem = row.case.problem()
            row.torch_us = baseline_formula.torch_us(row.problem, device)
    counted = [row for row in rows if row.case.count] or rows
    total_us = sum(row.cost_us for row in counted) or 1
    for row in counted:
        row.share = row.cost_us / total_us
    return rows


def _families(rows: Sequence[Row]) -> list[list[Row]]:
    """A row whose layout suggests another side than M joins the larger of its two families."""
    options = {row: dict(_possible_families(row)) for row in rows}
    sizes = Counter(family for found in options.values() for family in found)
    families: dict[Case, list[Row]] = {}
    for row, found in options.items():
        family = max(found, key=sizes.__getitem__)
        row.side = found[family]
        families.setdefault(family, []).append(row)
    return [sorted(family, key=lambda row: row.length) for family in families.values()]


def _possible_families(row: Row) -> Iterator[tuple[Case, str]]:
    """Each as a case without the sides that vary, and one of those sides."""
    assert row.problem
    # A rotary embedding is an outer product, in which N counts the tokens.
    for sides in ("m", *varying_sides(row.problem), *("n",) * (row.case.k == 1)):
        m, n, k = (0 if side in sides else getattr(row.case, side) for side in "mnk")
        # In a batch or a transposed view, strides change with the length.
        yield replace(row.case, m=m, n=n, k=k, strides=_without_sizes(row.problem)), sides[0]


def _without_sizes(problem: Problem) -> str:
    return " ".join(f"{x.layout}{x.base_aligned:d}" for x in problem.operands)


def _choose(family: Sequence[Row], lengths: float) -> list[Row]:
    """The median of each bucket, the costliest bucket first, and then the costliest other rows."""
    if len(family) <= lengths:
        return list(family)
    buckets: dict[int, list[Row]] = {}
    for row in family:
        buckets.setdefault(bucket(row.length), []).append(row)
    by_cost = sorted(buckets.values(), key=lambda rows: -sum(row.cost_us for row in rows))
    ranked = [*map(_median, by_cost), *sorted(family, key=lambda row: -row.cost_us)]
    return list(dict.fromkeys(ranked))[: int(lengths)]


def _median(rows: Sequence[Row]) -> Row:
    """Weighted by time."""
    so_far = list(accumulate(row.cost_us for row in rows))
    return next(row for row, us in zip(rows, so_far, strict=True) if 2 * us >= so_far[-1])


def _nearest(row: Row, chosen: Sequence[Row]) -> Row | None:
    """Within its bucket, since a tuning record serves no M outside it."""
    near = (x for x in chosen if bucket(x.length) == bucket(row.length))
    return min(near, key=lambda x: abs(math.log(x.length / row.length)), default=None)
