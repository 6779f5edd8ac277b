"""Ranks a problem's configs by predicted time, on any device.

`cluster_formula` and `packed_formula` estimate that family's designs, and `formula` all others.
What depends only on a problem's kind is kept as arrays with a row for each design, so that a
new size costs one evaluation for all of them.
"""

import functools
import json
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from triton_gemm import kernels
from triton_gemm.core.device import Device
from triton_gemm.core.embedding import as_real
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import Route, repack
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.hopper import cluster
from triton_gemm.tuning import cluster_formula, formula, packed_formula
from triton_gemm.tuning.features import Features, Sizes, rounded_rows, stacked

WEIGHTS = Path(__file__).parent / "tables" / "weights.json"
VARIANT = ": "  # separates a path's name from that of a variant, such as 8-bit
# A rarely used design costs a compile, so it must save this fraction of the time, or this many us.
_NICHE_SHARE, _NICHE_US = 0.07, 10.0
_FORMULAS = {cluster.FAMILY.name: cluster_formula, cluster.PACKED_PATH: packed_formula}
_MAX_TABLES = 512
_MAX_RANKINGS = 4096
_NARROWEST_SPAN, _WIDEST_SPAN = 32, 1024

_Ranking = tuple[Any, Any]  # the rows of a table, the best first, and their microseconds


class _Part(NamedTuple):
    """The rows of a table that one formula estimates."""

    formula: ModuleType
    rows: list[int]
    traits: Features
    weights: Any


@dataclass(frozen=True, eq=False)
class Table:
    """A row for each design: a config in all its tile orders, which the model treats alike."""

    designs: list[list[Config]]
    rows: list[Features]
    parts: list[_Part]
    device: Device


_tables: dict[Hashable, Table] = {}
_rankings: dict[tuple[Table, Sizes], _Ranking] = {}
_ranked_spans: dict[Hashable, set[range]] = {}


def predictions(problem: Problem, device: Device) -> Iterator[tuple[Config, float]]:
    """Every legal config with its microseconds, the best first. Ties keep the families' order."""
    whole = _predictions(problem, device)
    panels = {
        way: parts for way in repack.WAYS if len(parts := kernels.panels_of(problem, way)) > 1
    }
    if not panels:
        return whole
    # A panel has other waves than the whole product. So one is priced, and all the copies added.
    times, real = dict(whole), as_real(problem)
    for way, parts in panels.items():
        traffic = repack.traffic(real, way, in_panels=True)
        copying_us = formula.copying_us(*traffic, formula.Weights(), device)
        for config, us in _predictions(parts[0], device):
            if not config.option("repack") and config.with_option("repack", way) in times:
                times[config.with_option("repack", way)] = us * len(parts) + float(copying_us)
    return iter(sorted(times.items(), key=lambda item: item[1]))


def _predictions(problem: Problem, device: Device) -> Iterator[tuple[Config, float]]:
    found = table(problem, device)
    for row, time_us in zip(*_ranking(found, problem), strict=True):
        for config in found.designs[row]:
            yield config, float(time_us)


def predicted_us(problem: Problem, device: Device, config: Config) -> float:
    """Infinite if the config is not among the predictions."""
    return next((us for each, us in predictions(problem, device) if each == config), math.inf)


def _ranking(found: Table, problem: Problem) -> _Ranking:
    sizes = Sizes.of(problem)
    if not sizes.written_bytes:
        return np.arange(len(found.designs)), np.zeros(len(found.designs))
    if (ranking := _rankings.get((found, sizes))) is not None:
        return ranking
    if len(_rankings) >= _MAX_RANKINGS:
        _rankings.clear()
        _ranked_spans.clear()
    # One evaluation serves many M in little more time. That pays once M is seen to vary.
    wanted, span = [sizes], _span(problem.m)
    all_but_m = (found, problem.batch, problem.n, problem.k)
    if (spans := _ranked_spans.get(all_but_m)) is None:
        _ranked_spans[all_but_m] = set()
    elif span not in spans and not problem.symmetric:
        spans.add(span)
        wanted += _sizes_in(span, problem)
    rankings = _evaluate(found, wanted)
    _rankings.update(zip([(found, each) for each in wanted], rankings, strict=True))
    return rankings[0]


def _span(m: int) -> range:
    """The values of M to rank along with `m`: its power-of-two interval, limited in length."""
    count = min(max(1 << (m.bit_length() - 1), _NARROWEST_SPAN), _WIDEST_SPAN)
    first = m - m % count
    return range(max(first, 1), first + count)


