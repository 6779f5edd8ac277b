"""`triton-gemm bench`."""

import argparse
import io
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import torch

from triton_gemm import runtime
from triton_gemm.cli import report
from triton_gemm.cli.cases import add_many, read_many
from triton_gemm.core.device import INTERPRETER, Device, current_gpu
from triton_gemm.core.problem import PRECISIONS
from triton_gemm.report import accuracy, contenders, text
from triton_gemm.report.ceilings import add_ceilings
from triton_gemm.report.measure import measure
from triton_gemm.report.profiled import add_counters
from triton_gemm.report.results import Run, environment
from triton_gemm.workloads.case import Case

_ADDITIONS = {
    "--cuda": "the CUDA ladder's kernels for fp32 shapes",
    "--counters": "Nsight Compute's counters",
    "--inductor": "Inductor's max-autotune",
    "--accuracy": "each float32 route's error and speed on every kind of input",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_many(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for results and report; default bench-results/TIME"
    )
    for flag, addition in _ADDITIONS.items():
        parser.add_argument(flag, action="store_true", help=f"add {addition}")


def run(args: argparse.Namespace) -> int:
    device = INTERPRETER if runtime.INTERPRETING else current_gpu()
    if device is None:
        with redirect_stderr(io.StringIO()):  # fail early on bad input; the child prints warnings
            _read_cases(args)
        # Triton chooses the interpreter when it is imported, so that takes a new process.
        print("No NVIDIA GPU of sm_80 or later was found.", flush=True)
        return _run_in_interpreter(args.argv)

    cases = _read_cases(args)
    if device.interpreted:
        cases = list(dict.fromkeys(case.shrunk() for case in cases))
    record = Run(environment(device), timed=not device.interpreted)
    path = (args.out or Path("bench-results", record.date.replace(":", ""))) / "results.json"
    path.parent.mkdir(parents=True, exist_ok=True)  # fail now, not after the first benchmark
    counted = cases if args.counters else ()
    inductor = [case for case in cases if args.inductor or case.suite == contenders.FUSED_SUITE]
    tried = dict.fromkeys(_float32(cases) if args.accuracy else (), accuracy.EVERYTHING)
    with _interrupted_once():
        try:
            benchmark_all(
                cases,
                device,
                record,
                path,
                cuda=args.cuda,
                counted=counted,
                inductor=inductor,
                tried=tried,
            )
        finally:
            if record.results:
                print(f"Saved {path}")
                report.write(record, path.parent)
    all_skipped = all(result.skipped for result in record.results)
    return int(all_skipped or any(result.wrong for result in record.results))


def benchmark_all(
    cases: Sequence[Case],
    device: Device,
    record: Run,
    path: Path,
    *,
    cuda: bool,
    counted: Collection[Case],
    inductor: Collection[Case] = (),
    line_up: contenders.LineUp = contenders.line_up,
    tried: Mapping[Case, accuracy.Programme] | None = None,
) -> None:
    """Benchmark the cases into `record`, saving after each. Parts that lack a tool are left out."""
    where = torch.device("cpu" if device.interpreted else "cuda")
    asked = {case for case in cases if cuda or case.suite == contenders.LADDER_SUITE}
    with_rungs = {case for case in asked if contenders.rungs_can_run(case)}
    if cuda and not with_rungs:
        print(f"The CUDA ladder is left out: {contenders.RUNGS_NEED}.")
    if with_rungs and (missing := contenders.what_the_rungs_lack(device)):
        print(f"The CUDA ladder is left out: {missing}.")
        with_rungs.clear()
    if inductor and device.interpreted:
        print("Inductor is left out: it needs a GPU.")
        inductor = ()
    counted = set(counted)
    if record.timed:
        add_ceilings(record.ceilings, cases, device, where)

    print(text.heading(record), flush=True)
    with record.saving(path) as add:
        for case in cases:
            torch.cuda.empty_cache()  # free the memory of the previous shape's CUDA graphs
            rungs, compiled = case in with_rungs, case in inductor
            result = measure(case, device, where, cuda=rungs, inductor=compiled, line_up=line_up)
            if tried and case in tried and not result.skipped:
                accuracy.add_trials(result, tried[case], device, where)
            if case in counted and not result.skipped:
                try:
                    add_counters(result, device, cuda=rungs)
                except RuntimeError as error:
                    print(f"Counters are left out: {error}")
                    counted = ()
            add(result)
            print(text.rows(result, timed=record.timed), flush=True)
    print(f"\n{text.summary(record)}")


def _read_cases(args: argparse.Namespace) -> list[Case]:
    cases = read_many(args)
    if args.accuracy and not _float32(cases):
        raise ValueError("--accuracy needs a float32 shape, as with --dtype fp32 or --suite fp32")
    return cases


def _float32(cases: Sequence[Case]) -> list[Case]:
    return [c for c in cases if c.dtype in PRECISIONS and c.is_plain and not c.unsupported]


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
