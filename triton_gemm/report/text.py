"""Results as plain text for the terminal. It needs no GPU."""

import io
from collections.abc import Container, Iterable, Sequence
from itertools import zip_longest

from rich.console import Console
from rich.table import Table
from rich.text import Text

from triton_gemm.core.files import printable
from triton_gemm.report import display
from triton_gemm.report.changes import Changes
from triton_gemm.report.counters import HEADINGS
from triton_gemm.report.results import BASELINE, OURS, RIVALS, Entry, Result, Run, Trial
from triton_gemm.report.saving import Saving, coverage
from triton_gemm.report.summary import Tally, accuracy_rows, accuracy_sentence, by_suite

# Each column's least width. Shapes are printed as they finish, and must still line up.
_NAMES = {"problem": 34, "contender": 18}
_SPEEDS = {"time us": 8, "TFLOPS": 6, "GB/s": 5, "ratio": 6, "noise": 5, "host us": 7}
_VERDICT = {"error": 7, "config": 0}


def table(
    rows: Iterable[Sequence[str]], widths: Iterable[int] = (), right: Container[int] = ()
) -> str:
    """Aligned columns, never wrapped or cut. `right` has the indices of the right-aligned ones."""
    grid, least = Table.grid(padding=(0, 2)), iter(widths)
    # A whole column is one cell, since rich is slow for each cell. `Text` is never read as markup.
    cells = [Text("\n".join(map(printable, column))) for column in zip_longest(*rows, fillvalue="")]
    for index in range(len(cells)):
        grid.add_column(justify="right" if index in right else "left", min_width=next(least, 0))
    grid.add_row(*cells)
    lines = Console(file=io.StringIO(), width=2**31).render_lines(grid, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def heading(run: Run) -> str:
    names = run.environment
    versions = f"torch {names['torch']}, Triton {names['triton']}"
    if run.timed:
        title = f"{names['gpu']}, {versions}. Ratio is torch's time over ours: above 1 we win."
    else:
        title = f"Triton's interpreter, {versions}. The shapes are shrunk, and nothing is timed."
    columns = _NAMES | (_SPEEDS if run.timed else {}) | _VERDICT
    return f"{title}\n\n{_contenders([list(columns)], timed=run.timed)}"


def rows(result: Result, *, timed: bool) -> str:
    if result.skipped:
        return table([[str(result.case), f"skipped: {result.skipped}"]], _NAMES.values())
    entries = [
        [
            "" if position else str(result.case),
            entry.name,
            *(_speeds(entry, result.noise) if timed else []),
            display.error(entry.error),
            _remark(entry, is_left=entry.name == OURS and bool(result.why_left)),
        ]
        for position, entry in enumerate(result.entries)
    ]
    left_out = [["", name, f"left out: {why}"] for name, why in result.left_out.items()]
    tables = [_contenders(entries, timed=timed), table(left_out, _NAMES.values())]
    return "\n".join(filter(None, [*tables, _counters(result), _accuracy(result)]))


def summary(run: Run) -> str:
    lines = [
        suite.sentence(rival)
        for rival in RIVALS
        for suite in by_suite(run, rival)
        if suite.comparisons or suite.wrong
    ]
    for result in run.results:
        if sentence := accuracy_sentence(accuracy_rows(result)):
            lines.append(f"{result.case}: {sentence}")
    if saving := Saving.of(run.results):
        lines += [f"{name}: {x}, {saving.detail(x)}." for name, x in saving.changes().items()]
    lines += filter(None, [coverage(run)])
    lines.append(f"Against float64: {Tally.of(run)}.")
    if not run.timed:
        lines.append("Nothing was timed: that takes an NVIDIA GPU, with TRITON_INTERPRET unset.")
    return _join(lines)


def changes(found: Changes) -> str:
    lines = [f"Against the run of {found.old.date}:", *filter(None, [found.warning])]
    lines += found.sentences()
    moves = [[change.result.case, change.old, change.new] for change in found.states]
    moves += [
        [new.result.case, f"{old.ratio:.3f}", f"{new.ratio:.3f}"]
        for old, new in found.slower + found.faster
    ]
    lines += table(["", str(case), f"{old} -> {new}"] for case, old, new in moves).splitlines()
    return _join(lines)


def _join(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def _contenders(rows: Iterable[Sequence[str]], *, timed: bool) -> str:
    widths = (_NAMES | (_SPEEDS if timed else {}) | _VERDICT).values()
    return table(rows, widths, right=range(len(_NAMES), len(widths) - 1))


def _counters(result: Result) -> str:
    headings = [["", "", *words] for words in zip(*HEADINGS.values(), strict=True)]
    rows = [
        ["", entry.name, *(display.three_digits(entry.counters.get(name)) for name in HEADINGS)]
        for entry in result.entries
        if entry.counters
    ]
    return table(headings + rows, _NAMES.values(), range(2, len(rows[0]))) if rows else ""


def _accuracy(result: Result) -> str:
    rows = [["", "worst error over |A||B|, ratio", *result.routes, "fp32's limit"]]
    for row in accuracy_rows(result):
        verdict = "met" if row.within_limit else "EXCEEDED"
        limit = f"{display.error(row.limit)} {verdict}" if row.limit else display.ABSENT
        rows.append(["", row.kind, *(_trial(row.trials.get(r)) for r in result.routes), limit])
    return table(rows, right=range(2, 2 + len(result.routes))) if result.trials else ""


def _trial(trial: Trial | None) -> str:
    if trial is None:
        return display.ABSENT
    speed = "WRONG" if trial.wrong else display.number(trial.ratio, ".3f")
    return f"{display.error(trial.worst)} {speed}"


def _speeds(entry: Entry, noise: float | None) -> list[str]:
    if entry.time_us is None or entry.wrong:
        return [display.ABSENT] * len(_SPEEDS)
    versus = (
        ["", display.number(noise, ".1%")] if entry.name == BASELINE else [f"{entry.ratio:.3f}", ""]
    )
    rates = [f"{entry.tflops:.1f}", f"{entry.gb_per_s:.0f}"]
    return [f"{entry.time_us:.1f}", *rates, *versus, f"{entry.host_us:.1f}"]


def _remark(entry: Entry, *, is_left: bool) -> str:
    choice = (entry.config or "") + (f" ({entry.source})" if entry.source else "")
    if entry.right:
        return choice + "; not taken by tg.enable()" * is_left
    return "outside the error rule" if entry.name == BASELINE else f"WRONG {choice}"
