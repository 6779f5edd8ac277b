"""The section that `--against` adds."""

from collections.abc import Iterator

from triton_gemm.report import display
from triton_gemm.report.changes import LEAST_NOISE, Changes, Pair
from triton_gemm.report.render import charts
from triton_gemm.report.render.blocks import Block, Cell, Chart, Gallery, Note, Row, Table
from triton_gemm.report.summary import WIN

_SHOWN_ROWS = 10
_STATE_TONES = {"WRONG": "wrong", "right": WIN}


def blocks(changes: Changes) -> Iterator[Block]:
    if changes.warning:
        yield Note(changes.warning, "warning")
    yield Note(" ".join([f"The old run is from {changes.old.date}.", *changes.sentences()]))
    if changes.states:
        rows: list[Row] = [
            [Cell.shape(result.case), old, Cell(new, tone=_STATE_TONES.get(new, ""))]
            for result, old, new in changes.states
        ]
        yield Table("Changed verdicts", ["Shape", "Was", "Is"], rows)
    if changes.pairs:
        dots = [charts.Dot(pair.gain, pair.outcome) for pair in changes.pairs]
        caption = f"Noise is the sum of the two runs' noise, and at least {LEAST_NOISE:.0%}."
        drawing = charts.ranking(dots, "new ratio over old")
        yield Gallery([Chart("Change in the ratio to cuBLAS", drawing, caption)])
    headings = ["Shape", "Suite", "Change", "Noise", "Ratio", "Ours, us", "cuBLAS, us", "Config"]
    for title, pairs in (("Slower", changes.slower), ("Faster", changes.faster)):
        if pairs:
            yield Table(f"{title} than before", headings, list(map(_row, pairs)), _SHOWN_ROWS)


def _row(pair: Pair) -> Row:
    old, new = pair
    return [
        Cell.shape(new.result.case),
        display.suite_name(new.result.case.suite),
        Cell(f"{pair.gain - 1:+.1%}", tone=pair.outcome),
        f"{pair.noise:.1%}",
        Cell(f"{new.ratio:.3f}", f"was {old.ratio:.3f}"),
        Cell(f"{new.our_us:,.1f}", f"was {old.our_us:,.1f}"),
        Cell(f"{new.their_us:,.1f}", f"was {old.their_us:,.1f}"),
        Cell(new.config, "unchanged" if new.config == old.config else f"was {old.config}"),
    ]
