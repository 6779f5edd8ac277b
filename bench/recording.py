"""A run that says which code it measured."""

import hashlib
from pathlib import Path

import triton_gemm
from triton_gemm.core.device import Device
from triton_gemm.report.results import Run, environment


def new_run(device: Device, **details: str) -> Run:
    digest = hashlib.sha256()
    for file in sorted(Path(triton_gemm.__file__).parent.rglob("*")):
        if file.suffix in (".py", ".cpp", ".json", ".jsonl", ".csv"):
            digest.update(file.read_bytes())
    return Run(environment(device) | details | {"source": digest.hexdigest()[:12]}, timed=True)


def named(name: str, figures: dict[str, float]) -> dict[str, float]:
    """As a run stores them: under their program's name, to five digits."""
    return {f"{name}: {figure}": float(f"{x:.5g}") for figure, x in figures.items()}
