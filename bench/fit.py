"""Fits the cost model's weights to the survey's timings, and scores its choices. Needs no GPU."""

import json
from collections.abc import Iterable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from bench import survey
from triton_gemm.device import PRESETS
from triton_gemm.problem import Problem
from triton_gemm.tuning import cost_model, formula
from triton_gemm.tuning.formula import Weights
from triton_gemm.tuning.traits import Sizes, Traits, stacked

_H100 = PRESETS["h100"]
_ROUNDS = 4
_PULL = 0.03  # toward the defaults, for weights that the timings say little about
_OUTLIER = 0.15  # errors past this, in the logarithm, count linearly
_FORGIVEN = 0.8  # of an error that all of a shape's configs share, since that changes no choice
_FOCUS = 1.5  # how much more the close contenders count


class _Timing(NamedTuple):
    shape: Any  # its number
    traits: Traits
    sizes: Sizes
    log_us: Any


def fit(surveyed: Iterable[tuple[Problem, dict[str, float]]]) -> dict[str, Weights]:
    timings = list(_timings(surveyed))
    whole = stacked(timings)
    shape, paths = whole.shape.astype(int), whole.traits.demands.path
    batches = {p: stacked([t for t in timings if t.traits.demands.path == p]) for p in set(paths)}

    def behind_the_best(log_us: Any) -> Any:
        best = np.full(shape.max() + 1, np.inf)
        np.minimum.at(best, shape, log_us)
        return log_us - best[shape]

    logs = dict.fromkeys(sorted(batches), np.log(Weights()))
    predicted, shared = whole.log_us.copy(), np.zeros(len(shape))
    importance = np.exp(-behind_the_best(whole.log_us))
    for _ in range(_ROUNDS):
        for path, start in logs.items():
            rows, batch = paths == path, batches[path]
            target = batch.log_us + _FORGIVEN * shared[rows]
            logs[path] = _solve(batch, start, target, importance[rows])
            predicted[rows] = _log_predictions(batch, logs[path])
        # A config matters if it is near the best, or if the model believes so.
        behind = np.minimum(behind_the_best(whole.log_us), behind_the_best(predicted))
        importance = np.exp(-_FOCUS * behind)
        errors = np.bincount(shape, (predicted - whole.log_us) * importance)
        shared = (errors / np.bincount(shape, importance))[shape]
    return {path: Weights(*(float(f"{x:.3g}") for x in np.exp(logs[path]))) for path in logs}


def _timings(surveyed: Iterable[tuple[Problem, dict[str, float]]]) -> Iterator[_Timing]:
    for shape, (problem, times) in enumerate(surveyed):
        table, sizes = cost_model.table(problem, _H100), Sizes.of(problem)
        for (config, *_), traits in zip(table.designs, table.rows, strict=True):
            if config.unordered in times:
                yield _Timing(shape, traits, sizes, np.log(times[config.unordered]))


def _solve(batch: _Timing, start: Any, target: Any, importance: Any) -> Any:
    """Least squares on the weights' logarithms, which keeps them positive."""
    from scipy.optimize import least_squares

    def residuals(logs: Any) -> Any:
        errors = (_log_predictions(batch, logs) - target) * importance
        return np.concatenate([errors, _PULL * (logs - np.log(Weights()))])

    return least_squares(residuals, start, loss="soft_l1", f_scale=_OUTLIER, max_nfev=12).x


def _log_predictions(batch: _Timing, logs: Any) -> Any:
    return np.log(formula.predict_us(batch.traits, batch.sizes, Weights(*np.exp(logs)), _H100))


def save(weights: dict[str, Weights]) -> None:
    lines = (f"{json.dumps(path)}: {json.dumps(row._asdict())}" for path, row in weights.items())
    cost_model.WEIGHTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    cost_model.forget()


def main() -> None:
    save(fit(survey.timings("fitting")))
    for name in survey.SETS:
        if scores := survey.scores(name):
            mean, worst = geometric_mean(scores), min(scores)
            print(f"{name}: the choice has {mean:.3f} of the best speed, and at worst {worst:.3f}")


if __name__ == "__main__":
    main()
