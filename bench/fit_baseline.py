"""Fits the estimate of torch's time, and the margin that `tg.enable()` asks for. Needs no GPU."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from bench import baseline_survey, fit
from bench.baseline_survey import Timing
from triton_gemm.core.device import PRESETS
from triton_gemm.tuning import baseline_formula, cost_model, selection, verdicts
from triton_gemm.tuning.baseline_formula import Weights
from triton_gemm.tuning.store import Records

LOSS = 0.97  # a ratio between this and 1 is within the noise of the timings
HELD_OUT_SEEDS = baseline_survey.SEEDS[-2:]

_H100 = PRESETS["h100"]
_MOST_LOSSES = 0.01  # as a share of the products that are taken
_LEAST_LOSS_US = 0.25  # of the GPU's time; the host saves ten times that on each product
_LEAST_MARGIN = 1.05
_MARGIN_OF_ONE_TIMING = 2.0  # the fewer a kind's timings, the less they show of its worst cases
_FEWEST_TIMINGS = 5


class _Row(NamedTuple):
    arithmetic_us: float
    memory_us: float
    matrices: int
    torch_us: float
    ratio: float
    predicted_us: float  # ours; infinite if the product is left whatever the estimates


class Score(NamedTuple):
    ratios: list[float]  # of every product
    taken: list[float]

    def __str__(self) -> str:
        mean = geometric_mean(self.taken) ** (len(self.taken) / len(self.ratios))
        return (
            f"Of {len(self.ratios)} held-out products, {len(self.taken)} are taken. "
            f"{sum(x < LOSS for x in self.taken)} of those are under {LOSS}, and the worst is "
            f"{min(self.taken):.2f}. The mean is {mean:.2f}.\nIf all were taken, "
            f"{sum(x < LOSS for x in self.ratios)} would be under {LOSS}, the worst would be "
            f"{min(self.ratios):.2f}, and the mean {geometric_mean(self.ratios):.2f}."
        )


def _timings(*, held_out: bool) -> Iterator[Timing]:
    return (t for t in baseline_survey.timings() if (t.seed in HELD_OUT_SEEDS) == held_out)


def fit_weights() -> dict[str, Weights]:
    rows = defaultdict(list)
    for _, case, ours_us, torch_us in _timings(held_out=False):
        problem = case.problem()
        config = next(selection.choices(problem, _H100, Records())).config
        is_left = verdicts.why_not_planned(problem, _H100)  # but the summary estimates it
        predicted_us = math.inf if is_left else cost_model.predicted_us(problem, _H100, config)
        sizes = *baseline_formula.rooflines_us(problem, _H100), problem.matrices
        row = _Row(*sizes, torch_us, torch_us / ours_us, predicted_us)
        rows[baseline_formula.kind_of(problem)].append(row)
    return {kind: _fit(rows[kind]) for kind in sorted(rows) if len(rows[kind]) >= _FEWEST_TIMINGS}


def _fit(rows: list[_Row]) -> Weights:
    from scipy.optimize import least_squares

    *sizes, torch_us, ratios, predicted_us = np.array(rows).T

    def estimates(logs: np.ndarray) -> np.ndarray:
        return baseline_formula.estimate(Weights(*np.exp(logs)), *sizes)

    start = np.log(Weights()[:-1])
    logs = least_squares(
        lambda logs: np.append(np.log(estimates(logs) / torch_us), 0.1 * (logs - start)),
        start, loss="soft_l1", f_scale=0.05,
    ).x  # fmt: skip
    loses = (ratios < LOSS) & (torch_us / ratios - torch_us > _LEAST_LOSS_US)
    counts = np.isfinite(predicted_us)
    margin = _margin((estimates(logs) / predicted_us)[counts], loses[counts])
    fitted = Weights(*(float(f"{x:.3g}") for x in np.exp(logs)))
    return fitted._replace(margin=round(margin + 0.005, 2))


def _margin(expected: np.ndarray, loses: np.ndarray) -> float:
    """The least expected ratio above which few enough products lose."""
    if len(expected) < _FEWEST_TIMINGS:
        return math.inf
    order = np.argsort(-expected)
    losses = np.cumsum(loses[order])
    allowed = np.flatnonzero(losses <= np.rint(_MOST_LOSSES * np.arange(1, len(order) + 1)))
    lowest = expected[order[allowed[-1]]] if len(allowed) else 2 * expected.max()
    return max(lowest, _LEAST_MARGIN + _MARGIN_OF_ONE_TIMING / math.sqrt(len(order)))


def score() -> Score:
    found = Score([], [])
    for _, case, ours_us, torch_us in _timings(held_out=True):
        found.ratios.append(torch_us / ours_us)
        if not verdicts.verdict(case.problem(), _H100, Records()).why_left:
            found.taken.append(torch_us / ours_us)
    return found


def main() -> None:
    entries = {
        kind: {name: x for name, x in weights._asdict().items() if math.isfinite(x)}
        for kind, weights in fit_weights().items()
    }
    fit.save(baseline_formula.WEIGHTS, entries)
    baseline_formula.fitted_weights.cache_clear()
    print(score())


if __name__ == "__main__":
    main()
