"""The project's targets on an H100, each beside its figure in a run."""

import functools
import operator
from collections.abc import Iterable, Iterator
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

from bench.figures import HOST_CASES
from triton_gemm.report import accuracy, display, text
from triton_gemm.report.results import INDUCTOR, INVARIANT, Run
from triton_gemm.report.summary import SuiteSummary, accuracy_rows
from triton_gemm.workloads import shapes
from triton_gemm.workloads.case import Case

# torch's time over ours: the lowest allowed for the geometric mean, and for the worst shape.
_SUITE_TARGETS = {
    "large": (1.03, 0.98),
    "waves": (1.02, 0.95),
    "decode": (1.15, 0.96),
    "odd": (3.5, 1.8),
    "batched": (1.3, 0.95),
}
_OTHER_TARGETS = {"fp8": (1.00, 0.90), "int8": (1.5, 1.0), "grouped": (1.05, 0.95)}
_FUSED_TARGETS = (1.25, 1.05)
INVARIANT_TARGETS = {"decode": 0.90, "large": 0.95}  # in geometric mean
_FIGURE_TARGETS = {
    "seconds to tune, empty compile cache": ("<", 20.0),
    "seconds to tune, warm compile cache": ("<", 3.0),
    "new M: kernels": ("<=", 16),
    "new M: 99th percentile us": ("<", 1000),
    "untuned M: worst time with a store over that without": ("<=", 1.03),
}
LADDER_CASE = shapes.suite("ladder")[0]  # 4096 cubed
ACCURACY_CASE = shapes.suite("fp32")[0]  # also 4096 cubed
INDUCTOR_CASES = [cases[end] for cases in shapes.suites().values() for end in (0, -1)]
CUBLASLT_SUITES = (*_SUITE_TARGETS, "fp32", "fp32-small", "tf32", "int8")
INVARIANT_CASES = [case for name in INVARIANT_TARGETS for case in shapes.suite(name)]
_COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


class Goal(NamedTuple):
    """The lowest ratios that a suite may have. Each of `kinds` must reach them on `route`."""

    name: str
    suite: str
    mean: float
    worst: float
    kinds: tuple[str, ...] = ()
    route: str = "fp32"

    def figures(self, run: Run) -> tuple[float, float] | tuple[None, None]:
        """The least of the kinds' geometric means, and the worst shape of any."""
        results = [result for result in run.results if result.case.suite == self.suite]
        found = [row for result in results for row in accuracy_rows(result)]
        groups = [
            [ratio for row in found if row.kind == kind and (ratio := row.ratio(self.route))]
            for kind in self.kinds
        ] or [[result.ratio for result in results if result.ratio is not None]]
        if any(len(ratios) != len(shapes.suite(self.suite)) for ratios in groups):
            return None, None  # a wrong or skipped shape has no ratio
        return min(map(geometric_mean, groups)), min(map(min, groups))


FLOAT32_GOALS = [
    Goal("fp32 on normal, uniform, relu", "fp32", 3.0, 2.7, ("normal", "uniform", "relu")),
    Goal("fp32 on opposed scales", "fp32", 1.6, 1.2, ("opposed scales",)),  # all as bf16x6
    Goal("fp32 as ieee", "fp32", 0.80, 0.75, ("normal",), "ieee"),
    Goal("fp32-small", "fp32-small", 1.3, 0.95),
    Goal("tf32", "tf32", 0.95, 0.85),
]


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

    def cells(self) -> dict[str, str]:
        return {
            "Figure": self.name,
            "Target": f"{self.comparison} {self.limit:,g}",
            "Measured": display.number(self.figure, ",.4g" if (self.figure or 0) < 1e3 else ",.0f"),
            "State": self.status,
        }


class Tolerance(Target):
    """A limit on errors. Past it, a result is wrong."""


def none_wrong(is_wrong: Iterable[bool]) -> Tolerance:
    return Tolerance("wrong results", "<=", 0, sum(is_wrong))


