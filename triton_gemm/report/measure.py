"""Checks each contender on a case, then times the correct ones."""

import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import cast

import torch

from triton_gemm.core import reference
from triton_gemm.core.call import Call
from triton_gemm.core.device import Device
from triton_gemm.report import contenders
from triton_gemm.report.contenders import Contender
from triton_gemm.report.results import OURS, Entry, Result, Sweep
from triton_gemm.tuning import timer
from triton_gemm.tuning.selection import shipped_records
from triton_gemm.tuning.store import Key, user_store
from triton_gemm.tuning.timer import THOROUGH, Pace
from triton_gemm.tuning.workbench import NO_ROOM, random_calls, why_too_large
from triton_gemm.workloads.case import Case

_HOST_BURST = 16
_SLOW = 3  # times the baseline
_CUBLAS_LIMIT = 2**31 - 1


def measure(
    case: Case,
    device: Device,
    where: torch.device,
    *,
    cuda: bool = False,
    rivals: Iterable[str] = (),
    pace: Pace = THOROUGH,
    line_up: contenders.LineUp = contenders.line_up,
) -> Result:
    """With `cuda`, the ladder's rungs join a float32 benchmark. `rivals` are optional ones."""
    if reason := why_skipped(case, device, where):
        return Result(case, skipped=reason)
    result = Result(case, sweep=_find_sweep(case, device))
    try:
        with contenders.torch_precision(case):
            operands = operand_sets(case, device, where)
            entrants = line_up(case, operands, device, cuda=cuda)
            for rival in rivals:
                try:
                    entrants.append(contenders.ON_REQUEST[rival](operands, device))
                except Exception as error:  # Inductor raises many kinds
                    first_line = str(error).strip().partition("\n")[0]
                    result.left_out[rival] = f"{type(error).__name__}: {first_line}"
            result.entries = _check(case, entrants, operands[0])
            if not device.interpreted:
                _time(result, entrants, device, len(operands), pace)
    except torch.OutOfMemoryError:
        return Result(case, skipped=NO_ROOM)
    return result


def operand_sets(case: Case, device: Device, where: torch.device) -> list[Call]:
    sets = 1 if device.interpreted else timer.input_sets(case.problem().bytes_moved, device)
    return random_calls(case.call(), sets, where)


def outputs_of(entrants: Sequence[Contender], first_set: Call) -> list[torch.Tensor]:
    """Each contender's result. `out` is spoilt first, so an unwritten element fails the check."""
    out = first_set.out
    outputs = []
    for entrant in entrants:
        reference.spoil(out)
        returned = entrant.call(0)
        outputs.append((cast(torch.Tensor, returned) if entrant.allocates else out).clone())
    return outputs


def finite(error: float) -> float | None:
    """JSON has no NaN or infinity."""
    return error if math.isfinite(error) else None


def why_skipped(case: Case, device: Device, where: torch.device) -> str | None:
    if cause := case.unsupported_on(device):
        return cause
    if max(case.m, case.n, case.k, case.batch) >= _CUBLAS_LIMIT:
        return "cuBLAS takes only sizes under 2^31"
    if where.type != "cuda":
        return None
    return why_too_large(case.problem(), torch.cuda.get_device_properties(where).total_memory)


def _find_sweep(case: Case, device: Device) -> Sweep | None:
    """The tuner's timings for exactly the problem that is benchmarked."""
    problem = case.problem()
    for source, records in (("store", user_store().records()), ("table", shipped_records())):
        for record in records.near(Key.of(problem, device), problem.m):
            # A store may have been edited by hand, and a results file takes only real times.
            timings = {str(config): us for config, us in record.timings if 1e-3 < us < 1e12}
            if record.m == problem.m and timings:
                return Sweep(source, record.triton, timings)
    return None


def _check(case: Case, entrants: Sequence[Contender], call: Call) -> list[Entry]:
    outputs = outputs_of(entrants, call)
    judge = functools.partial(reference.judge, call, tf32=case.dtype == "tf32")
    verdicts = judge(outputs, torch_result=outputs[0])
    if not case.is_plain:  # the others may round after each step of the epilogue
        lenient = judge(outputs, stepwise=True)
        verdicts = [(verdicts if r.name == OURS else lenient)[i] for i, r in enumerate(entrants)]
    return [
        Entry(entrant.name, right, finite(error), entrant.config, entrant.source)
        for entrant, (right, error, _) in zip(entrants, verdicts, strict=True)
    ]


def _time(
    result: Result, entrants: Sequence[Contender], device: Device, sets: int, pace: Pace
) -> None:
    """Fill in the speeds. The baseline is first, and is timed twice to measure the noise."""
    baseline = entrants[0].call
    slow_us = max(_SLOW * timer.rough_us(baseline), 1000 * pace.sample_ms)
    fast = [(result.entries[0], baseline)]
    slow: list[tuple[Entry, timer.Call]] = []
    for entry, entrant in zip(result.entries[1:], entrants[1:], strict=True):
        if entry.right:
            (slow if timer.rough_us(entrant.call) > slow_us else fast).append((entry, entrant.call))

    benchmark = functools.partial(
        timer.benchmark, device=device, sample_ms=pace.sample_ms, graphs=True
    )
    calls = [call for _, call in fast]
    *times, twin = benchmark(
        [*calls, baseline], sets=sets, rounds=pace.rounds, warm_ms=pace.warm_ms
    )
    result.noise = round(abs(statistics.median(times[0]) / statistics.median(twin) - 1), 4)
    times[0] += twin
    host_times = timer.host_us(calls, rounds=3, burst=_HOST_BURST)
    # A slow contender would let the GPU cool between the others' samples, so it runs apart.
    calls = [call for _, call in slow]
    times += benchmark(calls, sets=1, rounds=3, warm_ms=0)
    host_times += timer.host_us(calls, rounds=1, burst=2)

    problem = result.case.problem()
    for (entry, _), samples, host_us in zip(fast + slow, times, host_times, strict=True):
        low, time_us, high = statistics.quantiles(samples)
        entry.time_us, entry.host_us = round(time_us, 2), round(host_us, 1)
        entry.tflops = _six_digits(problem.flops / time_us / 1e6)
        entry.gb_per_s = _six_digits(problem.bytes_moved / time_us / 1e3)
        entry.ratio = round(statistics.median(times[0]) / time_us, 4)
        entry.spread = round((high - low) / time_us, 4)


def _six_digits(rate: float) -> float:
    return float(f"{rate:.6g}")
