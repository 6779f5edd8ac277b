"""The project's targets on an H100, each beside its figure in a run."""

import operator
from collections.abc import Iterator
from statistics import geometric_mean
from typing import NamedTuple

from bench.figures import HOST_CASES
from triton_gemm.report import shapes
from triton_gemm.report.results import INDUCTOR, Run
from triton_gemm.report.summary import Standing

# torch's time over ours: the least for the geometric mean, and for the worst shape.
_SUITE_TARGETS = {
    "large": (1.00, 0.95),
    "waves": (0.98, 0.92),
    "decode": (1.07, 0.95),
    "odd": (3.5, 1.8),
    "batched": (1.3, 0.95),
}
_FIGURE_TARGETS = {
    "seconds to tune, empty compile cache": ("<", 20.0),
    "seconds to tune, warm compile cache": ("<", 3.0),
    "new M: kernels": ("<=", 16),
    "new M: 99th percentile us": ("<", 1000),
}
LADDER_CASE = shapes.suite("ladder")[0]  # 4096 cubed
INDUCTOR_CASES = [shapes.suite(name)[end] for name in _SUITE_TARGETS for end in (0, -1)]
_COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


class Target(NamedTuple):
    name: str
    comparison: str
    limit: float
    figure: float | None

    @property
    def status(self) -> str:
        if self.figure is None:
            return "not measured"
        return "met" if _COMPARISONS[self.comparison](self.figure, self.limit) else "MISSED"

    def __str__(self) -> str:
        figure = "-" if self.figure is None else f"{self.figure:.3f}"
        return f"{self.name:<44}{self.comparison:>3} {self.limit:<7g}{figure:>8}  {self.status}"


def targets(run: Run) -> Iterator[Target]:
    for suite, (mean, worst) in _SUITE_TARGETS.items():
        ratios = run.ratios(suite)
        whole = len(ratios) == len(shapes.suite(suite))  # a wrong or skipped shape has no ratio
        yield Target(
            f"{suite}, geometric mean", ">=", mean, geometric_mean(ratios) if whole else None
        )
        yield Target(f"{suite}, worst shape", ">=", worst, min(ratios) if whole else None)
    yield _inductor_target(run)
    yield from _ladder_targets(run)
    for path in HOST_CASES:
        theirs, ours = (run.figures.get(f"host us, {path}, {who}") for who in ("torch", "ours"))
        ratio = theirs / ours if theirs and ours else None
        yield Target(f"host time, {path}: torch's over ours", ">=", 1.0, ratio)
    for name, (comparison, limit) in _FIGURE_TARGETS.items():
        yield Target(name, comparison, limit, run.figures.get(name))


def _inductor_target(run: Run) -> Target:
    results = [result for result in run.results if result.case in INDUCTOR_CASES]
    standing = Standing.of("", results, INDUCTOR)
    mean = standing.mean if len(standing.duels) == len(INDUCTOR_CASES) else None
    return Target("Inductor's time over ours, geometric mean", ">=", 1.0, mean)


def _ladder_targets(run: Run) -> Iterator[Target]:
    entries = {e.name: e for r in run.results if r.case == LADDER_CASE for e in r.entries}

    def conflicts(rung: str) -> float | None:
        counters = entries[f"cuda {rung}"].counters if f"cuda {rung}" in entries else {}
        names = ("load_bank_conflicts", "store_bank_conflicts")
        return sum(counters[name] for name in names) if counters.keys() >= set(names) else None

    top = entries.get("cuda double_buffered")
    yield Target("ladder, top rung at 4096 cubed", ">=", 0.92, top.ratio if top else None)
    for rung in ("padded", "swizzled"):
        before, after = conflicts("vectorized"), conflicts(rung)
        # The counter also takes in clashes with other blocks' global loads, so it never reads 0.
        left = after / before if before and after is not None else None
        yield Target(f"ladder, {rung}: share of conflicts left", "<", 0.02, left)