def as_table(targets: Iterable[Target]) -> str:
    rows = [target.cells() for target in targets]
    return text.table([list(rows[0]), *(list(row.values()) for row in rows)], right=(1, 2))


def exit_status(targets: Iterable[Target]) -> int:
    """3 for a miss, after which `make record` goes on. A wrong result has 1, as a crash does."""
    missed = [target for target in targets if target.status == "MISSED"]
    return 1 if any(isinstance(target, Tolerance) for target in missed) else 3 * bool(missed)


@functools.cache
def programmes() -> dict[Case, accuracy.Programme]:
    """The kinds of input and the routes that the targets need, for each case."""
    needed: dict[Case, dict[str, list[str]]] = {}
    for goal in FLOAT32_GOALS:
        for case, kind in product(shapes.suite(goal.suite), goal.kinds):
            needed.setdefault(case, {}).setdefault(kind, []).append(goal.route)
    return {**needed, ACCURACY_CASE: accuracy.EVERYTHING}


def targets(run: Run) -> Iterator[Target]:
    limits = _SUITE_TARGETS | {"fused": _FUSED_TARGETS} | _OTHER_TARGETS
    for goal in (*(Goal(suite, suite, *least) for suite, least in limits.items()), *FLOAT32_GOALS):
        mean, worst = goal.figures(run)
        yield Target(f"{goal.name}, geometric mean", ">=", goal.mean, mean)
        yield Target(f"{goal.name}, worst shape", ">=", goal.worst, worst)
    yield _accuracy_target(run)
    yield _inductor_target(run)
    for suite, least in INVARIANT_TARGETS.items():
        ratios = invariant_ratios(run, suite)
        mean = geometric_mean(ratios) if ratios else None
        yield Target(f"batch-invariant {suite}, geometric mean", ">=", least, mean)
    yield from _ladder_targets(run)
    for path in HOST_CASES:
        theirs, ours = (run.figures.get(f"host us, {path}, {who}") for who in ("torch", "ours"))
        ratio = theirs / ours if theirs and ours else None
        yield Target(f"host time, {path}: torch's over ours", ">=", 1.0, ratio)
    yield from figure_targets(run)


def figure_targets(run: Run) -> Iterator[Target]:
    for name, (comparison, limit) in _FIGURE_TARGETS.items():
        yield Target(name, comparison, limit, run.figures.get(name))


def invariant_ratios(run: Run, suite: str) -> list[float]:
    """The ratios in batch-invariant mode. Empty unless every shape of the suite has one."""
    entries = [result.timed(INVARIANT) for result in run.results if result.case.suite == suite]
    ratios = [entry.ratio for entry in entries if entry and entry.ratio]
    return ratios if len(ratios) == len(shapes.suite(suite)) else []


def _accuracy_target(run: Run) -> Target:
    """Counts the errors past fp32's limit, over every shape and kind of input that was tried."""
    limited = [row for result in run.results for row in accuracy_rows(result) if row.limit]
    whole = {row.kind for row in limited} >= accuracy.EVERYTHING.keys()
    outside = sum(not row.within_limit for row in limited)
    figure = outside if outside or whole else None
    return Tolerance("fp32: inputs with an error past its limit", "<=", 0, figure)


def _inductor_target(run: Run) -> Target:
    """Our speed against Inductor's, on the plain 16-bit suites."""
    cases = [case for case in INDUCTOR_CASES if case.suite in _SUITE_TARGETS]
    results = [result for result in run.results if result.case in cases]
    suite = SuiteSummary.of("", results, INDUCTOR)
    mean = suite.mean if len(suite.comparisons) == len(cases) else None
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
        # The counter also includes conflicts with other blocks' global loads, so it never reads 0.
        left = after / before if before and after is not None else None
        yield Target(f"ladder, {rung}: share of conflicts left", "<", 0.02, left)
