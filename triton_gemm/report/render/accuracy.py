"""The section on float32: speed against error, for each route and kind of input."""

from collections.abc import Iterator, Sequence

from triton_gemm.report import display
from triton_gemm.report.render import route_charts
from triton_gemm.report.render.blocks import Block, Cell, Chart, Gallery, Note, Row, Table
from triton_gemm.report.results import ROUTES, Result, Run, Trial
from triton_gemm.report.summary import TIE, AccuracyRow, accuracy_rows, accuracy_sentence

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
        yield Note.missing("The float32 routes were not compared on each kind of input:", command)
        return
    yield Note(f"The routes are cuBLAS's two, and our three values of precision. {LEGEND}")
    for place, result in enumerate(tried):
        found = accuracy_rows(result)
        if place < _MOST_CHARTED and all(any(r.ratio(route) for r in found) for route in ROUTES):
            yield Gallery(_charts(result, found))
        yield table(result, shown=None if place < _MOST_UNFOLDED else 0)


def table(result: Result, shown: int | None = None) -> Table:
    rows: list[Row] = [
        [row.kind, *(_figures(row.trials.get(route)) for route in result.routes), _verdict(row)]
        for row in accuracy_rows(result)
    ]
    headings = ["Input", *(ROUTES[route] for route in result.routes), "fp32 within its limit"]
    return Table(f"Error and speed at {result.case}", headings, rows, shown)


def _charts(result: Result, found: Sequence[AccuracyRow]) -> list[Chart]:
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
        return Cell(display.ABSENT)
    error = display.error(trial.worst)
    if trial.wrong:
        return Cell(f"WRONG: {error}", tone="wrong")
    speed = f"{trial.ratio:.2f}\u00d7" if trial.ratio else ""
    return Cell(error if trial.right else f"{error}, outside the error rule", speed)


def _verdict(row: AccuracyRow) -> Cell:
    if row.limit is None:
        return Cell(display.ABSENT, tone=TIE)
    limit = display.error(row.limit)
    return Cell("yes", limit) if row.within_limit else Cell("NO", limit, "wrong")
