"""The last sections: every shape, then the hardware, the versions and the method."""

from collections.abc import Iterator

from triton_gemm.report import display
from triton_gemm.report.render.blocks import Block, Cell, Note, Row, Table
from triton_gemm.report.results import (
    BASELINE,
    CUBLASLT,
    INDUCTOR,
    OURS,
    RIVALS,
    Entry,
    Result,
    Run,
)
from triton_gemm.report.summary import Comparison, by_suite

_SOURCES = {
    "store": "from the tuning store",
    "table": "from the shipped table",
    "model": "from the cost model, untuned",
    "config": "forced",
}
_VERDICTS = {None: "", "": "; tg.enable() takes it"}  # by `why_left`
_NOT_TAKEN = "; not taken by tg.enable()"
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
_CUBLASLT = (
    "cuBLASLt is the fastest correct algorithm among all that its heuristic offers for the shape, "
    "with 32 MiB of workspace. A short benchmark picks it, and it is then timed like the others."
)
_OPTIONAL_RIVALS = {INDUCTOR: _INDUCTOR, CUBLASLT: _CUBLASLT}


def shapes(run: Run) -> Iterator[Block]:
    if not run.results:
        yield Note.missing("The run has no shapes: it was stopped before the first had finished.")
        return
    counts = any(result.case.count is not None for result in run.results)
    rivals = [rival for rival in _OPTIONAL_RIVALS if by_suite(run, rival)]
    speeds = ["Ratio", "Time, us", *(f"{RIVALS[x]}, us" for x in rivals), "TFLOPS", "Host, us"]
    headings = ["Shape", "Suite", *["Calls"] * counts, *speeds * run.timed]
    headings += ["Error", "Kernel", "Config"]

    rows: list[Row] = []
    for result in (result for suite in by_suite(run) for result in suite.results):
        start: list[Cell | str] = [Cell.shape(result.case), display.suite_name(result.case.suite)]
        start += [_calls(result)] * counts
        entries = [entry for entry in result.entries if entry.name == OURS]
        if not entries:
            rows.append([*start, Cell(f"skipped: {result.skipped or 'no result'}", tone="tie")])
        for entry in entries:  # the interpreter runs each kernel family
            measured = _speeds(result, entry, rivals) if run.timed else []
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
    yield from (Note(text) for rival, text in _OPTIONAL_RIVALS.items() if by_suite(run, rival))


def _calls(result: Result) -> Cell:
    nearby = f"{result.nearby.calls:,} nearby" if result.nearby else ""
    return Cell(display.number(result.case.count, ","), nearby)


def _speeds(result: Result, ours: Entry, rivals: list[str]) -> Row:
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
        *(_rival(result, rival) for rival in rivals),
        Cell(display.three_digits(shown.tflops), bandwidth),
        Cell(display.number(shown.host_us, ".1f"), _beside(theirs.host_us)),
    ]


def _beside(their_us: float | None) -> str:
    return "" if their_us is None else f"cuBLAS {their_us:,.1f}"


def _rival(result: Result, name: str) -> Cell:
    entry = result.entry(name)
    if entry is None:
        return Cell("left out" if name in result.left_out else display.ABSENT)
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
        Cell(config, _SOURCES.get(source, source) + _VERDICTS.get(result.why_left, _NOT_TAKEN)),
    ]
