"""Charts of the float32 routes on each kind of input. A wrong result has no mark."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.ticker import LogLocator, NullLocator

from triton_gemm.report.render import canvas
from triton_gemm.report.render.canvas import COLOURS, INK
from triton_gemm.report.results import BASELINE, OURS, ROUTES, RUNG, TORCH_TF32
from triton_gemm.report.summary import WIN, AccuracyRow

_ERROR_AXIS = "worst error, over |A||B|"
_SPEED_AXIS = "speed, with cuBLAS's float32 as 1"
_LEAST_ERROR, _MOST_ERROR = 1e-12, 1.0  # the widest range of an error axis
_MOST_ROWS = 24
# Each route's marker and colour. cuBLAS's are hollow and larger, so that ours show inside them.
_MARKS = {
    BASELINE: ("s", INK),
    TORCH_TF32: ("D", INK),
    "ieee": ("s", COLOURS[WIN]),
    "tf32": ("D", COLOURS[RUNG]),
    "fp32": ("o", COLOURS[OURS]),
}

_Place = Callable[[AccuracyRow, str], float | None]  # a route's coordinate, if it has one


def speed_against_error(rows: Sequence[AccuracyRow]) -> str:
    with canvas.new_axes(_height(rows)) as axes:
        _mark(axes, rows, _error_axis(axes, rows), AccuracyRow.ratio)
        axes.set(ylim=_speed_limits(rows), ylabel=_SPEED_AXIS)
        return canvas.svg(axes, legend_columns=len(ROUTES))


def errors_by_kind(rows: Sequence[AccuracyRow]) -> str:
    rows = rows[:_MOST_ROWS]
    with canvas.new_axes(_height(rows)) as axes:
        limits = [min(row.limit or math.nan, _MOST_ERROR) for row in rows]
        axes.plot(limits, range(len(rows)), "|", ms=13, mew=1.6, color=COLOURS[OURS])
        return _rows(axes, rows, _error_axis(axes, rows))


def speeds_by_kind(rows: Sequence[AccuracyRow]) -> str:
    rows = rows[:_MOST_ROWS]
    with canvas.new_axes(_height(rows)) as axes:
        axes.set(xlim=_speed_limits(rows), xlabel=_SPEED_AXIS)
        return _rows(axes, rows, AccuracyRow.ratio)


def _height(rows: Sequence[AccuracyRow]) -> float:
    return max(3.0, 0.9 + 0.24 * min(len(rows), _MOST_ROWS))


def _rows(axes: Axes, rows: Sequence[AccuracyRow], x: _Place) -> str:
    _mark(axes, rows, x, lambda row, route: rows.index(row))
    remarks = list(map(_wrong_routes, rows))
    canvas.name_rows(axes, [row.kind for row in rows], remarks if any(remarks) else ())
    return canvas.svg(axes, legend_columns=len(ROUTES))


def _wrong_routes(row: AccuracyRow) -> str:
    wrong = [route for route in ROUTES if route in row.trials and row.trials[route].wrong]
    return f"{wrong[0] if len(wrong) == 1 else len(wrong)} WRONG" if wrong else ""


def _mark(axes: Axes, rows: Sequence[AccuracyRow], x: _Place, y: _Place) -> None:
    for route, name in ROUTES.items():
        # None becomes NaN, which is not drawn.
        xs, ys = (np.array([place(row, route) for row in rows], float) for place in (x, y))
        marker, colour = _MARKS[route]
        size = (7.5 if colour == INK or route == "fp32" else 5) * (0.85 if marker == "D" else 1)
        edge, fill = (0.9, "none") if colour == INK else (0, to_rgba(colour, 0.8))
        layer = 3 if route == "fp32" else 2
        axes.plot(xs, ys, marker, ms=size, mew=edge, mec=colour, mfc=fill, zorder=layer, label=name)


def _error_axis(axes: Axes, rows: Sequence[AccuracyRow]) -> _Place:
    """Make x the logarithm of the error, in whole decades. An exact result goes at its left."""
    errors = [row.error(route) for row in rows for route in ROUTES]
    inexact = [min(max(error, _LEAST_ERROR), _MOST_ERROR) for error in errors if error]
    low = 10.0 ** math.floor(math.log10(min([1e-7, *inexact])))
    high = max([1e-5, *inexact])
    axes.set(xscale="log", xlim=(low / 1.5, high * 2), xlabel=_ERROR_AXIS)
    axes.xaxis.set_major_locator(LogLocator(numticks=8))
    axes.xaxis.set_major_formatter(lambda value, place: f"1e{round(math.log10(value))}")
    axes.xaxis.set_minor_locator(NullLocator())

    def place(row: AccuracyRow, route: str) -> float | None:
        error = row.error(route)
        return None if error is None else min(max(error, low), high)

    return place


def _speed_limits(rows: Sequence[AccuracyRow]) -> tuple[float, float]:
    return 0, 1.06 * max([1.0, *(row.ratio(route) or 0 for row in rows for route in ROUTES)])
