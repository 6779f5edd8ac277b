"""The look that all charts share, and their SVG. matplotlib's global state is left as it was."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import matplotlib.style
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from triton_gemm.core.files import printable
from triton_gemm.report.results import BASELINE, CUBLASLT, INDUCTOR, OURS, RUNG
from triton_gemm.report.summary import LOSS, TIE, WIN

# Mid-tones, which show on light and dark pages alike. report.css gives INK more contrast.
INK = "#757f8b"
COLOURS = {
    WIN: "#14a085",
    TIE: "#98a1ac",
    LOSS: "#e8643c",
    OURS: "#3583f0",
    BASELINE: "#98a1ac",
    INDUCTOR: "#b26ae0",
    CUBLASLT: "#5f6b78",
    RUNG: "#d99a1c",
}
WIDTH = 5.0  # inches; narrow enough to read on a phone

_WIDEST_LABEL = 165  # points
_STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "triton_gemm",  # the same chart gives the same bytes
    "text.parse_math": False,  # a $ in a user's text does not start a formula
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans"],
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.{rank}.size": 0 for axis in "xy" for rank in ("major", "minor")},
    "axes.axisbelow": True,
    "grid.color": INK,
    "grid.alpha": 0.2,
    "legend.frameon": False,
    "legend.handletextpad": 0.1,
    "legend.columnspacing": 0.9,
    "legend.borderpad": 0,
}


@contextmanager
def new_axes(height: float, width: float = WIDTH) -> Iterator[Axes]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield Figure((width, height), layout="constrained").add_subplot()


def svg(
    axes: Axes, grid: Literal["x", "y", "both"] | None = "both", legend_columns: int = 4
) -> str:
    """Add the grid and any legend, and return an SVG element for a page or a file."""
    figure, text = axes.figure, io.StringIO()
    assert isinstance(figure, Figure)
    if grid:
        axes.grid(axis=grid)
    if any(axes.get_legend_handles_labels()):
        figure.legend(loc="outside upper right", ncols=legend_columns)
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", transparent=True, metadata=metadata)
    drawing = text.getvalue()
    drawing = re.sub(r'<g id="[^"]*"', "<g", drawing[drawing.index("<svg") :])  # ids would clash
    # The reader's own sans-serif is no wider than the font that the layout was measured with.
    return drawing.replace("'DejaVu Sans', sans-serif", "system-ui, Arial, sans-serif")


def label(text: object, widest: float = _WIDEST_LABEL) -> str:
    """One line, cut short if it would crowd out the chart."""
    line = printable(text)[:80]
    while text_to_path.get_text_width_height_descent(line, FontProperties(), False)[0] > widest:
        line = f"{line[:-2]}\u2026"
    return line


def name_rows(axes: Axes, names: Sequence[str], remarks: Sequence[str] = ()) -> None:
    """Label the rows from the top down: names on the left, and any remarks on the right."""
    axes.set_yticks(range(len(names)), [label(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    if remarks:
        right = axes.secondary_yaxis("right")
        right.set_yticks(range(len(remarks)), remarks, fontweight="bold")
        right.spines["right"].set_visible(False)


def log_ticks(axis: Axis, low: float, high: float, *, base: int = 10) -> None:
    """Plain numbers on a logarithmic axis, however little of a decade it spans."""
    span = high / low
    if span < 2.2:
        axis.set_major_locator(ticker.MaxNLocator(7, steps=[1, 2, 5, 10]))
    elif span < 8:
        axis.set_major_locator(ticker.LogLocator(10, (1, 1.5, 2, 3, 5, 7), numticks=9))
    else:
        steps = (1, 2, 5) if base == 10 and span < 200 else (1,)
        axis.set_major_locator(ticker.LogLocator(base, steps, numticks=9))
    axis.set_major_formatter(
        lambda value, place: f"{value:,.5g}" if value < 1e5 else f"{value:.0e}"
    )
    axis.set_minor_locator(ticker.NullLocator())
