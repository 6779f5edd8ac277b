"""Checks and times the float32 routes on each kind of input, since both depend on the data."""

import statistics
from collections.abc import Mapping, Sequence

import torch

from triton_gemm.core import reference
from triton_gemm.core.call import Call
from triton_gemm.core.device import Device
from triton_gemm.report import contenders, inputs, measure
from triton_gemm.report.results import BASELINE, ROUTES, TORCH_TF32, Result, Trial
from triton_gemm.tuning import timer
from triton_gemm.workloads.case import Case

# For each kind of input, the routes that are timed. torch's float32 is always timed too.
Programme = Mapping[str, Sequence[str]]
EVERYTHING: Programme = dict.fromkeys(inputs.KINDS, tuple(ROUTES))

# Each group of routes shares an error rule. torch's route comes first.
_FLOAT32, _TF32 = (BASELINE, "fp32", "ieee"), (TORCH_TF32, "tf32")
_PACE = timer.THOROUGH._replace(rounds=9, warm_ms=200)


def add_trials(result: Result, programme: Programme, device: Device, where: torch.device) -> None:
    """Add a trial for each kind of input and route. The case is float32, and keeps its layout."""
    try:
        operands = measure.operand_sets(result.case, device, where)
        for kind, routes in programme.items():
            torch.cuda.empty_cache()  # or the last kind's graphs would keep their memory
            _fill(operands, kind, result.case)
            result.trials += _try_routes(kind, routes, result.case, operands, device)
    except torch.OutOfMemoryError:
        result.left_out["accuracy"] = measure.NO_ROOM


def _fill(operands: Sequence[Call], kind: str, case: Case) -> None:
    """Every set, and every matrix of a batch, gets the same values."""
    values = inputs.operands(kind, case.m, case.n, case.k, device=operands[0].out.device)
    for call in operands:
        for target, source in zip(call.tensors, values, strict=True):
            distinct = tuple(slice(None if stride else 1) for stride in target.stride())
            target[distinct] = source.expand_as(target)[distinct]


def _try_routes(
    kind: str, routes: Sequence[str], case: Case, operands: Sequence[Call], device: Device
) -> list[Trial]:
    entrants = {name: contenders.route(name, case, operands) for name in (BASELINE, *routes)}
    trials = []
    for group in (_FLOAT32, _TF32):
        if entered := [entrants[name] for name in group if name in entrants]:
            outputs = measure.outputs_of(entered, operands[0])
            torchs = outputs[0] if group[0] in entrants else None
            verdicts = reference.judge(
                operands[0], outputs, tf32=group is _TF32, torch_result=torchs
            )
            trials += [
                Trial(kind, entrant.name, right, measure.finite(worst), entrant.config)
                for entrant, (right, _, worst) in zip(entered, verdicts, strict=True)
            ]
    if not device.interpreted:
        timed = [trial for trial in trials if not trial.wrong]
        calls = [entrants[trial.route].call for trial in timed]
        samples = timer.benchmark(calls, device, sets=len(operands), graphs=True, **_PACE._asdict())
        times = list(map(statistics.median, samples))
        for trial, time_us in zip(timed, times, strict=True):
            trial.time_us, trial.ratio = round(time_us, 2), round(times[0] / time_us, 4)
    return trials
