"""What a measured shape means for the recorded program: its share, and `tg.enable()`'s verdict."""

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.dispatch import planning
from triton_gemm.report.results import BASELINE, Nearby, Result
from triton_gemm.report.summary import Comparison
from triton_gemm.tuning import cost_model, verdicts
from triton_gemm.workloads.agenda import Row

_NOT_TORCHS = "only a call such as tg.linear or tg.scaled_mm runs it on our kernels"


def weigh(result: Result, row: Row, device: Device) -> None:
    result.share = _rounded(row.share)
    calls, share = sum(x.calls for x in row.nearby), _rounded(sum(x.share for x in row.nearby))
    if not (row.problem and (measured := Comparison.of(result))):
        result.nearby = Nearby(len(row.nearby), calls, share, 0, 0, 0) if calls else None
        return
    # The baseline has a note where torch has no kernel, and `tg.enable()` then gets no call.
    has_kernel = not any(entry.config for entry in result.entries if entry.name == BASELINE)
    records = planning.current_records()

    def why_left(problem: Problem) -> str:
        if not has_kernel or _is_fused(problem) or problem.has_block_scales:
            return _NOT_TORCHS
        return verdicts.verdict(problem, device, records).why_left

    result.why_left = why_left(row.problem)
    if not calls:
        return
    # The models say how the time changes with the length, and the measurement sets their scale.
    their_scale = measured.their_us / row.torch_us
    our_scale = measured.our_us / _predicted_us(row.problem, device)
    their_us = our_us = enabled_us = 0.0
    for other in row.nearby:
        assert other.problem
        theirs = other.calls * their_scale * other.torch_us
        ours = other.calls * our_scale * _predicted_us(other.problem, device)
        their_us, our_us = their_us + theirs, our_us + ours
        enabled_us += theirs if why_left(other.problem) else ours
    means = (_rounded(us / calls) for us in (their_us, our_us, enabled_us))
    result.nearby = Nearby(len(row.nearby), calls, share, *means)


def _is_fused(problem: Problem) -> bool:
    return bool(problem.up or problem.epilogue.activation_name or len(problem.inputs) > 1)


def _predicted_us(problem: Problem, device: Device) -> float:
    return next(cost_model.predictions(problem, device))[1]


def _rounded(amount: float) -> float:
    return round(amount, 9)
