"""The last sections: every shape, then the hardware, the versions and the method."""

from collections.abc import Iterator

from triton_gemm.report import display
from triton_gemm.report.render.blocks import Block, Cell, Note, Row, Table
from triton_gemm.report.results import BASELINE, INDUCTOR, OURS, Entry, Result, Run
from triton_gemm.report.summary import Comparison, by_suite

_SOURCES = {
    "store": "from the tuning store",
    "table": "from the shipped table",
    "model": "from the cost model, untuned",
    "config": "forced",
}
_LABELS = {
    "gpu": "GPU",
    "triton": "Triton",
    "cuda": "CUDA",
    "python": "Python",
    "launcher": "Launcher",
    "source": "Digest of the source",
}
_CHECKING = (
    "Operands are normally distributed. Each contender's whole result is compared with float64, "
    "in norm and element by element. The error shown is relative, in norm. A wrong contender is "
    "not timed. cuBLAS stands for torch.matmul, which is timed even where its error is marked as "
    "outside that rule."
)
_TIMING = (
    "A time is the median of CUDA-graph replays, over copies of the operands that outgrow L2. "
    "After a warm-up the contenders run back to back, in a new order each round, because a card's "
    "clock depends on what ran just before. cuBLAS is timed twice, and a shape's noise is how far "
    "its ratio to itself is from 1. Bandwidth counts each element once. Host time is a rough "
    "figure for one warm call, from short bursts with no graph."
)
_INDUCTOR = (
    "Inductor is torch.compile of torch.matmul with the options of max-autotune-no-cudagraphs, "
    "compiled for each shape with static sizes. Its backends are left as they are, so by default "
    "it picks the faster of its Triton templates and cuBLAS. It allocates its own output, and is "
    "charged no copy."
)


def shapes(run: Run) -> Iterator[Block]:
    if not run.results:
        yield Note.missing("The run has no shapes: it was stopped before the first had finished.")
        return
    counts = any(result.case.count is not None for result in run.results)
    inductor = bool(by_suite(run, INDUCTOR))
    speeds = ["Ratio", "Time, us", *["Inductor, us"] * inductor, "TFLOPS", "Host, us"] * run.timed
    headings = ["Shape", "Suite", *["Calls"] * counts, *speeds, "Error", "Kernel", "Config"]

    rows: list[Row] = []
    for result in run.results:
        start: list[Cell | str] = [Cell.shape(result.case), display.suite_name(result.case.suite)]
        start += [display.number(result.case.count, ",")] * counts
        entries = [entry for entry in result.entries if entry.name == OURS]
        if not entries:
            rows.append([*start, Cell(f"skipped: {result.skipped or 'no result'}", tone="tie")])
        for entry in entries:  # the interpreter runs each kernel family
            measured = _speeds(result, entry, inductor=inductor) if run.timed else []
            rows.append([*start, *measured, *_verdict(result, entry)])
    yield Table("", headings, rows)


def method(run: Run) -> Iterator[Block]:
    facts = [[_LABELS.get(name, name), value] for name, value in run.environment.items()]
    yield Table("Hardware and versions", ["Part", "In this run"], facts)
    if run.figures:
        rows = [[name, display.three_digits(value)] for name, value in run.figures.items()]
        yield Table("Other measurements", ["Figure", "Value"], rows)
    yield Note(_CHECKING)
    if run.timed:
        yield Note(_TIMING)
    if by_suite(run, INDUCTOR):
        yield Note(_INDUCTOR)


def _speeds(result: Result, ours: Entry, *, inductor: bool) -> Row:
    shown = Entry(OURS, False, None) if ours.wrong else ours
    theirs = result.timed(BASELINE) or Entry(BASELINE, True, None)
    if comparison := not ours.wrong and Comparison.of(result):
        ratio = Cell(f"{comparison.ratio:.3f}", f"\u00b1{comparison.noise:.1%}", comparison.outcome)
    else:
        ratio = Cell("WRONG", tone="wrong") if ours.wrong else Cell(display.ABSENT)
    bandwidth = f"{display.three_digits(shown.gb_per_s)} GB/s" if shown.gb_per_s else ""
    return [
        ratio,
        Cell(display.number(shown.time_us, ",.1f"), _beside(theirs.time_us)),
        *[_inductor(result)] * inductor,
        Cell(display.three_digits(shown.tflops), bandwidth),
        Cell(display.number(shown.host_us, ".1f"), _beside(theirs.host_us)),
    ]


def _beside(their_us: float | None) -> str:
    return "" if their_us is None else f"cuBLAS {their_us:,.1f}"


def _inductor(result: Result) -> Cell:
    entry = result.entry(INDUCTOR)
    if entry is None:
        return Cell("failed" if INDUCTOR in result.left_out else display.ABSENT)
    if entry.wrong:
        return Cell("WRONG", tone="wrong")
    return Cell(display.number(entry.time_us, ",.1f"))


def _verdict(result: Result, ours: Entry) -> Row:
    theirs, their_error = result.entry(BASELINE), ""
    if theirs:
        their_error = f"torch {display.error(theirs.error)}{'' if theirs.right else ' (outside)'}"
    error = display.error(ours.error)
    config, source = ours.config or display.ABSENT, ours.source or ""
    return [
        Cell(f"WRONG: {error}", their_error, "wrong") if ours.wrong else Cell(error, their_error),
        config.partition("-")[0],
        Cell(config, _SOURCES.get(source, source)),
    ]
