"""Checks each contender on a case, then races the right ones."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from triton_gemm import api, reference
from triton_gemm.device import Device
from triton_gemm.report.case import Case
from triton_gemm.report.results import BASELINE, OURS, Entry, Result
from triton_gemm.tuning import timer
from triton_gemm.tuning.workbench import Operands, random_operands

_ROUNDS = 15
_SAMPLE_MS = 10
_WARM_MS = 400


class Contender(NamedTuple):
    name: str
    multiply: Callable[..., object]  # called as multiply(a, b, out=out)
    config: str | None = None
    source: str | None = None


def our_contenders(case: Case, operands: Operands, device: Device) -> list[Contender]:
    """The call that a user would make; in the interpreter, each kernel's best config."""
    a, b, out = operands
    multiply = functools.partial(api.matmul, precision=case.precision)
    if not device.interpreted:
        chosen = api.explain(api.matmul, a, b, out=out, precision=case.precision)
        return [Contender(OURS, multiply, str(chosen.config), chosen.source)]
    ranked = api.configs(api.matmul, a, b, out=out, precision=case.precision)
    return [
        Contender(OURS, functools.partial(multiply, config=config), str(config), "config")
        for config in {config.kernel: config for config in reversed(ranked)}.values()
    ]


def measure(
    case: Case,
    device: Device,
    where: torch.device,
    challengers: Callable[[Case, Operands, Device], list[Contender]] = our_contenders,
) -> Result:
    if case.unsupported:
        return Result(case, skipped=case.unsupported)
    try:
        with _torch_precision(case):
            sets = 1 if device.interpreted else timer.input_sets(case.problem().bytes_moved, device)
            operands = random_operands(case.specs(), sets, where)
            contenders = [
                Contender(BASELINE, torch.matmul),
                *challengers(case, operands[0], device),
            ]
            result = Result(case, _check(case, contenders, operands[0]))
            if not device.interpreted:
                _race(result, contenders, operands, device)
    except torch.OutOfMemoryError:
        return Result(case, skipped="it does not fit the GPU's free memory")
    return result


def _check(case: Case, contenders: Sequence[Contender], operands: Operands) -> list[Entry]:
    a, b, out = operands
    outputs = [torch.full_like(out, math.nan) for _ in contenders]
    for contender, output in zip(contenders, outputs, strict=True):
        contender.multiply(a, b, out=output)
    verdicts = reference.judge(a, b, outputs, tf32=case.dtype == "tf32", torch_result=outputs[0])
    return [
        Entry(c.name, right, error if math.isfinite(error) else None, c.config, c.source)
        for c, (right, error) in zip(contenders, verdicts, strict=True)
    ]


def _race(
    result: Result, contenders: Sequence[Contender], operands: Sequence[Operands], device: Device
) -> None:
    """Fill in the speeds. The baseline runs twice, which shows the noise."""

    def call(contender: Contender) -> timer.Call:
        def multiply(turn: int) -> None:
            a, b, out = operands[turn % len(operands)]
            contender.multiply(a, b, out=out)

        return multiply

    racing = [
        (entry, call(contender))
        for entry, contender in zip(result.entries, contenders, strict=True)
        if entry.right or entry.name == BASELINE
    ]
    calls = [call for _, call in racing]
    *times, twin = timer.race(
        [*calls, calls[0]],
        device,
        sets=len(operands),
        rounds=_ROUNDS,
        sample_ms=_SAMPLE_MS,
        warm_ms=_WARM_MS,
        graphs=True,
    )
    result.noise = round(abs(statistics.median(times[0]) / statistics.median(twin) - 1), 4)
    times[0] += twin
    host_times = timer.host_us(calls, rounds=5, burst=16)

    problem = result.case.problem()
    for (entry, _), samples, host_us in zip(racing, times, host_times, strict=True):
        low, time_us, high = statistics.quantiles(samples)
        entry.time_us, entry.host_us = round(time_us, 2), round(host_us, 1)
        entry.tflops = round(problem.flops / time_us / 1e6, 3)
        entry.gb_per_s = round(problem.bytes_moved / time_us / 1e3, 1)
        entry.ratio = round(statistics.median(times[0]) / time_us, 4)
        entry.spread = round((high - low) / time_us, 4)


@contextmanager
def _torch_precision(case: Case) -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    settings.fp32_precision = "tf32" if case.dtype == "tf32" else "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before
