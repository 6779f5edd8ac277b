"""A recorded program's GPU time in its products, and how much of it a run has measured."""

from collections.abc import Sequence
from typing import NamedTuple

from triton_gemm.report import display
from triton_gemm.report.results import Nearby, Result, Run
from triton_gemm.report.summary import TIE, WIN, Comparison, SuiteSummary, outcome_of


class Spent(NamedTuple):
    """Over all the calls of one shape, and of the nearby lengths that it stands for."""

    comparison: Comparison
    calls: int
    their_us: float
    saved_us: float  # if our kernels run them all
    saved_by_enable_us: float

    @classmethod
    def of(cls, comparison: Comparison) -> "Spent":
        result = comparison.result
        calls, nearby = result.case.count or 0, result.nearby or Nearby(0, 0, 0, 0, 0, 0)
        saved_us = calls * (comparison.their_us - comparison.our_us)
        taken_us = 0 if result.why_left else saved_us
        return cls(
            comparison,
            _calls(result),
            calls * comparison.their_us + nearby.calls * nearby.their_us,
            saved_us + nearby.calls * (nearby.their_us - nearby.our_us),
            taken_us + nearby.calls * (nearby.their_us - nearby.enabled_us),
        )


class Change(NamedTuple):
    """In the program's time. A loss is a negative saving."""

    saved_us: float
    share: float  # of cuBLAS's time, without its sign
    outcome: str

    def __str__(self) -> str:
        return f"{display.duration(abs(self.saved_us))} {'saved' if self.saved_us >= 0 else 'lost'}"


class Saving(NamedTuple):
    shapes: list[Spent]
    untimed_calls: int  # of wrong and skipped shapes

    @classmethod
    def of(cls, results: Sequence[Result]) -> "Saving | None":
        """None unless a shape has both a count and a speed."""
        spent = map(Spent.of, SuiteSummary.of("", results).comparisons)
        untimed = sum(_calls(result) for result in results if not Comparison.of(result))
        return cls(shapes, untimed) if (shapes := [x for x in spent if x.their_us]) else None

    @property
    def calls(self) -> int:
        return sum(shape.calls for shape in self.shapes)

    @property
    def their_us(self) -> float:
        return sum(shape.their_us for shape in self.shapes)

    @property
    def by_all(self) -> Change:
        """If our kernels run every product, as after `tg.convert`."""
        return self._change([shape.saved_us for shape in self.shapes])

    @property
    def by_wins(self) -> Change:
        return self._change([x.saved_us * (x.comparison.outcome == WIN) for x in self.shapes])

    @property
    def by_enable(self) -> Change | None:
        """None for a run that did not note which shapes `tg.enable()` takes."""
        if any(shape.comparison.result.why_left is None for shape in self.shapes):
            return None
        return self._change([shape.saved_by_enable_us for shape in self.shapes])

    def changes(self) -> dict[str, Change]:
        """By their headings, the main one first."""
        found = {
            "With tg.enable()": self.by_enable,
            "With every product on our kernels": self.by_all,
        }
        return {heading: change for heading, change in found.items() if change}

    def detail(self, change: Change) -> str:
        text = (
            f"{change.share:.1%} of the {display.duration(self.their_us)} "
            f"that cuBLAS takes for {display.counted(self.calls, 'call')}"
        )
        if change.saved_us and change.outcome == TIE:
            text += ", which is within the noise"
        if self.untimed_calls:
            text += f"; wrong or skipped shapes leave out {self.untimed_calls:,} more"
        return text

    def _change(self, savings_us: Sequence[float]) -> Change:
        changed = (shape for shape, us in zip(self.shapes, savings_us, strict=True) if us)
        noise_us = sum(shape.their_us * shape.comparison.noise for shape in changed)
        saved_us = sum(savings_us)
        return Change(saved_us, abs(saved_us) / self.their_us, outcome_of(saved_us, noise_us))


def coverage(run: Run) -> str | None:
    """None unless the run has measured only some of the rows that it was given."""
    measured = [result for result in run.results if not result.skipped]
    if run.rows is None or len(measured) >= run.rows:
        return None
    share = sum(result.share or 0 for result in measured)
    text = (
        f"Only {len(measured):,} of {display.counted(run.rows, 'shape')} measured, "
        f"covering {display.part(share)} of their estimated GPU time."
    )
    timed = list(filter(Comparison.of, measured))
    if nearby := [result.nearby for result in timed if result.nearby]:
        share = sum(each.share or 0 for each in timed) + sum(each.share for each in nearby)
        text += (
            f" With {sum(each.rows for each in nearby):,} more that are estimated from a nearby "
            f"length, the time saved covers {display.part(share)}."
        )
    return text


def _calls(result: Result) -> int:
    return (result.case.count or 0) + (result.nearby.calls if result.nearby else 0)
