"""The section on float32: speed against error, for each route and kind of input."""

from collections.abc import Iterator, Sequence

from triton_gemm.report import formats
from triton_gemm.report.render import route_charts
from triton_gemm.report.render.blocks import (
    NUMBER,
    TEXT,
    Block,
    Cell,
    Chart,
    Gallery,
    Note,
    Row,
    Table,
    missing,
)
from triton_gemm.report.results import ROUTES, Result, Run, Trial
from triton_gemm.report.summary import TIE, Heat, accuracy_sentence, heats

LEGEND = (
    "An error is the worst element of |result - C| / (|A||B|), where C is the float64 product. "
    "A speed is cuBLAS's float32 time over the route's, on the same data. For K up to 16384, "
    "the limit of fp32's error is twice cuBLAS's or 2^-21, whichever is larger."
)
_MOST_CHARTED = 2
_MOST_UNFOLDED = 6


def blocks(run: Run) -> Iterator[Block]:
    tried = sorted((r for r in run.results if r.trials), key=lambda r: -len(r.trials))
    if not tried:
        command = "triton-gemm bench 4096x4096x4096 --dtype fp32 --accuracy"
        yield missing("The float32 routes were not compared on each kind of input:", command)
        return
    yield Note(f"The routes are cuBLAS's two, and our three values of precision. {LEGEND}")
    for place, result in enumerate(tried):
        found = heats(result)
        if place < _MOST_CHARTED and all(any(h.ratio(route) for h in found) for route in ROUTES):
            yield Gallery(_charts(result, found))
        yield table(result, shown=None if place < _MOST_UNFOLDED else 0)


def table(result: Result, shown: int | None = None) -> Table:
    found = heats(result)
    routes = [route for route in ROUTES if any(route in heat.trials for heat in found)]
    rows: list[Row] = [
        [heat.kind, *(_figures(heat.trials.get(route)) for route in routes), _verdict(heat)]
        for heat in found
    ]
    numbers = dict.fromkeys([*map(ROUTES.__getitem__, routes), "fp32 within its limit"], NUMBER)
    return Table(f"Error and speed at {result.case}", {"Input": TEXT, **numbers}, rows, shown)


def _charts(result: Result, found: Sequence[Heat]) -> list[Chart]:
    errors = "The bar is fp32's limit, which its dot must not pass."
    if any(trial.worst == 0 for trial in result.trials):
        errors += " An exact result is drawn at the left edge."
    return [
        Chart(
            f"Speed against error at {result.case}",
            route_charts.speed_against_error(found),
            f"Each mark is a route on a kind of input. {accuracy_sentence(found)}",
        ),
        Chart("Error on each kind of input", route_charts.errors_by_kind(found), errors),
        Chart("Speed on each kind of input", route_charts.speeds_by_kind(found)),
    ]


def _figures(trial: Trial | None) -> Cell:
    if trial is None:
        return Cell(formats.ABSENT)
    error = formats.error(trial.worst)
    if trial.wrong:
        return Cell(f"WRONG: {error}", tone="wrong")
    speed = f"{trial.ratio:.2f}\u00d7" if trial.ratio else ""
    return Cell(error if trial.right else f"{error}, outside the error rule", speed)


def _verdict(heat: Heat) -> Cell:
    if heat.limit is None:
        return Cell(formats.ABSENT, tone=TIE)
    limit = formats.error(heat.limit)
    return Cell("yes", limit) if heat.within_limit else Cell("NO", limit, "wrong")
