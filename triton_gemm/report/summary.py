"""A run's means, wins and losses, for the terminal, the reports and the README."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, median
from typing import NamedTuple

from triton_gemm.report import display
from triton_gemm.report.results import BASELINE, OURS, Result, Run, Trial

WIN, TIE, LOSS = "win", "tie", "loss"

# The error that precision="fp32" promises, relative to cuBLAS's (docs/precision.md).
_LEAST_LIMIT = 2.0**-21
_LONGEST_PROMISED_K = 16384


class Comparison(NamedTuple):
    """Our kernel against one rival on one shape."""

    result: Result
    ratio: float  # the rival's time over ours
    our_us: float
    their_us: float
    config: str  # ours

    @classmethod
    def of(cls, result: Result, rival: str = BASELINE) -> "Comparison | None":
        """None unless both have a speed."""
        ours, theirs = result.timed(OURS), result.timed(rival)
        if not (ours and ours.time_us and theirs and theirs.time_us):
            return None
        # The saved ratios have more digits than the times.
        exact = ours.ratio and theirs.ratio and ours.ratio / theirs.ratio
        ratio = exact or theirs.time_us / ours.time_us
        return cls(result, ratio, ours.time_us, theirs.time_us, ours.config or display.ABSENT)

    @property
    def noise(self) -> float:
        return self.result.noise or 0.0

    @property
    def outcome(self) -> str:
        return outcome_of(self.ratio - 1, self.noise)


@dataclass(frozen=True)
class SuiteSummary:
    """A group of shapes against one rival. The statistics need at least one comparison."""

    name: str
    results: Sequence[Result]
    comparisons: list[Comparison]  # the worst first

    @classmethod
    def of(cls, name: str, results: Sequence[Result], rival: str = BASELINE) -> "SuiteSummary":
        """Against an optional rival, only the shapes that it was asked to run count."""
        results = [result for result in results if _was_asked(result, rival)]
        comparisons = filter(None, (Comparison.of(result, rival) for result in results))
        return cls(name, results, sorted(comparisons, key=lambda c: c.ratio))

    @property
    def mean(self) -> float:
        return geometric_mean(c.ratio for c in self.comparisons)

    @property
    def outcome(self) -> str:
        return outcome_of(self.mean - 1, fmean(c.noise for c in self.comparisons))

    @property
    def noise(self) -> tuple[float, float]:
        """The median and the maximum."""
        noises = [c.noise for c in self.comparisons]
        return median(noises), max(noises)

    @property
    def wrong(self) -> int:
        """How many shapes the mean leaves out because our Triton kernel was wrong."""
        return sum(any(e.wrong and e.name == OURS for e in r.entries) for r in self.results)

    @property
    def skipped(self) -> int:
        return sum(bool(result.skipped) for result in self.results)

    def count(self, outcome: str) -> int:
        return sum(c.outcome == outcome for c in self.comparisons)

    def sentence(self, rival: str) -> str:
        parts = []
        if self.comparisons:
            parts += [
                f"geometric mean {self.mean:.3f}",
                f"worst {self.comparisons[0].ratio:.3f}",
                f"slower than {rival} on {self.count(LOSS)} of {len(self.comparisons)}",
                f"tied on {self.count(TIE)}",
            ]
        if self.wrong:
            parts.append(f"{self.wrong} WRONG and in no mean")
        against = "" if rival == BASELINE else f" against {rival}"
        return f"{self.name}{against}: {', '.join(parts)}"


def by_suite(run: Run, rival: str = BASELINE) -> list[SuiteSummary]:
    suites: dict[str, list[Result]] = {}
    for result in run.results:
        if _was_asked(result, rival):
            suites.setdefault(display.suite_name(result.case.suite), []).append(result)
    return [SuiteSummary.of(name, results, rival) for name, results in suites.items()]


class AccuracyRow(NamedTuple):
    """The float32 routes on one kind of input, at one shape."""

    kind: str
    k: int
    trials: dict[str, Trial]  # by route

    def error(self, route: str) -> float | None:
        trial = self.trials.get(route)
        return trial.worst if trial and not trial.wrong else None

    def ratio(self, route: str) -> float | None:
        trial = self.trials.get(route)
        return trial.ratio if trial and not trial.wrong else None

    @property
    def limit(self) -> float | None:
        """The largest error that "fp32" may have. None if it did not run, or K is too long."""
        theirs = self.error(BASELINE)
        if theirs is None or "fp32" not in self.trials or self.k > _LONGEST_PROMISED_K:
            return None
        return max(2 * theirs, _LEAST_LIMIT)

    @property
    def within_limit(self) -> bool:
        ours, limit = self.error("fp32"), self.limit
        return ours is not None and limit is not None and ours <= limit


def accuracy_rows(result: Result) -> list[AccuracyRow]:
    by_kind: dict[str, dict[str, Trial]] = {}
    for trial in result.trials:
        by_kind.setdefault(trial.kind, {})[trial.route] = trial
    return [AccuracyRow(kind, result.case.k, trials) for kind, trials in by_kind.items()]


def accuracy_sentence(found: Sequence[AccuracyRow]) -> str:
    parts = []
    if timed := sorted((ratio, row.kind) for row in found if (ratio := row.ratio("fp32"))):
        least, most = (f"{ratio:.2f} ({kind})" for ratio, kind in (timed[0], timed[-1]))
        parts.append(f"fp32 has from {least} to {most} times cuBLAS's speed.")
    if limited := [row for row in found if row.limit]:
        outside = [row.kind for row in limited if not row.within_limit]
        count = f"{len(limited) - len(outside)} of {display.counted(len(limited), 'kind')}"
        others = f", and OUTSIDE it on {', '.join(outside)}" if outside else ""
        parts.append(f"fp32's error is within its limit on {count} of input{others}.")
    wrong = [f"{t.route} on {t.kind}" for row in found for t in row.trials.values() if t.wrong]
    if wrong:
        parts.append(f"WRONG: {', '.join(wrong)}.")
    return " ".join(parts)


class Tally(NamedTuple):
    """Counts of shapes, by whether all of this project's kernels agreed with float64."""

    right: int
    wrong: int
    skipped: int

    @classmethod
    def of(cls, run: Run) -> "Tally":
        checked = [result for result in run.results if result.entries]
        wrong = sum(result.wrong for result in checked)
        return cls(len(checked) - wrong, wrong, len(run.results) - len(checked))

    def __str__(self) -> str:
        return f"{self.right} right, {self.wrong} wrong, {self.skipped} skipped"


def outcome_of(gain: float, noise: float) -> str:
    return TIE if abs(gain) <= noise else WIN if gain > 0 else LOSS


def _was_asked(result: Result, rival: str) -> bool:
    return rival in (BASELINE, *result.left_out, *(entry.name for entry in result.entries))
