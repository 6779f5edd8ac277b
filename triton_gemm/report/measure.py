"""Checks each contender on a case, then races the right ones."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence

import torch

from triton_gemm import reference
from triton_gemm.device import Device
from triton_gemm.report import contenders
from triton_gemm.report.case import Case
from triton_gemm.report.contenders import Contender
from triton_gemm.report.results import Entry, Result
from triton_gemm.tuning import timer
from triton_gemm.tuning.workbench import Operands, random_operands

_ROUNDS = 15
_SAMPLE_MS = 10
_WARM_MS = 400
_HOST_BURST = 16
_SLOW = 3  # times the baseline


def measure(
    case: Case,
    device: Device,
    where: torch.device,
    *,
    cuda: bool = False,
    line_up: Callable[..., list[Contender]] = contenders.line_up,
) -> Result:
    """With `cuda`, the ladder's rungs join a float32 race. Tests replace `line_up`."""
    if case.unsupported:
        return Result(case, skipped=case.unsupported)
    try:
        with contenders.torch_precision(case):
            sets = 1 if device.interpreted else timer.input_sets(case.problem().bytes_moved, device)
            operands = random_operands(case.specs(), sets, where)
            racers = line_up(case, operands, device, cuda=cuda)
            result = Result(case, _check(case, racers, operands[0]))
            if not device.interpreted:
                _race(result, racers, device, sets)
    except torch.OutOfMemoryError:
        return Result(case, skipped="it does not fit the GPU's free memory")
    return result


def _check(case: Case, racers: Sequence[Contender], operands: Operands) -> list[Entry]:
    a, b, out = operands
    outputs = []
    for racer in racers:
        out.fill_(math.nan)
        racer.call(0)
        outputs.append(out.clone())
    verdicts = reference.judge(a, b, outputs, tf32=case.dtype == "tf32", torch_result=outputs[0])
    return [
        Entry(
            racer.name, right, error if math.isfinite(error) else None, racer.config, racer.source
        )
        for racer, (right, error) in zip(racers, verdicts, strict=True)
    ]


def _race(result: Result, racers: Sequence[Contender], device: Device, sets: int) -> None:
    """Fill in the speeds. The baseline comes first, and runs twice, which shows the noise."""
    baseline = racers[0].call
    slow_us = max(_SLOW * timer.rough_us(baseline), 1000 * _SAMPLE_MS)
    fast = [(result.entries[0], baseline)]
    slow: list[tuple[Entry, timer.Call]] = []
    for entry, racer in zip(result.entries[1:], racers[1:], strict=True):
        if entry.right:
            (slow if timer.rough_us(racer.call) > slow_us else fast).append((entry, racer.call))

    race = functools.partial(timer.race, device=device, sample_ms=_SAMPLE_MS, graphs=True)
    calls = [call for _, call in fast]
    *times, twin = race([*calls, baseline], sets=sets, rounds=_ROUNDS, warm_ms=_WARM_MS)
    result.noise = round(abs(statistics.median(times[0]) / statistics.median(twin) - 1), 4)
    times[0] += twin
    host_times = timer.host_us(calls, rounds=3, burst=_HOST_BURST)
    # A slow contender would let the GPU cool between the others' samples, so it runs apart.
    calls = [call for _, call in slow]
    times += race(calls, sets=1, rounds=3, warm_ms=0)
    host_times += timer.host_us(calls, rounds=1, burst=2)

    problem = result.case.problem()
    for (entry, _), samples, host_us in zip(fast + slow, times, host_times, strict=True):
        low, time_us, high = statistics.quantiles(samples)
        entry.time_us, entry.host_us = round(time_us, 2), round(host_us, 1)
        entry.tflops = round(problem.flops / time_us / 1e6, 3)
        entry.gb_per_s = round(problem.bytes_moved / time_us / 1e3, 1)
        entry.ratio = round(statistics.median(times[0]) / time_us, 4)
        entry.spread = round((high - low) / time_us, 4)
