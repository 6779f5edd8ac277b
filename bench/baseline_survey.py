"""Times torch beside our untuned choice on seeded random products, for `bench.fit_baseline`.

The result has a row for each product. A run that was stopped resumes.
"""

import argparse
import csv
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from bench import draws, survey, untuned
from triton_gemm import kernels, runtime
from triton_gemm.core.device import PRESETS, Device, current_gpu
from triton_gemm.report.contenders import torch_precision
from triton_gemm.tuning import selection, timer
from triton_gemm.tuning.store import Records
from triton_gemm.tuning.workbench import Workbench
from triton_gemm.workloads.case import Case

TIMINGS = survey.TIMINGS / "baseline.csv"
SEEDS = range(200, 207)
_PACE = timer.Pace(rounds=5, sample_ms=1, warm_ms=3)
_SETS = 24  # too few to outgrow L2 for the smallest products, but more take long to capture


class Timing(NamedTuple):
    seed: int
    case: Case
    ours_us: float
    torch_us: float


def cases() -> dict[str, tuple[int, Case]]:
    """By name, each with its seed."""
    return {str(case): (seed, case) for seed in SEEDS for case in draws.baseline_cases(seed)}


def timings(path: Path = TIMINGS) -> Iterator[Timing]:
    known = cases()
    for name, ours_us, torch_us in csv.reader(path.read_text().splitlines()):
        yield Timing(*known[name], float(ours_us), float(torch_us))


def measure(case: Case, device: Device) -> list[float] | None:
    """Our microseconds and torch's, or None if torch has no kernel for it."""
    problem, where = case.problem(), torch.device("cuda", torch.cuda.current_device())
    bench = Workbench(problem, device, where, most_sets=_SETS)
    config = next(selection.choices(problem, device, Records())).config
    launches = kernels.launches(problem, device, config)
    ours = bench.call(runtime.prepare(launches, device, where, bench.names))
    with torch_precision(case):
        if (theirs := bench.torchs_call()) is None:
            return None
        samples = timer.benchmark(
            [ours, theirs], device, sets=bench.sets, graphs=True, **_PACE._asdict()
        )
    return [round(statistics.median(each), 2) for each in samples]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.baseline_survey", description=__doc__)
    parser.add_argument("--out", type=Path, default=TIMINGS)
    args = parser.parse_args()
    if (device := current_gpu()) is None or device.name != PRESETS["h100"].name:
        parser.error("the estimate is fitted to an H100, and this machine has none")
    with args.out.open("a", newline="", buffering=1) as file:
        finished = {timing.case for timing in timings(args.out)}
        pending = [case for _, case in cases().values() if case not in finished]
        untuned.compile_choices((case.problem() for case in pending), device)
        for case in pending:
            survey.release_memory()
            if times := measure(case, device):
                csv.writer(file, lineterminator="\n").writerow([case, *times])
    return 0


if __name__ == "__main__":
    sys.exit(main())
