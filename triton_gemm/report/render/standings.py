"""The first section: what was wrong, each suite against its rivals, time saved, and the losses."""

from collections import Counter
from collections.abc import Iterator, Sequence

from triton_gemm.report import formats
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
    missing,
    shape_cell,
)
from triton_gemm.report.render.canvas import WIDTH
from triton_gemm.report.results import BASELINE, INDUCTOR, OURS, Run
from triton_gemm.report.summary import LOSS, RIVALS, TIE, WIN, Duel, Saving, Standing, by_suite

_MOST_STRIPS = 24
_MOST_BARS = 12
_SHOWN_ROWS = 8


def blocks(run: Run) -> Iterator[Block]:
    yield from _wrong(run)
    everything = Standing.of("all", run.results)
    if everything.duels:
        yield Note(
            "A ratio is the rival's time over ours, so above 1 we win. "
            "One that is closer to 1 than its shape's noise is a tie."
        )
        yield from _against(run, BASELINE)
        yield from _against(run, INDUCTOR)
        yield from _saving(run, everything)
    else:
        yield missing("No shape has a speed. On an NVIDIA GPU:", "triton-gemm bench --suite quick")
    yield from _left_out(run)


def suites_chart(standings: Sequence[Standing], rival: str, width: float = WIDTH) -> str:
    def strip(standing: Standing) -> charts.Strip:
        mean = standing.mean if standing.duels else None
        remarks = [f"{mean:.2f}"] if mean else []
        if standing.wrong:
            remarks.append(f"{standing.wrong} WRONG")
        return charts.Strip(standing.name, _dots(standing.duels), mean, ", ".join(remarks))

    return charts.strips(list(map(strip, standings)), _axis(rival), "mean", width)


def mean_cell(standing: Standing, digits: int = 3) -> Cell:
    """A mean never stands alone where a wrong result is missing from it."""
    if not standing.duels:
        return Cell("WRONG", tone="wrong") if standing.wrong else Cell(formats.ABSENT)
    mean = f"{standing.mean:.{digits}f}"
    if standing.wrong:
        return Cell(mean, f"without {standing.wrong} WRONG", "wrong")
    return Cell(mean, tone=standing.outcome)


def _axis(rival: str) -> str:
    return f"{RIVALS[rival]}'s time over ours"


def _dots(duels: Sequence[Duel]) -> list[charts.Dot]:
    return [charts.Dot(duel.ratio, duel.outcome) for duel in duels]


def _wrong(run: Run) -> Iterator[Block]:
    rows: list[Row] = [
        [
            shape_cell(result.case),
            formats.suite_name(result.case.suite),
            Cell(f"{name}: WRONG", tone="wrong"),
            formats.error(error),
            config or formats.ABSENT,
        ]
        for result in run.results
        for name, error, config in (
            *((e.name, e.error, e.config) for e in result.entries if e.wrong),
            *((f"{t.route} on {t.kind}", t.worst, t.config) for t in result.trials if t.wrong),
        )
    ]
    if rows:
        columns = {"Shape": CODE, "Suite": TEXT, "Contender": TEXT, "Error": NUMBER, "Config": CODE}
        yield Table("Wrong results, which have no speed and are in no mean", columns, rows)


def _against(run: Run, rival: str) -> Iterator[Block]:
    name = RIVALS[rival]
    suites = [s for s in by_suite(run, rival) if s.skipped < len(s.results)]
    duels = Standing.of("all", run.results, rival).duels
    if not suites:
        text = "Inductor's max-autotune was not raced. It takes seconds to compile each shape:"
        yield missing(text, "triton-gemm bench --suite quick --inductor")
        return
    if duels:
        drawn = [standing for standing in suites if standing.duels or standing.wrong]
        caption = "Each dot is a shape. The bar and the figure are the geometric mean."
        if any(len(standing.duels) > charts.MOST_DOTS for standing in drawn):
            caption += f" A large suite shows {charts.MOST_DOTS} of its shapes, evenly by rank."
        if len(drawn) > _MOST_STRIPS:
            caption += f" These are the first {_MOST_STRIPS} suites of {len(drawn)}."
        every_shape = charts.ranking(_dots(duels), _axis(rival))
        yield Gallery(
            [
                Chart(f"Suites against {name}", suites_chart(drawn[:_MOST_STRIPS], rival), caption),
                Chart(f"Shapes against {name}", every_shape, _extremes(duels)),
            ]
        )
    numbers = ("Shapes", "Geometric mean", "Faster", "Tied", "Slower", "Noise", "Best", "Worst")
    columns = {"Suite": TEXT, **dict.fromkeys(numbers, NUMBER), "Worst shape": CODE}
    yield Table(f"Against {name}", columns, list(map(_suite_row, suites)), _MOST_STRIPS)
    if losses := [_loss_row(duel) for duel in duels if duel.outcome == LOSS]:
        figures = dict.fromkeys(("Ratio", "Noise", "Ours, us", f"{name}, us"), NUMBER)
        columns = {"Shape": CODE, "Suite": TEXT, **figures, "Config": CODE}
        title = f"Losses to {name}: {len(losses)} of {formats.counted(len(duels), 'shape')}"
        yield Table(title, columns, losses, _SHOWN_ROWS)
    elif duels:
        yield Note(f"No shape is slower than {name} by more than its noise.")


