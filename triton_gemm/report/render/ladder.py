"""The section on the CUDA ladder beside Triton and cuBLAS, and any hardware counters."""

from collections.abc import Iterator

from triton_gemm.report import display
from triton_gemm.report.counters import HEADINGS
from triton_gemm.report.render import charts
from triton_gemm.report.render.blocks import Block, Cell, Chart, Gallery, Note, Row, Table
from triton_gemm.report.results import BASELINE, OURS, RIVALS, RUNG, Entry, Result, Run

_COMMAND = "triton-gemm bench --suite ladder --counters"
_MOST_CHARTS = 6


def blocks(run: Run) -> Iterator[Block]:
    with_rungs = [r for r in run.results if any(e.name.startswith(RUNG) for e in r.entries)]
    counted = [r for r in run.results if any(e.counters for e in r.entries)]
    if not with_rungs:
        yield Note.missing(
            "The ladder was not benchmarked. It needs a GPU and the CUDA toolkit:", _COMMAND
        )
    else:
        yield Note(
            "The rungs are raw CUDA kernels for float32, each adding one technique. "
            "Beside them Triton too keeps to the CUDA cores."
        )
        yield Gallery([_chart(result) for result in with_rungs[:_MOST_CHARTS]])
        if not counted:
            yield Note.missing("The run has no counters. They need Nsight Compute:", _COMMAND)
    if counted:
        yield Note(
            "Counters are Nsight Compute's, for a call's longest kernel. A sector is 32 bytes: "
            "4 a request is ideal for a float a lane, and 16 for a float4. Conflicts are between "
            "banks of shared memory, and include clashes with data that is arriving there."
        )
    # Shapes with counters come first, since the charts already show the other figures.
    tabled = {id(result): result for result in counted + with_rungs}.values()
    for place, result in enumerate(tabled):
        yield _table(result, shown=None if place == 0 else 0)


def _in_order(result: Result) -> list[Entry]:
    """The CUDA rungs in order, then Triton, then the rivals."""
    return sorted(result.entries, key=lambda e: (not e.name.startswith(RUNG), e.name in RIVALS))


def _name(entry: Entry) -> str:
    return RIVALS.get(entry.name, entry.name.removeprefix(RUNG))


def _chart(result: Result) -> Chart:
    def bar(entry: Entry) -> charts.Bar:
        if entry.wrong:
            return charts.Bar(_name(entry), 0, BASELINE, "WRONG")
        kind = next((k for k in (RUNG, *RIVALS) if entry.name.startswith(k)), OURS)
        return charts.Bar(_name(entry), entry.tflops or 0, kind, display.number(entry.ratio, ".2f"))

    baseline = result.timed(BASELINE)
    mark = (baseline and baseline.tflops) or 0
    drawing = charts.bars(list(map(bar, _in_order(result))), "TFLOPS", mark)
    caption = "CUDA rungs are amber and Triton is blue. Figures are speed relative to cuBLAS."
    return Chart(str(result.case), drawing, caption)


def _table(result: Result, shown: int | None) -> Table:
    counters = [name for name in HEADINGS if any(name in e.counters for e in result.entries)]

    def row(entry: Entry) -> Row:
        error = display.error(entry.error)
        if entry.wrong:
            return [_name(entry), Cell(f"WRONG, with error {error}", tone="wrong")]
        speeds = display.number(entry.tflops, ",.1f"), display.number(entry.ratio, ".3f")
        values = (display.three_digits(entry.counters.get(name)) for name in counters)
        return [_name(entry), *speeds, error, *values]

    headings = ["Kernel", "TFLOPS", "Ratio", "Error"]
    headings += [" ".join(HEADINGS[name]).strip().capitalize() for name in counters]
    rows = list(map(row, _in_order(result)))
    return Table(f"Kernels at {result.case}", headings, rows, shown)
