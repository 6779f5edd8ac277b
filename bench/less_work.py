"""Benchmarks symmetric and complex products, and float32 on the inputs that could be cliffs."""

import argparse
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import triton_gemm as tg
from bench import draws, figures, mixed, recording, untuned
from bench.racing import Figures, race, relative_error, wall_seconds
from bench.targets import Target, none_wrong
from triton_gemm.core.device import Device, current_gpu
from triton_gemm.override import extension
from triton_gemm.tuning import timer
from triton_gemm.workloads import shapes
from triton_gemm.workloads.case import Case

SEED = 3  # once its results have guided a change, take the next
# The lowest mean, and the lowest ratio of any shape.
SUITES = {
    "symmetric": (1.7, 1.4),
    "symmetric-fp32": (6.5, 5.0),
    "complex": (3.4, 2.8),
    "long-k": (2.5, 1.5),
}
DRAWN = ", drawn"
MUON = {"Muon, bf16 weights": torch.bfloat16, "Muon, float32 weights": torch.float32}
MUON_TARGET, NOT_FINITE_TARGET, HOST_TARGET = 1.15, 0.7, 0.95
HOST = {"host time, `tg.matmul`": False, "host time, under `tg.enable()`": True}

_SHORT, _LONG = timer.Pace(9, sample_ms=4, warm_ms=60), timer.Pace(3, sample_ms=4, warm_ms=0)
_LONG_FLOPS = 5e11  # cuBLAS then takes 10 ms in float32, which is warming enough
_LLAMA_LAYERS = 16
_LLAMA_MATRICES = [(2048, 2048), (512, 2048), (8192, 2048)] * 2 + [(2048, 8192)]
SPOILT_SHAPES = ["512x512x512", "1024x1024x1024", "768x768x65536", "4096x4096x4096"]


def _one_nan(a: Tensor, b: Tensor) -> None:
    a[3, 5] = math.nan


def _mask(value: float, a: Tensor, b: Tensor) -> None:
    a.masked_fill_(torch.ones_like(a, dtype=torch.bool).triu(), value)


def _infinities(a: Tensor, b: Tensor) -> None:
    for x in (a, b):
        x.mul_(torch.where(torch.rand_like(x) < 1 / a.shape[1], math.inf, 1))


def _one_wide_row(a: Tensor, b: Tensor) -> None:
    a[3, 5], a[3, 6] = 1e30, 1e-35


def _nearly_all_zeros(a: Tensor, b: Tensor) -> None:
    a.mul_(torch.rand_like(a) < 0.01)


NOT_FINITE: dict[str, Callable[[Tensor, Tensor], None]] = {
    "one NaN": _one_nan,
    "a mask of minus infinity": partial(_mask, -math.inf),
    "infinities in both operands": _infinities,
}
# These are finite, but no split holds them.
UNSPLIT: dict[str, Callable[[Tensor, Tensor], None]] = {
    "one row that spans 65 decades": _one_wide_row,
    "a mask of -1e30": partial(_mask, -1e30),
    "99% zeros in one operand": _nearly_all_zeros,
}


def suite_ratios(cases: list[Case], device: Device) -> Figures:
    """Of each shape that is right."""
    found = {}
    for case in cases:
        is_long = case.dtype != "bf16" and case.problem().flops > _LONG_FLOPS
        (result,) = mixed.results([case], device, _LONG if is_long else _SHORT)
        found[str(case)] = result.ratio or 0
    return found


def muon(dtype: torch.dtype) -> Figures:
    """A whole step of the optimiser, by the wall clock, with the same gradients each time."""
    matrices = [
        torch.randn(shape, dtype=dtype, device="cuda") for shape in _LLAMA_MATRICES * _LLAMA_LAYERS
    ]
    for matrix in matrices:
        matrix.grad = torch.randn_like(matrix)
    contenders: tuple[Any, ...] = nullcontext, tg.enable
    updates = []
    for contender in contenders:
        optimiser = torch.optim.Muon([x.zero_() for x in matrices])
        with contender():
            optimiser.step()
        updates.append([x.clone() for x in matrices[: len(_LLAMA_MATRICES)]])
    summary = tg.summary()

    def step(who: int, _: int) -> float:
        with contenders[who]():
            return wall_seconds(optimiser.step)

    counts = {"taken": summary.taken, "left": summary.left}
    return race(step, seconds=1, rounds=8) | counts | {"difference": relative_error(*updates)}


