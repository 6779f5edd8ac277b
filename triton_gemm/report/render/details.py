"""The last sections: every shape, then the hardware, the versions and the method."""

from collections.abc import Iterator

from triton_gemm.report import formats
from triton_gemm.report.render.blocks import (
    CODE,
    NUMBER,
    TEXT,
    Block,
    Cell,
    Note,
    Row,
    Table,
    missing,
    shape_cell,
)
from triton_gemm.report.results import BASELINE, INDUCTOR, OURS, Entry, Result, Run
from triton_gemm.report.summary import Duel, by_suite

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
    "Operands are normally distributed. Each contender's whole result is held to float64, in norm "
    "and element by element, and the error shown is relative, in norm. A wrong contender is not "
    "timed. cuBLAS stands for torch.matmul, which is timed even where its error is marked as "
    "outside that rule."
)
_TIMING = (
    "A time is the median of CUDA-graph replays, over copies of the operands that outgrow L2. "
    "After a warm-up the contenders run back to back, in a new order each round, because a card's "
    "clock depends on what ran just before. cuBLAS enters twice, and a shape's noise is how far "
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
        yield missing("The run has no shapes: it was stopped before the first had finished.")
        return
    columns = {"Shape": CODE, "Suite": TEXT}
    if counts := any(result.case.count is not None for result in run.results):
        columns["Calls"] = NUMBER
    inductor = bool(by_suite(run, INDUCTOR))
    if run.timed:
        speeds = ["Ratio", "Time, us", *["Inductor, us"] * inductor, "TFLOPS", "Host, us"]
        columns |= dict.fromkeys(speeds, NUMBER)
    columns |= {"Error": NUMBER, "Kernel": TEXT, "Config": CODE}

    rows: list[Row] = []
    for result in run.results:
        start: list[Cell | str] = [shape_cell(result.case), formats.suite_name(result.case.suite)]
        start += [formats.number(result.case.count, ",")] * counts
        entries = [entry for entry in result.entries if entry.name == OURS]
        if not entries:
            rows.append([*start, Cell(f"skipped: {result.skipped or 'no result'}", tone="tie")])
        for entry in entries:  # the interpreter runs each kernel family
            measured = _speeds(result, entry, inductor=inductor) if run.timed else []
            rows.append([*start, *measured, *_verdict(result, entry)])
    yield Table("", columns, rows)


def method(run: Run) -> Iterator[Block]:
    facts = [[_LABELS.get(name, name), value] for name, value in run.environment.items()]
    yield Table("Hardware and versions", {"Part": TEXT, "In this run": TEXT}, facts)
    if run.figures:
        rows = [[name, formats.three_digits(value)] for name, value in run.figures.items()]
        yield Table("Other measurements", {"Figure": TEXT, "Value": NUMBER}, rows)
    yield Note(_CHECKING)
    if run.timed:
        yield Note(_TIMING)
    if by_suite(run, INDUCTOR):
        yield Note(_INDUCTOR)


def _find(result: Result, name: str) -> Entry | None:
    return next((entry for entry in result.entries if entry.name == name), None)


def _speeds(result: Result, ours: Entry, *, inductor: bool) -> Row:
    shown = Entry(OURS, False, None) if ours.wrong else ours
    theirs = result.timed(BASELINE) or Entry(BASELINE, True, None)
    if duel := not ours.wrong and Duel.of(result):
        ratio = Cell(f"{duel.ratio:.3f}", f"\u00b1{duel.noise:.1%}", duel.outcome)
    else:
        ratio = Cell("WRONG", tone="wrong") if ours.wrong else Cell(formats.ABSENT)
    bandwidth = f"{formats.three_digits(shown.gb_per_s)} GB/s" if shown.gb_per_s else ""
    return [
        ratio,
        Cell(formats.number(shown.time_us, ",.1f"), _beside(theirs.time_us)),
        *[_inductor(result)] * inductor,
        Cell(formats.three_digits(shown.tflops), bandwidth),
        Cell(formats.number(shown.host_us, ".1f"), _beside(theirs.host_us)),
    ]


def _beside(their_us: float | None) -> str:
    return "" if their_us is None else f"cuBLAS {their_us:,.1f}"


def _inductor(result: Result) -> Cell:
    entry = _find(result, INDUCTOR)
    if entry is None:
        return Cell("failed" if INDUCTOR in result.left_out else formats.ABSENT)
    if entry.wrong:
        return Cell("WRONG", tone="wrong")
    return Cell(formats.number(entry.time_us, ",.1f"))


def _verdict(result: Result, ours: Entry) -> Row:
    theirs, their_error = _find(result, BASELINE), ""
    if theirs:
        their_error = f"torch {formats.error(theirs.error)}{'' if theirs.right else ' (outside)'}"
    error = formats.error(ours.error)
    config, source = ours.config or formats.ABSENT, ours.source or ""
    return [
        Cell(f"WRONG: {error}", their_error, "wrong") if ours.wrong else Cell(error, their_error),
        config.partition("-")[0],
        Cell(config, _SOURCES.get(source, source)),
    ]
