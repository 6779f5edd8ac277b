"""The section that `--against` adds."""

from collections.abc import Iterator

from triton_gemm.report import formats
from triton_gemm.report.changes import LEAST_NOISE, Changes, Pair
from triton_gemm.report.render import charts
from triton_gemm.report.render.blocks import (
    CODE,
    NUMBER,
    TEXT,
    Block,
    Cell,
    Chart,
    Gallery,
    Note,
    Row,
    Table,
    shape_cell,
)
from triton_gemm.report.results import OURS
from triton_gemm.report.summary import LOSS, TIE, WIN

_SHOWN_ROWS = 10
_STATE_TONES = {"WRONG": "wrong", "right": WIN}


def blocks(changes: Changes) -> Iterator[Block]:
    if changes.warning:
        yield Note(changes.warning, "warning")
    yield Note(" ".join([f"The old run is from {changes.old.date}.", *changes.sentences()]))
    if changes.states:
        rows: list[Row] = [
            [shape_cell(result.case), old, Cell(new, tone=_STATE_TONES.get(new, ""))]
            for result, old, new in changes.states
        ]
        yield Table("Changed verdicts", {"Shape": CODE, "Was": TEXT, "Is": TEXT}, rows)
    if changes.pairs:
        dots = [charts.Dot(pair.gain, _outcome(pair)) for pair in changes.pairs]
        caption = f"Noise is the sum of the two runs' noise, and at least {LEAST_NOISE:.0%}."
        drawing = charts.ranking(dots, "new ratio over old")
        yield Gallery([Chart("Change in the ratio to cuBLAS", drawing, caption)])
    numbers = dict.fromkeys(("Change", "Noise", "Ratio", "Ours, us", "cuBLAS, us"), NUMBER)
    columns = {"Shape": CODE, "Suite": TEXT, **numbers, "Config": CODE}
    for title, pairs in (("Slower", changes.slower), ("Faster", changes.faster)):
        if pairs:
            yield Table(f"{title} than before", columns, list(map(_row, pairs)), _SHOWN_ROWS)


def _outcome(pair: Pair) -> str:
    return TIE if not pair.changed else WIN if pair.gain > 1 else LOSS


def _row(pair: Pair) -> Row:
    old, new = pair
    entries = (duel.result.timed(OURS) for duel in pair)
    was, now = ((entry and entry.config) or formats.ABSENT for entry in entries)
    return [
        shape_cell(new.result.case),
        formats.suite_name(new.result.case.suite),
        Cell(f"{pair.gain - 1:+.1%}", tone=_outcome(pair)),
        f"{pair.noise:.1%}",
        Cell(f"{new.ratio:.3f}", f"was {old.ratio:.3f}"),
        Cell(f"{new.our_us:,.1f}", f"was {old.our_us:,.1f}"),
        Cell(f"{new.their_us:,.1f}", f"was {old.their_us:,.1f}"),
        Cell(now, "unchanged" if now == was else f"was {was}"),
    ]
