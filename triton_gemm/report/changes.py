"""What changed between two runs.

The GPU's clock can move times by 10% between runs, but it moves ours and cuBLAS's alike. So a
shape is judged by its ratio to cuBLAS.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import NamedTuple

from triton_gemm.report import display
from triton_gemm.report.results import Result, Run
from triton_gemm.report.summary import LOSS, TIE, WIN, Comparison

# Two H100 runs of the same kernels can differ by over 2%, even if each measured less noise.
LEAST_NOISE = 0.03


class Pair(NamedTuple):
    old: Comparison
    new: Comparison

    @property
    def gain(self) -> float:
        return self.new.ratio / self.old.ratio

    @property
    def noise(self) -> float:
        return max(LEAST_NOISE, self.old.noise + self.new.noise)

    @property
    def outcome(self) -> str:
        within_noise = max(self.gain, 1 / self.gain) - 1 <= self.noise
        return TIE if within_noise else WIN if self.gain > 1 else LOSS


class StateChange(NamedTuple):
    result: Result
    old: str
    new: str


@dataclass(frozen=True)
class Changes:
    old: Run
    new: Run
    pairs: list[Pair]  # timed in both runs; the greatest loss first
    states: list[StateChange]  # such as from right to wrong
    added: int
    removed: int

    @classmethod
    def between(cls, old: Run, new: Run) -> "Changes":
        """Shapes are matched within a suite if they can be, and otherwise across suites."""
        in_suite = {result.case: result for result in old.results}
        anywhere = {replace(result.case, suite=""): result for result in old.results}
        pairs, states, added = [], [], 0
        for result in new.results:
            before = in_suite.get(result.case) or anywhere.get(replace(result.case, suite=""))
            if before is None:
                added += 1
                continue
            if _state(before) != _state(result):
                states.append(StateChange(result, _state(before), _state(result)))
            if (then := Comparison.of(before)) and (now := Comparison.of(result)):
                pairs.append(Pair(then, now))
        removed = anywhere.keys() - {replace(result.case, suite="") for result in new.results}
        return cls(old, new, sorted(pairs, key=lambda pair: pair.gain), states, added, len(removed))

    @property
    def slower(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.outcome == LOSS]

    @property
    def faster(self) -> list[Pair]:
        return [pair for pair in reversed(self.pairs) if pair.outcome == WIN]

    @property
    def warning(self) -> str | None:
        old, new = self.old.environment, self.new.environment
        differences = [
            f"{name} was {old.get(name, 'not recorded')} and is {new.get(name, 'not recorded')}"
            for name in new | old
            if old.get(name) != new.get(name)
        ]
        if not differences:
            return None
        what = "hardware differs" if old.get("gpu") != new.get("gpu") else "versions differ"
        return f"The {what}, which may explain a change: {'; '.join(differences)}."

    def sentences(self) -> Iterator[str]:
        if pairs := self.pairs:
            slower, faster = len(self.slower), len(self.faster)
            yield (
                f"Of {display.counted(len(pairs), 'shape')} timed in both runs, relative to "
                f"cuBLAS: {slower} slower, {faster} faster, "
                f"{len(pairs) - slower - faster} within the noise."
            )
            ours = geometric_mean(pair.new.our_us / pair.old.our_us for pair in pairs)
            theirs = geometric_mean(pair.new.their_us / pair.old.their_us for pair in pairs)
            yield f"On average our time moved by {ours - 1:+.1%} and cuBLAS's by {theirs - 1:+.1%}."
        else:
            yield "No shape was timed in both runs, so there are no speeds to compare."
        if broken := sum(change.result.wrong for change in self.states):
            yield f"Newly WRONG: {display.counted(broken, 'shape')}."
        if self.added or self.removed:
            yield f"Shapes in one run only: {self.added} in the new, {self.removed} in the old."


def _state(result: Result) -> str:
    return "skipped" if result.skipped else "WRONG" if result.wrong else "right"
