"""The kinds of chart. Each takes plain values and returns SVG."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter, MaxNLocator

from triton_gemm.report.render import canvas
from triton_gemm.report.render.canvas import COLOURS, INK, WIDTH
from triton_gemm.report.results import BASELINE, INDUCTOR, OURS, RIVALS
from triton_gemm.report.summary import LOSS, TIE, WIN

OUTCOMES = {LOSS: "slower", TIE: "within noise", WIN: "faster"}
MOST_DOTS = 160  # in a strip; past this they hide each other
_MARKERS = {BASELINE: "s", INDUCTOR: "^", OURS: "o"}

_Points = Sequence[tuple[float, float]]


class Dot(NamedTuple):
    value: float
    colour: str  # a key of COLOURS


class Strip(NamedTuple):
    name: str
    dots: Sequence[Dot]
    centre: float | None
    remark: str  # beside the strip


class Bar(NamedTuple):
    name: str
    value: float
    colour: str
    remark: str


def strips(rows: Sequence[Strip], axis: str, centre_name: str, width: float = WIDTH) -> str:
    """A row of dots for each group of ratios, on a logarithmic axis with a line at 1."""
    with canvas.new_axes(0.95 + 0.3 * len(rows), width) as axes:
        placed = [
            (dot, y + 0.5 * ((i * 0.618 + 0.5) % 1 - 0.5))  # spread, so that few coincide
            for y, row in enumerate(rows)
            for i, dot in enumerate(_thin(sorted(row.dots)))
        ]
        for colour in (*OUTCOMES, OURS):
            if points := [(dot.value, y) for dot, y in placed if dot.colour == colour]:
                _scatter(axes, points, colour, OUTCOMES.get(colour, "a shape"), "o", 5)
        centres = [row.centre or math.nan for row in rows]
        axes.plot(centres, range(len(rows)), "|", ms=15, mew=2, color=INK, label=centre_name)
        axes.axvline(1, color=INK, lw=0.8, zorder=1)
        low, high = _ratio_limits([dot.value for dot, _ in placed])
        axes.set(xlim=(low, high), xscale="log", xlabel=axis)
        canvas.log_ticks(axes.xaxis, low, high, base=2)
        canvas.name_rows(axes, [row.name for row in rows], [row.remark for row in rows])
        return canvas.svg(axes, grid="x")


def ranking(dots: Sequence[Dot], axis: str) -> str:
    """A column for each ratio, in the order given, up or down from 1."""
    with canvas.new_axes(3.2) as axes:
        half = 0.42 if len(dots) <= 100 else 0.5
        edges = [edge for i in range(len(dots)) for edge in (i - half, i + half)]
        for colour, name in OUTCOMES.items():
            heights = [dot.value if dot.colour == colour else 1 for dot in dots]
            steps = [step for height in heights for step in (height, 1)][:-1]
            axes.stairs(steps, edges, baseline=1, fill=True, lw=0, color=COLOURS[colour])
            axes.plot([], [], "s", color=COLOURS[colour], mew=0, label=name)
        axes.axhline(1, color=INK, lw=0.8)
        low, high = _ratio_limits([dot.value for dot in dots])
        spare = max(0, 12 - len(dots)) / 2 + 0.6
        axes.set(ylim=(low, high), yscale="log", ylabel=axis, xticks=[])
        axes.set(xlim=(-spare, len(dots) - 1 + spare), xlabel="shapes, from the worst to the best")
        canvas.log_ticks(axes.yaxis, low, high, base=2)
        return canvas.svg(axes, grid="y")


def bars(rows: Sequence[Bar], axis: str, mark: float = 0) -> str:
    """Horizontal bars, with a line at `mark`."""
    with canvas.new_axes(0.6 + 0.235 * len(rows)) as axes:
        colours = [COLOURS[row.colour] for row in rows]
        axes.barh(range(len(rows)), [row.value for row in rows], 0.7, color=colours)
        axes.axvline(mark, color=INK, lw=0.8)
        canvas.name_rows(axes, [row.name for row in rows], [row.remark for row in rows])
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.set_xlabel(axis)
        return canvas.svg(axes, grid="x")


def speeds(
    points: Mapping[str, _Points],
    axis: str,
    peak_tflops: float | None,
    gb_per_s: float | None = None,
    split_tflops: float | None = None,
) -> str:
    """Each contender's TFLOPS against something else. `gb_per_s` makes it a roofline.

    `split_tflops` is a second and higher ceiling, which is dashed.
    """
    xs, ys = zip(*(point for found in points.values() for point in found), strict=True)
    left, right = min(xs) / 3, max(xs) * 3
    with canvas.new_axes(2.9) as axes:
        for name, marker in _MARKERS.items():
            if found := points.get(name):
                size = (7 if name == BASELINE else 5) * (1 if len(found) < 100 else 0.65)
                _scatter(axes, found, name, RIVALS.get(name, name), marker, size)
        peaks = [peak for peak in (peak_tflops, split_tflops) if peak]
        if peaks and gb_per_s:
            ridges = [1000 * peak / gb_per_s for peak in peaks]
            left, right = min(left, ridges[0] / 4), max(right, ridges[-1] * 4)
        for peak, style, name in zip(peaks, ("-", "--"), ("\u2002ceiling", ""), strict=False):
            corners, roof = [left, right], [peak, peak]
            if gb_per_s:
                corners.insert(1, 1000 * peak / gb_per_s)
                roof.insert(0, left * gb_per_s / 1000)
            axes.plot(corners, roof, style, color=INK, lw=1.2, label=name)
            ys += tuple(roof)
        margin = 1.15 * (max(ys) / min(ys)) ** 0.04
        low, high = min(min(ys), max(ys) / 3) / margin, max(ys) * margin
        axes.set(xlim=(left, right), xscale="log", xlabel=axis)
        axes.set(ylim=(low, high), yscale="log", ylabel="TFLOPS")
        canvas.log_ticks(axes.xaxis, left, right)
        canvas.log_ticks(axes.yaxis, low, high)
        if right >= 1e5:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        return canvas.svg(axes)


def shares(rows: Mapping[str, Mapping[int, float]], axis: str) -> str:
    """A heat map of speeds relative to the best, which is outlined. Cells may be missing."""
    columns = sorted({column for row in rows.values() for column in row})
    with canvas.new_axes(0.6 + 0.25 * len(rows)) as axes:
        for y, row in enumerate(rows.values()):
            for column, share in row.items():
                x, best = columns.index(column), share == 1
                depth = 0.05 + 0.55 * share**6  # most lie near 1, so the scale is steep there
                shade = to_rgba(COLOURS[OURS], depth)
                edge = INK if best else "none"
                axes.add_patch(Rectangle((x - 0.48, y - 0.44), 0.96, 0.88, fc=shade, ec=edge))
                weight = "bold" if best else "normal"
                axes.text(x, y, f"{share:.2f}", ha="center", va="center_baseline", weight=weight)
        canvas.name_rows(axes, list(rows))
        axes.set_xticks(range(len(columns)), [canvas.label(column, 30) for column in columns])
        axes.set(xlim=(-0.5, len(columns) - 0.5), xlabel=axis)
        return canvas.svg(axes, grid=None)


def _scatter(axes: Axes, points: _Points, colour: str, name: str, marker: str, size: float) -> None:
    xs, ys = zip(*points, strict=True)
    axes.plot(xs, ys, marker, ms=size, mew=0, alpha=0.8, color=COLOURS[colour], label=name)


def _ratio_limits(ratios: Sequence[float]) -> tuple[float, float]:
    low, high = min([0.95, *ratios]), max([1.0, *ratios])
    margin = 1.02 * (high / low) ** 0.04
    return low / margin, high * margin


def _thin(dots: Sequence[Dot]) -> Sequence[Dot]:
    """At most MOST_DOTS of the sorted dots, evenly spaced, including the first and the last."""
    picks = np.linspace(0, len(dots) - 1, min(len(dots), MOST_DOTS)).round().astype(int)
    return [dots[i] for i in picks]