def on_spoilt_input(spoil: Callable[[Tensor, Tensor], None], device: Device) -> Figures:
    """A ratio of 0 means that our infinities and NaNs are not where cuBLAS's are."""
    found = {}
    for shape in SPOILT_SHAPES:
        m, n, k = map(int, shape.split("x"))
        a, b = torch.randn(m, k, device="cuda"), torch.randn(k, n, device="cuda")
        spoil(a, b)
        calls = [partial(_ignoring_the_turn, multiply, a, b) for multiply in (torch.mm, tg.mm)]
        expected, ours = (_kinds_of(call(0)) for call in calls)
        samples = timer.benchmark(calls, device, sets=1, graphs=True, **_SHORT._asdict())
        torch_us, our_us = map(statistics.median, samples)
        found[shape] = torch_us / our_us * torch.equal(expected, ours)
    return found


def _ignoring_the_turn(multiply: Callable[..., Tensor], a: Tensor, b: Tensor, _: int) -> Tensor:
    return multiply(a, b)


def _kinds_of(result: Tensor) -> Tensor:
    return result.isnan() + 2 * result.isposinf() + 3 * result.isneginf()


def host_time(*, enabled: bool) -> Figures:
    """Of `tg.matmul`, or of `torch.matmul` under `tg.enable()`."""
    case = figures.HOST_CASES["split float32"]
    theirs, ours = figures.host_us(case)
    if enabled:  # the override cannot be switched between the bursts of one race
        extension.build().result()
        with tg.enable():
            ours, _ = figures.host_us(case)
    return {"torch us": theirs, "ours us": ours, "ratio": theirs / ours}


def ratios(found: Figures, name: str) -> list[float]:
    return [x for key, x in found.items() if key.startswith(f"{name}: ")]


def targets(found: Figures) -> Iterator[Target]:
    for suite, (mean, worst) in SUITES.items():
        for name in (suite, suite + DRAWN):
            each = ratios(found, name)
            whole = statistics.geometric_mean(each) if each and all(each) else None
            yield Target(f"{name}: mean", ">=", mean, whole)
            yield Target(f"{name}: worst", ">=", worst, min(each, default=None))
    for name in MUON:
        yield Target(name, ">=", MUON_TARGET, found.get(f"{name}: ratio"))
    for name in NOT_FINITE:
        yield Target(name, ">=", NOT_FINITE_TARGET, min(ratios(found, name), default=None))
    for name in HOST:
        yield Target(name, ">=", HOST_TARGET, found.get(f"{name}: ratio"))
    checked = [*SUITES, *(suite + DRAWN for suite in SUITES), *NOT_FINITE, *UNSPLIT]
    yield none_wrong(ratio == 0 for name in checked for ratio in ratios(found, name))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.less_work", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench-results/less-work.json"))
    parser.add_argument("--only", action="append", metavar="TEXT", help="names that contain it")
    parser.add_argument("--seed", type=int, default=SEED)
    args = parser.parse_args()
    if (device := current_gpu()) is None:
        parser.error("this needs a GPU")
    drawn = list(draws.less_work_cases(args.seed))
    cases = {name: list(shapes.suite(name)) for name in SUITES}
    cases |= {name + DRAWN: [x for x in drawn if x.suite == name] for name in SUITES}
    every: dict[str, Callable[[], Figures]] = {
        **{name: partial(suite_ratios, each, device) for name, each in cases.items()},
        **{name: partial(muon, dtype) for name, dtype in MUON.items()},
        **{name: partial(on_spoilt_input, x, device) for name, x in (NOT_FINITE | UNSPLIT).items()},
        **{name: partial(host_time, enabled=x) for name, x in HOST.items()},
    }
    chosen = recording.chosen(every, args.only, parser)
    untuned.compile_choices((x.problem() for name in chosen for x in cases.get(name, ())), device)
    return recording.measure_all(chosen, targets, device, args.out)


if __name__ == "__main__":
    sys.exit(main())
