"""`triton-gemm bench`."""

import argparse
import io
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from triton_gemm import runtime
from triton_gemm.cli import report
from triton_gemm.cli.cases import add_limits, add_many, read_many
from triton_gemm.core.device import INTERPRETER, Device, current_gpu
from triton_gemm.core.problem import PRECISIONS
from triton_gemm.precompile import background
from triton_gemm.report import accuracy, contenders, text
from triton_gemm.report.ceilings import add_ceilings
from triton_gemm.report.measure import measure, why_skipped
from triton_gemm.report.profiled import add_counters
from triton_gemm.report.results import CUBLASLT, INDUCTOR, LADDER_SUITE, RIVALS, Run, environment
from triton_gemm.report.weighing import weigh
from triton_gemm.workloads.agenda import Agenda, Row
from triton_gemm.workloads.case import Case

_ADDITIONS = {
    "--cuda": "the CUDA ladder's kernels for fp32 shapes",
    "--counters": "Nsight Compute's counters",
    "--inductor": "Inductor's max-autotune",
    "--cublaslt": "the fastest of cuBLASLt's algorithms, for plain products",
    "--accuracy": "each float32 route's error and speed on every kind of input",
}


class Additions(NamedTuple):
    """What a case's benchmark has, beside torch and our kernel."""

    rungs: bool = False
    counters: bool = False
    rivals: tuple[str, ...] = ()
    trials: accuracy.Programme | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_many(parser)
    add_limits(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for results and report; default bench-results/TIME"
    )
    for flag, addition in _ADDITIONS.items():
        parser.add_argument(flag, action="store_true", help=f"add {addition}")


