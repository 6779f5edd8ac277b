"""`triton-gemm bench`."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from triton_gemm import runtime
from triton_gemm.device import INTERPRETER, Device, current_gpu
from triton_gemm.report import text
from triton_gemm.report.case import Case
from triton_gemm.report.measure import measure
from triton_gemm.report.results import Run, environment


def run(cases: Sequence[Case], folder: Path | None, argv: Sequence[str]) -> int:
    device = INTERPRETER if runtime.INTERPRETING else current_gpu()
    if device is None:
        # Triton chooses the interpreter when it is imported, so that takes a new process.
        print("No NVIDIA GPU of sm_80 or later was found.", flush=True)
        command = [sys.executable, "-m", "triton_gemm", *argv]
        return subprocess.call(command, env=os.environ | {"TRITON_INTERPRET": "1"})

    if device.interpreted:
        cases = list(dict.fromkeys(case.shrunk() for case in cases))
    record = Run(environment(device), timed=not device.interpreted)
    path = (folder or Path("bench-results", record.date.replace(":", ""))) / "results.json"
    path.parent.mkdir(parents=True, exist_ok=True)  # fail now, not after the first race
    race_all(cases, device, record, path)
    print(f"Saved {path}")
    all_skipped = all(result.skipped for result in record.results)
    return int(all_skipped or any(result.wrong for result in record.results))


def race_all(cases: Sequence[Case], device: Device, record: Run, path: Path) -> None:
    """Add the cases to `record`, saving it after each."""
    where = torch.device("cpu" if device.interpreted else "cuda")
    print(text.heading(record), flush=True)
    for case in cases:
        record.results.append(measure(case, device, where))
        record.save(path)
        print(text.rows(record.results[-1], timed=record.timed), flush=True)
    print(f"\n{text.summary(record)}")