def _extremes(duels: Sequence[Duel]) -> str:
    worst, best = (f"{duel.ratio:.2f} at {duel.result.case}" for duel in (duels[0], duels[-1]))
    return f"From {worst} to {best}." if len(duels) > 1 else f"The only one is {worst}."


def _suite_row(standing: Standing) -> Row:
    duels, total = standing.duels, len(standing.results)
    shapes = str(total) if len(duels) == total else f"{len(duels)} of {total}"
    if not duels:
        return [standing.name, shapes, mean_cell(standing), "no speeds to compare"]
    typical, most = standing.noise
    return [
        standing.name,
        shapes,
        mean_cell(standing),
        *(Cell(str(n := standing.count(o)), tone=o if n else TIE) for o in (WIN, TIE, LOSS)),
        Cell(f"{typical:.1%}", f"up to {most:.1%}"),
        *(Cell(f"{duel.ratio:.3f}", tone=duel.outcome) for duel in (duels[-1], duels[0])),
        shape_cell(duels[0].result.case),
    ]


def _loss_row(duel: Duel) -> Row:
    ours = duel.result.timed(OURS)
    return [
        shape_cell(duel.result.case),
        formats.suite_name(duel.result.case.suite),
        Cell(f"{duel.ratio:.3f}", tone=LOSS),
        f"{duel.noise:.1%}",
        f"{duel.our_us:,.1f}",
        f"{duel.their_us:,.1f}",
        (ours and ours.config) or formats.ABSENT,
    ]


def _saving(run: Run, everything: Standing) -> Iterator[Block]:
    saving = Saving.of(everything)
    if saving is None:
        text = 'For the time that a model would save, run it under tg.record("shapes.csv"), then:'
        yield missing(text, "triton-gemm bench --shapes shapes.csv")
        return
    savings = {s.name: found for s in by_suite(run) if (found := Saving.of(s))}
    rows = [_saving_row(name, found) for name, found in savings.items()]
    if len(rows) > 1:
        rows.insert(0, _saving_row("all together", saving))
    numbers = ("Calls", "cuBLAS", "Ours", "Change", "Converting only the wins")
    columns = {"Suite": TEXT, **dict.fromkeys(numbers, NUMBER)}
    yield Table("The recorded program, weighted by calls", columns, rows, _SHOWN_ROWS)
    yield Note(
        f"In all, {saving.headline}: {saving.detail}. "
        "This is GPU time in the products alone, and not the program's running time."
    )
    costliest = sorted(saving.duels, key=lambda duel: -duel.calls * duel.their_us)[:_MOST_BARS]
    largest = sorted(saving.duels, key=lambda duel: -abs(duel.saved_us))[:_MOST_BARS]
    spent = [_bar(duel, duel.calls * duel.their_us, BASELINE) for duel in costliest]
    largest.sort(key=lambda duel: -duel.saved_us)
    saved = [_bar(duel, duel.saved_us, duel.outcome) for duel in largest]
    caption = f"The largest {len(spent)} of {formats.counted(len(saving.duels), 'shape')}."
    yield Gallery(
        [
            Chart("Where the time goes", charts.bars(spent, "ms in cuBLAS"), caption),
            Chart("Where it is saved or lost", charts.bars(saved, "ms saved"), caption),
        ]
    )


def _bar(duel: Duel, us: float, colour: str) -> charts.Bar:
    case = duel.result.case
    batch = f"{case.batch} of " if case.batch > 1 else ""
    name = f"{batch}{case.m}x{case.n}x{case.k} {case.dtype} {case.layout}"
    return charts.Bar(name, us / 1000, colour, formats.duration(us))


def _saving_row(name: str, saving: Saving) -> Row:
    def share(us: float) -> str:
        return f"{abs(us) / saving.their_us:.1%}"

    wins_us, untimed = saving.saved_by_wins_us, saving.untimed_calls
    return [
        name,
        Cell(f"{saving.calls:,}", f"{untimed:,} more wrong or skipped" if untimed else ""),
        formats.duration(saving.their_us),
        formats.duration(saving.their_us - saving.saved_us),
        Cell(saving.headline, share(saving.saved_us), saving.outcome),
        Cell(f"{formats.duration(wins_us)} saved", share(wins_us)),
    ]


def _left_out(run: Run) -> Iterator[Block]:
    reasons = Counter(result.skipped for result in run.results if result.skipped)
    reasons.update(f"{name}: {why}" for r in run.results for name, why in r.left_out.items())
    if reasons:
        rows = [[reason, str(count)] for reason, count in reasons.most_common()]
        yield Table("Skipped or left out", {"Because": TEXT, "Shapes": NUMBER}, rows, 4)
