"""The section on suites: what was wrong, each suite against its rivals, and the losses."""

from collections import Counter
from collections.abc import Iterator, Sequence

from triton_gemm.report import display
from triton_gemm.report.render import charts
from triton_gemm.report.render.blocks import Block, Cell, Chart, Gallery, Note, Row, Table
from triton_gemm.report.render.canvas import WIDTH
from triton_gemm.report.results import CUBLASLT, INDUCTOR, RIVALS, Run
from triton_gemm.report.summary import LOSS, TIE, WIN, Comparison, SuiteSummary, by_suite

_MOST_STRIPS = 24
_SHOWN_ROWS = 8
_QUICK = "triton-gemm bench --suite quick"
_NOT_RUN = {
    INDUCTOR: "Inductor's max-autotune was not run. It takes seconds to compile each shape:",
    CUBLASLT: "cuBLASLt's algorithms were not searched for one that is faster than torch's choice:",
}


def blocks(run: Run) -> Iterator[Block]:
    yield from _wrong(run)
    if any(map(Comparison.of, run.results)):
        yield Note(
            "A ratio is the rival's time over ours, so above 1 we win. "
            "One that is closer to 1 than its shape's noise is a tie."
        )
        for rival in RIVALS:
            yield from _against(run, rival)
    else:
        yield Note.missing("No shape has a speed. On an NVIDIA GPU:", _QUICK)
    yield from _left_out(run)


def suites_chart(suites: Sequence[SuiteSummary], rival: str, width: float = WIDTH) -> str:
    def strip(suite: SuiteSummary) -> charts.Strip:
        mean = suite.mean if suite.comparisons else None
        remarks = [f"{mean:.2f}"] if mean else []
        if suite.wrong:
            remarks.append(f"{suite.wrong} WRONG")
        return charts.Strip(suite.name, _dots(suite.comparisons), mean, ", ".join(remarks))

    return charts.strips(list(map(strip, suites)), _axis(rival), "mean", width)


def mean_cell(suite: SuiteSummary, digits: int = 3) -> Cell:
    """The geometric mean, with a note if wrong results are left out of it."""
    if not suite.comparisons:
        return Cell("WRONG", tone="wrong") if suite.wrong else Cell(display.ABSENT)
    mean = f"{suite.mean:.{digits}f}"
    if suite.wrong:
        return Cell(mean, f"without {suite.wrong} WRONG", "wrong")
    return Cell(mean, tone=suite.outcome)


def _axis(rival: str) -> str:
    return f"{RIVALS[rival]}'s time over ours"


def _dots(comparisons: Sequence[Comparison]) -> list[charts.Dot]:
    return [charts.Dot(c.ratio, c.outcome) for c in comparisons]


def _wrong(run: Run) -> Iterator[Block]:
    rows: list[Row] = [
        [
            Cell.shape(result.case),
            display.suite_name(result.case.suite),
            Cell(f"{name}: WRONG", tone="wrong"),
            display.error(error),
            config or display.ABSENT,
        ]
        for result in run.results
        for name, error, config in (
            *((e.name, e.error, e.config) for e in result.entries if e.wrong),
            *((f"{t.route} on {t.kind}", t.worst, t.config) for t in result.trials if t.wrong),
        )
    ]
    if rows:
        headings = ["Shape", "Suite", "Contender", "Error", "Config"]
        yield Table("Wrong results, which have no speed and are in no mean", headings, rows)


def _against(run: Run, rival: str) -> Iterator[Block]:
    name = RIVALS[rival]
    suites = [s for s in by_suite(run, rival) if s.skipped < len(s.results)]
    comparisons = SuiteSummary.of("all", run.results, rival).comparisons
    if not suites:
        yield Note.missing(_NOT_RUN[rival], f"{_QUICK} --{rival}")
        return
    if comparisons:
        drawn = [suite for suite in suites if suite.comparisons or suite.wrong]
        caption = "Each dot is a shape. The bar and the figure are the geometric mean."
        if any(len(suite.comparisons) > charts.MOST_DOTS for suite in drawn):
            caption += f" A large suite shows {charts.MOST_DOTS} of its shapes, evenly by rank."
        if len(drawn) > _MOST_STRIPS:
            caption += f" These are the first {_MOST_STRIPS} suites of {len(drawn)}."
        means = Chart(f"Suites against {name}", suites_chart(drawn[:_MOST_STRIPS], rival), caption)
        ranking = charts.ranking(_dots(comparisons), _axis(rival))
        yield Gallery([means, Chart(f"Shapes against {name}", ranking, _extremes(comparisons))])
    numbers = ("Shapes", "Geometric mean", "Faster", "Tied", "Slower", "Noise", "Best", "Worst")
    headings = ["Suite", *numbers, "Worst shape"]
    yield Table(f"Against {name}", headings, list(map(_suite_row, suites)), _MOST_STRIPS)
    if losses := [_loss_row(c) for c in comparisons if c.outcome == LOSS]:
        headings = ["Shape", "Suite", "Ratio", "Noise", "Ours, us", f"{name}, us", "Config"]
        title = f"Losses to {name}: {len(losses)} of {display.counted(len(comparisons), 'shape')}"
        yield Table(title, headings, losses, _SHOWN_ROWS)
    elif comparisons:
        yield Note(f"No shape is slower than {name} by more than its noise.")


def _extremes(comparisons: Sequence[Comparison]) -> str:
    worst, best = (f"{c.ratio:.2f} at {c.result.case}" for c in (comparisons[0], comparisons[-1]))
    return f"From {worst} to {best}." if len(comparisons) > 1 else f"The only one is {worst}."


def _suite_row(suite: SuiteSummary) -> Row:
    comparisons, total = suite.comparisons, len(suite.results)
    shapes = str(total) if len(comparisons) == total else f"{len(comparisons)} of {total}"
    if not comparisons:
        return [suite.name, shapes, mean_cell(suite), "no speeds to compare"]
    typical, most = suite.noise
    return [
        suite.name,
        shapes,
        mean_cell(suite),
        *(Cell(str(n := suite.count(o)), tone=o if n else TIE) for o in (WIN, TIE, LOSS)),
        Cell(f"{typical:.1%}", f"up to {most:.1%}"),
        *(Cell(f"{c.ratio:.3f}", tone=c.outcome) for c in (comparisons[-1], comparisons[0])),
        Cell.shape(comparisons[0].result.case),
    ]


def _loss_row(comparison: Comparison) -> Row:
    return [
        Cell.shape(comparison.result.case),
        display.suite_name(comparison.result.case.suite),
        Cell(f"{comparison.ratio:.3f}", tone=LOSS),
        f"{comparison.noise:.1%}",
        f"{comparison.our_us:,.1f}",
        f"{comparison.their_us:,.1f}",
        comparison.config,
    ]


def _left_out(run: Run) -> Iterator[Block]:
    reasons = Counter(result.skipped for result in run.results if result.skipped)
    reasons.update(f"{name}: {why}" for r in run.results for name, why in r.left_out.items())
    if reasons:
        rows = [[reason, str(count)] for reason, count in reasons.most_common()]
        yield Table("Skipped or left out", ["Because", "Shapes"], rows, 4)
