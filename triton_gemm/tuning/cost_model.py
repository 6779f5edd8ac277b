"""Ranks a problem's configs by predicted time, on any device. `formula` does the predicting.

What depends only on a problem's kind is kept as arrays with a row for each design, so that a
new size costs one evaluation for all of them.
"""

import functools
import json
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from triton_gemm import kernels
from triton_gemm.device import Device
from triton_gemm.kernels import Route
from triton_gemm.kernels.config import Config
from triton_gemm.problem import Problem
from triton_gemm.tuning import formula
from triton_gemm.tuning.formula import Weights
from triton_gemm.tuning.traits import Sizes, Traits, stacked

WEIGHTS = Path(__file__).parent / "tables" / "weights.json"
_NICHE_MARGIN = 0.04
_MAX_TABLES = 512


@dataclass(frozen=True, eq=False)
class Table:
    """A design is a config in all its tile orders, to which the model is blind."""

    designs: list[list[Config]]
    rows: list[Traits]
    traits: Traits
    weights: Weights
    device: Device


_tables: dict[Hashable, Table] = {}


def predictions(problem: Problem, device: Device) -> Iterator[tuple[Config, float]]:
    """Every legal config with its microseconds, the best first. Ties keep the families' order."""
    found = table(problem, device)
    for row, time_us in zip(*_ranking(found, Sizes.of(problem)), strict=True):
        for config in found.designs[row]:
            yield config, float(time_us)


@functools.lru_cache(maxsize=1024)
def _ranking(found: Table, sizes: Sizes) -> tuple[Any, Any]:
    times = np.zeros(len(found.designs))
    if sizes.written_bytes:
        times = formula.predict_us(found.traits, sizes, found.weights, found.device)
        times *= 1 + _NICHE_MARGIN * found.traits.demands.niche
    order = np.argsort(times, kind="stable")
    return order, times[order]


def rank(problem: Problem, device: Device) -> list[Config]:
    return [config for config, _ in predictions(problem, device)]


def predict_us(problem: Problem, device: Device, config: Config) -> float:
    """For a legal config."""
    return next(us for legal, us in predictions(problem, device) if legal == config)


def table(problem: Problem, device: Device) -> Table:
    routes = kernels.routes(problem, device)
    key = (device, routes[0].problem.kind, routes[-1].problem.kind, *(r.family for r in routes))
    if (found := _tables.get(key)) is None:
        if len(_tables) >= _MAX_TABLES:
            _tables.clear()
        found = _tables[key] = _build_table(routes, device)
    return found


@functools.cache
def fitted_weights() -> dict[str, Weights]:
    """By path. `python -m bench.fit` writes them."""
    return {path: Weights(**values) for path, values in json.loads(WEIGHTS.read_text()).items()}


def forget() -> None:
    """Read the weights again."""
    fitted_weights.cache_clear()
    _tables.clear()


def _build_table(routes: list[Route], device: Device) -> Table:
    designs: dict[str, list[Config]] = {}
    traits, weights, fitted = [], [], fitted_weights()
    for route in routes:
        for config in route.configs(device):
            if config.unordered not in designs:
                demands = route.family.demands(route.problem, device, config)
                traits.append(Traits.of(route.problem, device, config, demands))
                weights.append(fitted.get(demands.path, Weights()))
            designs.setdefault(config.unordered, []).append(config)
    return Table(list(designs.values()), traits, stacked(traits), stacked(weights), device)
