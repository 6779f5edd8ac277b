"""Fits the cost model to measured timings, and scores its choices. Needs no GPU."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from bench import survey
from triton_gemm.core.device import PRESETS
from triton_gemm.tuning import cost_model, formula, selection
from triton_gemm.tuning.features import Sizes, stacked
from triton_gemm.tuning.store import Records
from triton_gemm.workloads import shapes

_H100 = PRESETS["h100"]
_ROUNDS, _STEPS = 4, 10
_PULL = 0.02  # pulls weights toward their defaults where the timings say little
_KIN_PULL = 0.05  # pulls TMA paths toward their joint fit, and a variant toward its base path
_OUTLIER = 0.15  # log errors past this count linearly
_FORGIVEN = 0.9  # the discount on an error common to a shape's configs: it changes no choice
_FOCUS = 5.0  # how much more the close contenders count
# Random shapes are mostly small or thin, and real ones mostly are not.
_LARGE_WEIGHT, _SUITE_WEIGHT = 1.5, 2.0


class _Timing(NamedTuple):
    shape: Any  # the shape's index
    weight: Any
    traits: Any
    sizes: Sizes
    log_us: Any


def fit_formula(timings: list[_Timing]) -> dict[str, Any]:
    # Each formula has features of its own, so only the timings of one can be stacked with them.
    whole = stacked([timing._replace(traits=()) for timing in timings])
    shape, paths = whole.shape.astype(int), np.array([t.traits.usage.path for t in timings])
    batches = {p: stacked([t for t in timings if t.traits.usage.path == p]) for p in set(paths)}

    defaults = {path: np.log(cost_model.formula_of(path).Weights()) for path in sorted(batches)}
    importance, start = _contention(whole, whole.log_us), np.log(formula.Weights())
    by_tma = np.array([path.startswith(("tma", "gluon", "planes")) for path in paths])
    kin = stacked([timing for timing, wanted in zip(timings, by_tma, strict=True) if wanted])
    kin_logs = _solve(kin, kin.log_us, importance[by_tma], start, start, _PULL)
    anchors = {
        path: (kin_logs, _KIN_PULL) if path in paths[by_tma] else (default, _PULL)
        for path, default in defaults.items()
    }

    logs = {path: anchor for path, (anchor, _) in anchors.items()}
    predicted, shared = whole.log_us.copy(), np.zeros(len(shape))
    for _ in range(_ROUNDS):
        for path, start in logs.items():
            if (resembled := path.rpartition(cost_model.VARIANT)[0]) in logs:
                anchors[path] = logs[resembled], _KIN_PULL
            rows, batch = paths == path, batches[path]
            target = batch.log_us + _FORGIVEN * shared[rows]
            logs[path] = _solve(batch, target, importance[rows], start, *anchors[path])
            predicted[rows] = _log_predictions(batch, logs[path])
        importance = _contention(whole, predicted) ** _FOCUS
        errors = np.bincount(shape, (predicted - whole.log_us) * importance)
        shared = errors[shape] / np.bincount(shape, importance)[shape]
    return {
        path: cost_model.formula_of(path).Weights(*(float(f"{x:.3g}") for x in np.exp(found)))
        for path, found in logs.items()
    }


def _contention(whole: _Timing, predicted: Any) -> Any:
    """A config matters if it is near the best, or if the model believes so."""
    shape, log_us = whole.shape.astype(int), np.stack([whole.log_us, predicted], axis=1)
    best = np.full((shape.max() + 1, 2), np.inf)
    np.minimum.at(best, shape, log_us)
    return np.exp(-np.min(log_us - best[shape], axis=1))


def _timings() -> Iterator[_Timing]:
    """The survey's timings, and the suites' timings from the shipped table."""
    sets = "fitting", "packed", "symmetric"
    measured = [(*timed, 1.0) for name in sets for timed in survey.timings(name)]
    for problem in dict.fromkeys(case.problem() for case in shapes.suite("all")):
        if problem.groups:  # grouped products use the weights of batched ones
            continue
        if record := next(selection.choices(problem, _H100, Records())).record:
            times = {config.unordered: us for config, us in reversed(record.timings)}
            measured.append((problem, times, _SUITE_WEIGHT))

    for shape, (problem, times, weight) in enumerate(measured):
        if problem.m >= 64 and min(problem.n, problem.k) >= 256:
            weight *= _LARGE_WEIGHT
        table, sizes = cost_model.table(problem, _H100), Sizes.of(problem)
        for (config, *_), traits in zip(table.designs, table.rows, strict=True):
            if config.unordered in times:
                yield _Timing(shape, weight, traits, sizes, np.log(times[config.unordered]))


def _solve(
    batch: _Timing, target: Any, importance: Any, start: Any, anchor: Any, pull: float
) -> Any:
    """Least squares on the weights' logarithms, which keeps them positive."""
    from scipy.optimize import least_squares

    def residuals(logs: Any) -> Any:
        errors = (_log_predictions(batch, logs) - target) * importance * batch.weight
        return np.concatenate([errors, pull * (logs - anchor)])

    return least_squares(residuals, start, loss="soft_l1", f_scale=_OUTLIER, max_nfev=_STEPS).x


def _log_predictions(batch: _Timing, logs: Any) -> Any:
    module = cost_model.formula_of(batch.traits.usage.path[0])
    return np.log(module.estimate(batch.traits, batch.sizes, module.Weights(*np.exp(logs)), _H100))


def save(file: Path, entries: dict[str, Any]) -> None:
    """As JSON with an entry on each line."""
    lines = (
        f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}"
        for name, value in entries.items()
    )
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    timings = list(_timings())
    weights = fit_formula(timings)
    save(cost_model.WEIGHTS, {path: row._asdict() for path, row in weights.items()})
    cost_model.forget()
    if not (scores := survey.scores("held-out")):
        print("Fitted. For a score, run `python -m bench.survey held-out` on an H100.")
        return
    mean, worst = geometric_mean(scores), min(scores)
    print(f"On held-out shapes the choice has {mean:.3f} of the best speed, at worst {worst:.3f}.")


if __name__ == "__main__":
    main()
