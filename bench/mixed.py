"""Benchmarks 300 seeded random products, untuned, against torch, and prints where we lose."""

import argparse
import sys
from pathlib import Path
from statistics import geometric_mean

import torch

from bench import draws, recording, untuned
from triton_gemm.core.device import Device, current_gpu
from triton_gemm.report import text
from triton_gemm.report.measure import Pace, measure
from triton_gemm.report.results import Run

SEED = 4  # once its results have guided a change, take the next
AIM = 0.90  # for every product
_BRISK = Pace(rounds=7, sample_ms=2, warm_ms=20)
_LISTED = 10


def benchmark(seed: int, device: Device, path: Path) -> Run:
    cases = list(draws.mixed_cases(seed))
    untuned.compile_choices((case.problem() for case in cases), device)
    run = recording.new_run(device, seed=str(seed))
    with run.saving(path) as add:
        for case in cases:
            torch.cuda.empty_cache()  # or the last shape's graphs would keep their memory
            add(measure(case, device, torch.device("cuda"), pace=_BRISK))
    return run


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.mixed", description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--out", type=Path, default=Path("bench-results/mixed.json"))
    args = parser.parse_args()
    if (device := current_gpu()) is None:
        parser.error("this needs a GPU")
    with untuned.empty_store():
        run = benchmark(args.seed, device, args.out)
    for result in sorted(run.results, key=lambda result: result.ratio or 0)[:_LISTED]:
        print(text.rows(result, timed=True))
    ratios = [result.ratio for result in run.results if result.ratio]
    short = sum(ratio < AIM for ratio in ratios)
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}; {short} of {len(ratios)} under {AIM}.")
    return int(len(ratios) < len(run.results) or short > 0)


if __name__ == "__main__":
    sys.exit(main())