def run(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + args.budget
    device = INTERPRETER if runtime.INTERPRETING else current_gpu()
    if device is None:
        with redirect_stderr(io.StringIO()):  # fail early on bad input; the child prints warnings
            _read_cases(args)
        # Triton chooses the interpreter when it is imported, so that takes a new process.
        print("No NVIDIA GPU of sm_80 or later was found.", flush=True)
        return _run_in_interpreter(args.argv)

    cases = _read_cases(args)
    cases = [each for case in cases for each in _as_raced(case, args)]
    if device.interpreted:
        cases = [case.shrunk() for case in cases]
    agenda = Agenda.of(cases, device, args.lengths)
    record = Run(environment(device), timed=not device.interpreted, rows=len(agenda.everything))
    path = (args.out or Path("bench-results", record.date.replace(":", ""))) / "results.json"
    path.parent.mkdir(parents=True, exist_ok=True)  # fail now, not after the first benchmark
    if args.cuda and not any(map(contenders.rungs_can_run, cases)):
        print(f"The CUDA ladder is left out: {contenders.RUNGS_NEED}.")
    additions = {row.case: _additions(row.case, args) for row in agenda.rows}
    with _interrupted_once():
        try:
            benchmark_all(agenda.rows, additions, device, record, path, deadline=deadline)
        finally:
            if record.results:
                print(f"Saved {path}")
                report.write(record, path.parent)
    all_skipped = all(result.skipped for result in record.results)
    return int(all_skipped or any(result.wrong for result in record.results))


def benchmark_all(
    rows: Sequence[Row],
    additions: Mapping[Case, Additions],
    device: Device,
    record: Run,
    path: Path,
    *,
    deadline: float = math.inf,
    line_up: contenders.LineUp = contenders.line_up,
) -> None:
    """Benchmark the rows into `record`, saving after each. The first may pass the deadline."""
    where = torch.device("cpu" if device.interpreted else "cuda")
    _compile_ahead(rows, device, where)
    additions, has_profiler = _available(additions, device), True
    if record.timed:
        add_ceilings(record.ceilings, (row.case for row in rows), device, where)

    print(text.heading(record), flush=True)
    with record.saving(path) as add:
        for done, row in enumerate(rows):
            if time.monotonic() >= deadline and any(x.entries for x in record.results):
                print(f"The budget is spent, with {len(rows) - done} of {len(rows)} shapes to go.")
                break
            _compile_ahead(rows[done:], device, where)
            torch.cuda.empty_cache()  # free the memory of the previous shape's CUDA graphs
            rungs, counters, rivals, trials = additions[row.case]
            result = measure(row.case, device, where, cuda=rungs, rivals=rivals, line_up=line_up)
            weigh(result, row, device)
            if trials and not result.skipped:
                accuracy.add_trials(result, trials, device, where)
            if counters and has_profiler and not result.skipped:
                try:
                    add_counters(result, device, cuda=rungs)
                except RuntimeError as error:
                    print(f"Counters are left out: {error}")
                    has_profiler = False
            add(result)
            print(text.rows(result, timed=record.timed), flush=True)
    print(f"\n{text.summary(record)}")


def _compile_ahead(rows: Sequence[Row], device: Device, where: torch.device) -> None:
    cases = (row.case for row in rows[: background.LOOKAHEAD])
    problems = (case.problem() for case in cases if not why_skipped(case, device, where))
    background.compile_ahead(problems, device, to_tune=False)


def _available(wanted: Mapping[Case, Additions], device: Device) -> Mapping[Case, Additions]:
    """Without those that lack a tool or a GPU. It says which."""
    if any(x.rungs for x in wanted.values()) and (cause := contenders.what_the_rungs_lack(device)):
        print(f"The CUDA ladder is left out: {cause}.")
        wanted = {case: x._replace(rungs=False) for case, x in wanted.items()}
    if device.interpreted:
        for rival in dict.fromkeys(rival for x in wanted.values() for rival in x.rivals):
            print(f"{RIVALS[rival]} is left out: it needs a GPU.")
        wanted = {case: x._replace(rivals=()) for case, x in wanted.items()}
    return wanted


def _additions(case: Case, args: argparse.Namespace) -> Additions:
    inductor = args.inductor or case.suite == contenders.FUSED_SUITE
    return Additions(
        rungs=_has_rungs(case, args) and case.dtype == "ieee",
        counters=args.counters,
        rivals=(INDUCTOR,) * inductor + (CUBLASLT,) * args.cublaslt,
        trials=accuracy.EVERYTHING if args.accuracy and _is_float32(case) else None,
    )


def _has_rungs(case: Case, args: argparse.Namespace) -> bool:
    return (args.cuda or case.suite == LADDER_SUITE) and contenders.rungs_can_run(case)


def _as_raced(case: Case, args: argparse.Namespace) -> list[Case]:
    """The ladder uses only CUDA cores, so we do too beside it. A recorded row also stays."""
    if case.dtype != "fp32" or not _has_rungs(case, args):
        return [case]
    return [case] * bool(case.count) + [replace(case, dtype="ieee", count=None)]


def _read_cases(args: argparse.Namespace) -> list[Case]:
    cases = read_many(args)
    if args.accuracy and not any(map(_is_float32, cases)):
        raise ValueError("--accuracy needs a float32 shape, as with --dtype fp32 or --suite fp32")
    return cases


def _is_float32(case: Case) -> bool:
    return case.dtype in PRECISIONS and case.is_plain and not case.unsupported


def _run_in_interpreter(argv: Sequence[str]) -> int:
    command = [sys.executable, "-m", "triton_gemm", *argv]
    environ = os.environ | {"TRITON_INTERPRET": "1"}
    with _interrupted_once(), subprocess.Popen(command, env=environ) as child:
        try:
            return child.wait()
        except KeyboardInterrupt:
            child.terminate()  # it writes its report before it ends
            return child.wait()


@contextmanager
def _interrupted_once() -> Iterator[None]:
    """Treat SIGTERM, as a job scheduler sends it, like Ctrl-C. Ignore it while already stopping."""
    stopping = False

    def interrupt(number: int, frame: object) -> None:
        nonlocal stopping
        if number == signal.SIGINT or not stopping:
            stopping = True
            raise KeyboardInterrupt

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