def _sizes_in(span: range, problem: Problem) -> Iterator[Sizes]:
    m = span.start
    while m in span:
        yield Sizes.of(problem.with_rows(m))
        m = rounded_rows(m) + 1  # every M up to the rounded one has the same `Sizes`


def _evaluate(found: Table, wanted: list[Sizes]) -> list[_Ranking]:
    # A field that is equal in all the sizes stays a scalar, so that it is computed once.
    sizes = Sizes._make(
        values[0] if len(set(values)) == 1 else np.array(values)[:, None]
        for values in zip(*wanted, strict=True)
    )
    times = np.empty((len(wanted), len(found.designs)))
    for part in found.parts:
        us = part.formula.estimate(part.traits, sizes, part.weights, found.device)
        times[:, part.rows] = (
            us + np.minimum(_NICHE_SHARE * us, _NICHE_US) * part.traits.usage.niche
        )
    orders = np.argsort(times, kind="stable")
    return [(order, row[order]) for order, row in zip(orders, times, strict=True)]


def rank(problem: Problem, device: Device) -> list[Config]:
    return [config for config, _ in predictions(problem, device)]


def table(problem: Problem, device: Device) -> Table:
    routes = kernels.routes(problem, device)
    forms = {route.repacks: route.kinds for route in routes}
    key = (
        device,
        problem.symmetric,
        *(form.kind for kinds in forms.values() for form in kinds),
        *((r.family, r.repacks) for r in routes),
    )
    if (found := _tables.get(key)) is None:
        if len(_tables) >= _MAX_TABLES:
            _tables.clear()
        found = _tables[key] = _build_table(routes, device)
    return found


def formula_of(path: str) -> ModuleType:
    """A module with `Weights` and `estimate`."""
    return _FORMULAS.get(path.partition(VARIANT)[0], formula)


@functools.cache
def fitted_weights() -> dict[str, Any]:
    """The weights of each kernel path. `python -m bench.fit` writes them."""
    saved = json.loads(WEIGHTS.read_text())
    return {path: formula_of(path).Weights(**values) for path, values in saved.items()}


def forget() -> None:
    """Read the weights again."""
    fitted_weights.cache_clear()
    _tables.clear()


def _variant(route: Route, config: Config) -> str:
    """What sets a design apart from the others of its path, enough to have weights of its own."""
    problem = route.problem
    if problem.packing:
        is_narrow = (
            route.family is cluster.FAMILY and cluster.configs.binary_of(config).resident > 1
        )
        names = [problem.packing.codes] * (problem.packing.bits == 8) + ["narrow"] * is_narrow
        return " ".join(names)
    if problem.a.dtype.itemsize == 1:
        return "promoted" if problem.promotes else "8-bit"
    if route.family is cluster.FAMILY:
        return "float32" * (problem.out.dtype.itemsize == 4)
    if problem.a.dtype.itemsize == 2:
        return "symmetric" * (problem.symmetric and config.kernel == "gluon")
    if problem.precision == "ieee":
        return ""
    if config.kernel == "gluon":
        return "1 consumer" * (config.num_warps == 4)
    return "split" * config.option("split")


def _build_table(routes: list[Route], device: Device) -> Table:
    designs: dict[str, list[Config]] = {}
    traits, weights, fitted = [], [], fitted_weights()
    rows_of: dict[ModuleType, list[int]] = {}
    # The cluster kernel's few binaries cover every M, so beside it any other is rarely used.
    covered = {route.repacks for route in routes if route.family is cluster.FAMILY}
    for route in routes:
        for config in route.configs(device):
            if config.unordered not in designs:
                usage = route.family.usage(route.problem, device, config)
                if route.repacks in covered and route.family is not cluster.FAMILY:
                    usage = usage._replace(niche=1)
                rows_of.setdefault(module := formula_of(usage.path), []).append(len(designs))
                of_the_path = fitted.get(usage.path, module.Weights())
                if variant := _variant(route, config):
                    usage = usage._replace(path=f"{usage.path}{VARIANT}{variant}")
                weights.append(fitted.get(usage.path, of_the_path))
                traits.append(Features.of(route.problem, device, config, usage))
            designs.setdefault(config.unordered, []).append(config)
    parts = [
        _Part(module, rows, stacked([traits[i] for i in rows]), stacked([weights[i] for i in rows]))
        for module, rows in rows_of.items()
    ]
    return Table(list(designs.values()), traits, parts, device)
