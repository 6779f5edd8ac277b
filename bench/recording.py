"""A run that says which code it measured, and the loop that fills one in."""

import argparse
import gc
import hashlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch

import triton_gemm
from bench import untuned
from bench.racing import Figures
from bench.targets import Target, as_table, exit_status
from triton_gemm.core.device import Device
from triton_gemm.report.results import Run, environment

Measurements = Mapping[str, Callable[[], Figures]]


def new_run(device: Device, **details: str) -> Run:
    digest = hashlib.sha256()
    for file in sorted(Path(triton_gemm.__file__).parent.rglob("*")):
        if file.suffix in (".py", ".cpp", ".json", ".jsonl", ".csv"):
            digest.update(file.read_bytes())
    return Run(environment(device) | details | {"source": digest.hexdigest()[:12]}, timed=True)


def named(name: str, figures: dict[str, float]) -> dict[str, float]:
    """As a run stores them: under their program's name, to five digits."""
    return {f"{name}: {figure}": float(f"{x:.5g}") for figure, x in figures.items()}


def chosen(
    every: Measurements, texts: list[str] | None, parser: argparse.ArgumentParser
) -> Measurements:
    """Those that `--only` names."""
    found = {name: x for name, x in every.items() if any(text in name for text in texts or [""])}
    if not found:
        parser.error(f"--only matches none of: {'; '.join(every)}")
    return found


def measure_all(
    measurements: Measurements, targets: Callable[[Figures], Iterable[Target]], device: Device,
    out: Path,
) -> int:  # fmt: skip
    """Untuned, saving after each. It prints the targets, and returns their `exit_status`."""
    run = new_run(device)
    with untuned.empty_store():
        for name, measure in measurements.items():
            gc.collect()
            torch.cuda.empty_cache()  # or the last one's graphs would keep their memory
            torch.manual_seed(0)
            print(found := named(name, measure()), flush=True)
            run.figures |= found
            run.save(out)
    print(as_table(found_targets := list(targets(run.figures))))
    return exit_status(found_targets)
