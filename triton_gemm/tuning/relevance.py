"""Whether a tuning record still says that its config beats the untuned choice.

A record is the result of one benchmark: at one M, among the configs of one release. Another M may
fill the last wave differently, and a later release may have a kernel that was not in it.
"""

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.tuning import cost_model
from triton_gemm.tuning.store import Record
from triton_gemm.version import __version__

# The cost model cannot tell times apart that are closer than these ratios.
_SAME_DESIGN, _OTHER_DESIGN = 1.01, 1.03


def applies(record: Record, problem: Problem, device: Device) -> bool:
    """`record` has the problem's key and a legal config, and may have any M."""
    return not is_outdated(record, problem, device) and _carries_over(record, problem, device)


def is_outdated(record: Record, problem: Problem, device: Device) -> bool:
    """Whether another release made it, and never timed a config that is predicted to be faster."""
    trusts_the_model = device.architecture.is_measured and not device.interpreted
    if record.release == __version__ or not trusts_the_model:
        return False
    untuned, slowdown = _against_untuned(record.config, problem.with_rows(record.m), device)
    timed = {config.unordered for config, _ in record.timings}
    return untuned.unordered not in timed and slowdown > _OTHER_DESIGN


def _carries_over(record: Record, problem: Problem, device: Device) -> bool:
    """The config must face the one that it beat, and be predicted to compare no worse with it."""
    if record.m == problem.m:
        return True
    beaten, at_its_m = _against_untuned(record.config, problem.with_rows(record.m), device)
    untuned, at_this_m = _against_untuned(record.config, problem, device)
    return untuned == beaten and at_this_m <= _SAME_DESIGN * at_its_m


def _against_untuned(config: Config, problem: Problem, device: Device) -> tuple[Config, float]:
    """The cost model's choice, and the predicted time of `config` over that of the choice."""
    untuned, best_us = next(cost_model.predictions(problem, device))
    return untuned, cost_model.predicted_us(problem, device, config) / best_us if best_us else 1.0
