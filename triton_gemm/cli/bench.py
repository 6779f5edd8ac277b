"""`triton-gemm bench`."""

import argparse
import os
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from triton_gemm import runtime
from triton_gemm.cli.cases import add_many, dry_run, read_many
from triton_gemm.device import INTERPRETER, Device, current_gpu
from triton_gemm.report import contenders, text
from triton_gemm.report.case import Case
from triton_gemm.report.ceilings import add_ceilings
from triton_gemm.report.measure import measure
from triton_gemm.report.profiled import add_counters
from triton_gemm.report.results import Run, environment


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_many(parser)
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for results.json; default bench-results/TIME"
    )
    parser.add_argument("--cuda", action="store_true", help="add the CUDA ladder to fp32 races")
    parser.add_argument("--counters", action="store_true", help="add Nsight Compute's counters")
    parser.add_argument("--inductor", action="store_true", help="add Inductor's max-autotune")


def run(args: argparse.Namespace) -> int:
    cases = read_many(args)
    if args.dry_run:
        return dry_run(cases)
    device = INTERPRETER if runtime.INTERPRETING else current_gpu()
    if device is None:
        # Triton chooses the interpreter when it is imported, so that takes a new process.
        print("No NVIDIA GPU of sm_80 or later was found.", flush=True)
        command = [sys.executable, "-m", "triton_gemm", *args.argv]
        return subprocess.call(command, env=os.environ | {"TRITON_INTERPRET": "1"})

    if device.interpreted:
        cases = list(dict.fromkeys(case.shrunk() for case in cases))
    record = Run(environment(device), timed=not device.interpreted)
    path = (args.out or Path("bench-results", record.date.replace(":", ""))) / "results.json"
    path.parent.mkdir(parents=True, exist_ok=True)  # fail now, not after the first race
    counted, inductor = (cases if asked else () for asked in (args.counters, args.inductor))
    race_all(cases, device, record, path, cuda=args.cuda, counted=counted, inductor=inductor)
    print(f"Saved {path}")
    all_skipped = all(result.skipped for result in record.results)
    return int(all_skipped or any(result.wrong for result in record.results))


def race_all(
    cases: Sequence[Case],
    device: Device,
    record: Run,
    path: Path,
    *,
    cuda: bool,
    counted: Collection[Case],
    inductor: Collection[Case] = (),
) -> None:
    """Add the cases to `record`, saving it after each. A missing tool costs only its own part."""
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
    counted, inductor = set(counted), set(inductor)
    if record.timed:
        add_ceilings(record.ceilings, cases, device, where)

    print(text.heading(record), flush=True)
    with record.saving(path) as add:
        for case in cases:
            torch.cuda.empty_cache()  # or the last shape's graphs would keep their memory
            rungs = case in with_rungs
            result = measure(case, device, where, cuda=rungs, inductor=case in inductor)
            if case in counted and not result.skipped:
                try:
                    add_counters(result, device, cuda=rungs)
                except RuntimeError as error:
                    print(f"Counters are left out: {error}")
                    counted = ()
            add(result)
            print(text.rows(result, timed=record.timed), flush=True)
    print(f"\n{text.summary(record)}")
