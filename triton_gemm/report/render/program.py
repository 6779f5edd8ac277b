"""The section on a recorded program: where its time goes, and what it would save."""

from collections import Counter
from collections.abc import Iterator

from triton_gemm.report import display
from triton_gemm.report.render import charts
from triton_gemm.report.render.blocks import Block, Cell, Chart, Gallery, Note, Row, Table
from triton_gemm.report.results import BASELINE, Run
from triton_gemm.report.saving import Change, Saving, Spent
from triton_gemm.report.summary import LOSS, WIN, by_suite

_MOST_BARS = 12
_SHOWN_ROWS = 8


def blocks(run: Run) -> Iterator[Block]:
    saving = Saving.of(run.results)
    if saving is None and any(result.case.count for result in run.results):
        yield Note.missing("No recorded shape has a speed, so there is no time saved to show.")
        return
    if saving is None:
        text = 'For the time that a model would save, run it under tg.record("shapes.csv"), then:'
        yield Note.missing(text, "triton-gemm bench --shapes shapes.csv")
        return
    yield Note(
        "Each shape's time is multiplied by its calls. This is GPU time in the products alone: "
        "the program also runs other kernels, and may wait for Python."
    )
    savings = {s.name: found for s in by_suite(run) if (found := Saving.of(s.results))}
    if len(savings) > 1:
        savings = {"all together": saving} | savings
    changes = ["With tg.enable()", "Converting everything", "Converting only the wins"]
    rows = [_row(name, found) for name, found in savings.items()]
    yield Table("Time saved", ["Suite", "Calls", "cuBLAS", *changes], rows, _SHOWN_ROWS)
    yield _charts(saving)
    yield from _left_to_torch(saving)


def _row(name: str, saving: Saving) -> Row:
    def cell(change: Change | None) -> Cell:
        if change is None:
            return Cell(display.ABSENT)
        return Cell(str(change), f"{change.share:.1%}", change.outcome)

    untimed = saving.untimed_calls
    return [
        name,
        Cell(f"{saving.calls:,}", f"{untimed:,} more wrong or skipped" if untimed else ""),
        display.duration(saving.their_us),
        *map(cell, (saving.by_enable, saving.by_all, saving.by_wins)),
    ]


def _charts(saving: Saving) -> Gallery:
    heading, by_enable = next(iter(saving.changes())), saving.by_enable
    costs = [(shape, shape.their_us) for shape in saving.shapes]
    gains = [(x, x.saved_by_enable_us if by_enable else x.saved_us) for x in saving.shapes]

    def largest(amounts: list[tuple[Spent, float]]) -> list[tuple[Spent, float]]:
        return sorted(sorted(amounts, key=lambda x: -abs(x[1]))[:_MOST_BARS], key=lambda x: -x[1])

    spent = [_bar(shape, us, BASELINE) for shape, us in largest(costs)]
    saved = [_bar(shape, us, LOSS if us < 0 else WIN) for shape, us in largest(gains)]
    caption = f"The largest {len(spent)} of {display.counted(len(saving.shapes), 'shape')}"
    if any(shape.comparison.result.nearby for shape in saving.shapes):
        caption += ", each with the nearby lengths that it stands for"
    return Gallery([
        Chart("Where the time goes", charts.bars(spent, "ms in cuBLAS"), f"{caption}."),
        Chart("Where it is saved or lost", charts.bars(saved, "ms saved"), f"{heading}."),
    ])  # fmt: skip


def _bar(shape: Spent, us: float, colour: str) -> charts.Bar:
    case = shape.comparison.result.case
    batch = f"{case.batch} of " if case.batch > 1 else ""
    name = f"{batch}{case.m}x{case.n}x{case.k} {case.dtype} {case.layout}"
    return charts.Bar(name, us / 1000, colour, display.duration(us))


def _left_to_torch(saving: Saving) -> Iterator[Block]:
    reasons = Counter(filter(None, (x.comparison.result.why_left for x in saving.shapes)))
    if reasons:
        rows = [[reason, str(count)] for reason, count in reasons.most_common()]
        yield Table("Measured shapes that tg.enable() does not take", ["Because", "Shapes"], rows)
