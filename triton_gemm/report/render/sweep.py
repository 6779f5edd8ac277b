"""The section on what block size and `num_stages` did in the tuner's sweep."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import NamedTuple, TypeVar

from triton_gemm.kernels.config import Config
from triton_gemm.report import display
from triton_gemm.report.render import charts
from triton_gemm.report.render.blocks import Block, Cell, Chart, Gallery, Note, Row, Table
from triton_gemm.report.results import OURS, Run, Sweep
from triton_gemm.workloads.case import Case

_MOST_STRIPS = 14
_MOST_GRIDS = 6
_MOST_GRID_CONFIGS = 48
_SOURCES = {"store": "the tuning store", "table": "the shipped table"}

_Key = TypeVar("_Key", bound=Hashable)


class _Swept(NamedTuple):
    case: Case
    origin: str
    best_us: float
    shares: dict[Config, float]  # speed relative to the best config's, in descending order

    def best_for_each(self, key: Callable[[Config], _Key]) -> dict[_Key, float]:
        """The best share for each value of `key`, in descending order."""
        best: dict[_Key, float] = {}
        for config, share in self.shares.items():
            best.setdefault(key(config), share)
        return best


def blocks(run: Run) -> Iterator[Block]:
    right = [result for result in run.results if not result.wrong]
    swept = [shape for r in right if r.sweep and (shape := _read(r.case, r.sweep))]
    if not swept:
        text = "No shape in this run has a sweep's timings. Tune the shapes, then benchmark them:"
        yield Note.missing(
            text, "triton-gemm tune --shapes FILE && triton-gemm bench --shapes FILE"
        )
        return
    origins = " and ".join(dict.fromkeys(shape.origin for shape in swept))
    yield Note(
        f"The tuner timed these configs before this run, for {len(swept):,} of "
        f"{display.counted(len(run.results), 'shape')}; they come from {origins}. It times only "
        "the configs that its cost model ranks best, so the worst choices are not here."
    )
    yield Gallery([_blocks_chart(swept), *_stages_chart(swept)])
    yield Gallery([_grid(shape) for shape in _examples(swept)])
    numbers = ("Configs", "Best, us", "Next block size", "Worst block size", "Worst num_stages")
    headings = ["Shape", *numbers, "Winner"]
    yield Table("Each sweep, as shares of its winner's speed", headings, list(map(_row, swept)), 8)


def _read(case: Case, sweep: Sweep) -> _Swept | None:
    times = {}
    for config, us in sorted(sweep.timings.items(), key=lambda timing: timing[1]):
        with suppress(ValueError):  # skip a string that is not a config
            if us:
                times[Config.parse(config)] = us
    if not times:
        return None
    best_us = min(times.values())
    origin = f"{_SOURCES.get(sweep.source, sweep.source)} under Triton {sweep.triton}"
    return _Swept(case, origin, best_us, {config: best_us / us for config, us in times.items()})


def _block(config: Config) -> str:
    return f"{config.kernel} {config.block_m}x{config.block_n}x{config.block_k}"


def _stage_groups(shape: _Swept) -> list[tuple[str, dict[int, float]]]:
    """Group configs that differ only in `num_stages`. Each group is (kernel, {stages: share})."""
    groups: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for config, share in shape.shares.items():
        others = replace(config, num_stages=0).binary
        groups[config.kernel, others].setdefault(config.num_stages, share)
    return [(kernel, group) for (kernel, _), group in groups.items()]


def _strip(name: str, shares: Sequence[float]) -> charts.Strip:
    dots = [charts.Dot(share, OURS) for share in shares]
    return charts.Strip(name, dots, median(shares), f"{shares.count(1)}/{len(shares)}")


def _blocks_chart(swept: Sequence[_Swept]) -> Chart:
    shares = defaultdict(list)
    for shape in swept:
        for block, share in shape.best_for_each(_block).items():
            shares[block].append(share)
    ranked = sorted(shares, key=lambda b: (-shares[b].count(1), -len(shares[b]), -max(shares[b])))
    rows = [_strip(block, shares[block]) for block in ranked[:_MOST_STRIPS]]
    caption = "Each block size at its best on a shape. Figures are shapes won over shapes timed."
    if len(ranked) > len(rows):
        caption += f" These {len(rows)} of {len(ranked)} won most often."
    drawing = charts.strips(rows, "share of the winner's speed", "median")
    return Chart("Block size", drawing, caption)


def _stages_chart(swept: Sequence[_Swept]) -> Iterator[Chart]:
    shares = defaultdict(list)
    for shape in swept:
        # Take only each kernel's fastest group of two or more, so that a shape counts once.
        groups = {k: group for k, group in reversed(_stage_groups(shape)) if len(group) > 1}
        for kernel, group in groups.items():
            for stages, share in group.items():
                shares[kernel, stages].append(share / max(group.values()))
    if shares:
        commonest = sorted(shares, key=lambda key: -len(shares[key]))[: 2 * _MOST_STRIPS]
        rows = [
            _strip(f"{kernel}, {display.counted(stages, 'stage')}", shares[kernel, stages])
            for kernel, stages in sorted(commonest)
        ]
        caption = (
            "Configs that differ only in num_stages, from each kernel's fastest such group on a "
            "shape. Figures are groups won over groups timed."
        )
        yield Chart("num_stages", charts.strips(rows, "share of the best speed", "median"), caption)


def _examples(swept: Sequence[_Swept]) -> list[_Swept]:
    """The costliest shape of each suite, then the next costliest of each, and so on."""
    by_cost = sorted(swept, key=lambda shape: -(shape.case.count or 1) * shape.best_us)
    places: dict[str, Iterator[int]] = defaultdict(itertools.count)  # within each suite
    return sorted(by_cost, key=lambda shape: next(places[shape.case.suite]))[:_MOST_GRIDS]


def _grid(shape: _Swept) -> Chart:
    rows: dict[str, dict[int, float]] = defaultdict(dict)
    cells = shape.best_for_each(lambda config: (_block(config), config.num_stages))
    for (block, stages), share in list(cells.items())[:_MOST_GRID_CONFIGS]:
        rows[block][stages] = share
    caption = (
        f"Shares of the winner's speed ({display.duration(shape.best_us)}), at each cell's best "
        "warps and options. Empty cells were not timed."
    )
    return Chart(str(shape.case), charts.shares(rows, "num_stages"), caption)


def _row(shape: _Swept) -> Row:
    def cell(rivals: Sequence[tuple[object, float]], place: int) -> Cell | str:
        return Cell(f"{rivals[place][1]:.2f}", str(rivals[place][0])) if rivals else display.ABSENT

    _, *other_blocks = shape.best_for_each(_block).items()
    _, winners_group = _stage_groups(shape)[0]
    _, *other_stages = ((display.counted(n, "stage"), x) for n, x in winners_group.items())
    return [
        Cell.shape(shape.case),
        str(len(shape.shares)),
        f"{shape.best_us:,.1f}",
        cell(other_blocks, 0),
        cell(other_blocks, -1),
        cell(other_stages, -1),
        str(next(iter(shape.shares))),
    ]
