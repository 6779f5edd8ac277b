"""Times whole programs with and without `tg.enable()`, untuned, and compares their results."""

import argparse
import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import triton_gemm as tg
from bench import losses, recording, untuned
from bench.programs import PROGRAMS, Program, Work
from bench.racing import Figures, race, relative_error, wall_seconds
from bench.targets import Target, Tolerance, as_table
from triton_gemm.core.device import Device, current_gpu
from triton_gemm.core.problem import Problem
from triton_gemm.dispatch import plans
from triton_gemm.report.results import Run
from triton_gemm.tuning import verdicts

CONVERTED = {"Converted layers, training": False, "Converted layers, under autocast": True}
_MOST_MEMORY, CONVERTED_TARGET = 1.2, 0.97
_CONTENDERS: tuple[Any, ...] = nullcontext, tg.enable


def measure(program: Program, device: Device, seconds: float) -> Figures:
    """Both contenders run one model, in one process."""
    with torch.device("cuda"):
        work = program.build()
    _compile(work, device)
    peaks = []
    for contender in _CONTENDERS:
        with contender():
            torch.cuda.reset_peak_memory_stats()
            work.step(0)
            peaks.append(torch.cuda.max_memory_allocated())
    summary = tg.summary()

    def step(who: int, number: int) -> float:
        if work.inputs > 1:  # a server seldom meets a length twice, so its planning counts
            plans.drop(lambda plan: min(plan.problem.m, plan.problem.n) > 1)
        with _CONTENDERS[who]():
            return wall_seconds(lambda: work.step(number))

    return race(step, seconds) | {
        "memory": peaks[1] / peaks[0],
        "difference": _difference(work),
        "taken": summary.taken,
        "left": summary.left,
    }


def _compile(work: Work, device: Device) -> None:
    """On all cores. This also warms torch up, and makes the optimiser's state."""
    problems, real_verdict = set(), verdicts.verdict

    def note(problem: Problem, *others: Any) -> verdicts.Verdict:
        if not real_verdict(problem, *others).why_left:
            problems.add(problem)
        return verdicts.Verdict("it is not compiled yet")

    with mock.patch.object(verdicts, "verdict", note), tg.enable():
        plans.drop()
        for number in range(work.inputs):
            work.step(number)
    plans.drop()
    untuned.compile_choices(problems, device)


def _difference(work: Work) -> float:
    expected = work.results()
    with tg.enable():
        found = work.results()
    return relative_error(found, expected)


def measure_converted(seconds: float, *, autocast: bool) -> Figures:
    """A training step of layers so small that the GPU waits for the host."""
    plain = torch.nn.Sequential(*[torch.nn.Linear(256, 256) for _ in range(20)]).cuda()
    x = torch.randn(64, 256, device="cuda")
    if not autocast:
        plain, x = plain.bfloat16(), x.bfloat16()
    models = plain, tg.convert(copy.deepcopy(plain))

    def train(model: torch.nn.Module) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            y = model(x)
        y.sum().backward()
        model.zero_grad()

    train(models[1])  # compiles
    return race(lambda who, _: wall_seconds(partial(train, models[who])), seconds)


def targets(figures: Figures) -> Iterator[Target]:
    for name, _, least, tolerance in PROGRAMS:
        yield Target(name, ">=", least, figures.get(f"{name}: ratio"))
        yield Target("  peak memory", "<=", _MOST_MEMORY, figures.get(f"{name}: memory"))
        yield Tolerance("  results differ by", "<=", tolerance, figures.get(f"{name}: difference"))
    for name in CONVERTED:
        yield Target(name, ">=", CONVERTED_TARGET, figures.get(f"{name}: ratio"))
    for name in losses.TRAININGS:
        if reordered := figures.get(f"{name}: torch's farthest"):
            yield Target(f"{name} differ by", "<=", reordered, figures[f"{name}: ours"])


def _measurements(device: Device, seconds: float) -> dict[str, Callable[[], Figures]]:
    return {
        **{program.name: partial(measure, program, device, seconds) for program in PROGRAMS},
        **{name: partial(measure_converted, seconds, autocast=x) for name, x in CONVERTED.items()},
        **{name: partial(losses.compare, autocast=x) for name, x in losses.TRAININGS.items()},
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.enabled", description=__doc__)
    parser.add_argument("--only", action="append", metavar="TEXT", help="names that contain it")
    parser.add_argument("--seconds", type=float, default=3, help="to time each program for")
    parser.add_argument("--out", type=Path, default=Path("bench-results/programs.json"))
    parser.add_argument("--show", type=Path, metavar="RESULTS", help="print a saved run; no GPU")
    args = parser.parse_args()
    if args.show:
        print(as_table(targets(Run.load(args.show).figures)))
        return 0
    if (device := current_gpu()) is None:
        parser.error("this needs a GPU; --show bench/results/h100-programs.json needs none")
    chosen = recording.chosen(_measurements(device, args.seconds), args.only, parser)
    return recording.measure_all(chosen, targets, device, args.out)


if __name__ == "__main__":
    sys.exit(main())
