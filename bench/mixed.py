"""Benchmarks seeded random products, untuned, against torch, and prints where we lose."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch

from bench import draws, recording, untuned
from bench.targets import Target, as_table, exit_status, none_wrong
from triton_gemm.core.device import Device, current_gpu
from triton_gemm.report import text
from triton_gemm.report.measure import measure
from triton_gemm.report.results import Result, Run
from triton_gemm.tuning.timer import THOROUGH, Pace
from triton_gemm.workloads.case import Case

SEED = 9  # once its results have guided a change, take the next
AIM = 0.90  # for nearly every product
MODEL_SUITES = ("layers", "prefill")
REPEATING_SUITES = ("quick", "ladder")  # built-in ones, whose shapes resemble those of others
_BRISK = Pace(rounds=7, sample_ms=2, warm_ms=20)
_LISTED = 10


class Suite(NamedTuple):
    draw: Callable[[int], Iterator[Case]]
    pace: Pace
    worst: float  # the lowest ratio allowed
    mean: float | None = None
    most_under_aim: int | None = None


SUITES = {
    "mixed": Suite(draws.mixed_cases, _BRISK, 0.80, most_under_aim=3),
    "layers": Suite(draws.layer_cases, THOROUGH, 0.93, 1.07),
    "prefill": Suite(draws.prefill_cases, THOROUGH, 0.93, 1.02),
}


def targets(suite: Suite, ratios: list[float | None]) -> Iterator[Target]:
    """A wrong or skipped product has no ratio, and then no target is met."""
    timed = [ratio for ratio in ratios if ratio]
    whole = len(timed) == len(ratios)
    if suite.mean is not None:
        yield Target("geometric mean", ">=", suite.mean, geometric_mean(timed) if whole else None)
    yield Target("worst product", ">=", suite.worst, min(timed) if whole else None)
    if suite.most_under_aim is not None:
        under = sum(ratio < AIM for ratio in timed) if whole else None
        yield Target(f"products under {AIM:.2f}", "<=", suite.most_under_aim, under)


def results(cases: Sequence[Case], device: Device, pace: Pace) -> Iterator[Result]:
    untuned.compile_choices((case.problem() for case in cases), device)
    for case in cases:
        torch.cuda.empty_cache()  # or the last shape's graphs would keep their memory
        yield measure(case, device, torch.device("cuda"), pace=pace)


def benchmark(suite: Suite, seed: int, device: Device, path: Path) -> Run:
    run = recording.new_run(device, seed=str(seed))
    with run.saving(path) as add:
        for result in results(list(suite.draw(seed)), device, suite.pace):
            add(result)
    return run


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.mixed", description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="mixed")
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--out", type=Path, help="default: bench-results/SUITE.json")
    args = parser.parse_args()
    if (device := current_gpu()) is None:
        parser.error("this needs a GPU")
    suite, path = SUITES[args.suite], args.out or Path(f"bench-results/{args.suite}.json")
    with untuned.empty_store():
        run = benchmark(suite, args.seed, device, path)
    for result in sorted(run.results, key=lambda result: result.ratio or 0)[:_LISTED]:
        print(text.rows(result, timed=True))
    ratios = [result.ratio for result in run.results if result.ratio]
    short = sum(ratio < suite.worst for ratio in ratios)
    mean = geometric_mean(ratios)
    print(f"\nGeometric mean {mean:.2f}; {short} of {len(ratios)} under {suite.worst}.")
    found = list(targets(suite, [result.ratio for result in run.results]))
    print(f"\n{as_table(found)}")
    return exit_status([*found, none_wrong(not result.ratio for result in run.results)])


if __name__ == "__main__":
    sys.exit(main())
