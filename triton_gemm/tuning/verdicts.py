"""Whether `tg.enable()` takes a product or leaves it to torch (docs/enable.md).

The verdict follows from data and never from a clock, so a program's runs repeat bit for bit.
"""

import math
from typing import NamedTuple

from triton_gemm import modes, runtime
from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.tuning import baseline_formula, cost_model, selection
from triton_gemm.tuning.store import Records

CUDA_CORES = 'the precision is "ieee", at which cuBLAS is faster'
TUNED_SLOWER = "tuning found torch to be faster"
NO_GAIN = "torch is expected to be about as fast, or faster"
TOO_SMALL = "they are batches too small to repay a plan"
ADAPTER = "their weight is thin, as an adapter's is, and they are too short to repay a plan"
OUTER_PRODUCT = "they have a K of 1, and would not repay compiling a kernel"
UNMEASURED = "this GPU was never measured; `triton-gemm tune` finds the products that gain"
SLOW_LAUNCHER = "this Triton is too new for our fast launcher"

_OTHER_M_MARGIN = 1.1  # on a ratio that was measured at another M


class Verdict(NamedTuple):
    why_left: str  # empty if we take the product
    torch_us: float = 0  # 0 if there is no estimate
    our_us: float = 0
    config: Config | None = None  # that must load for the verdict to hold; None if any will do


def verdict(problem: Problem, device: Device, records: Records, in_place: bool = False) -> Verdict:
    """`in_place` says that the addend is also the result."""
    torch_us = baseline_formula.torch_us(problem, device)
    if not in_place:
        torch_us += baseline_formula.addend_copy_us(problem, device)
    is_required = _is_required(problem)
    if not (is_required or device.interpreted):
        if runtime.launcher_name() != "direct":
            return Verdict(SLOW_LAUNCHER, torch_us)
        is_tuned = bool(records.all and records.serving(problem, device))
        if not is_tuned and (why_left := why_not_planned(problem, device)):
            return Verdict(why_left, torch_us)

    config, _, record, our_us = next(selection.choices(problem, device, records))
    our_us = our_us or cost_model.predicted_us(problem, device, config)
    if is_required:
        return Verdict("", torch_us, our_us)
    if record and record.torch_us:
        ratio = record.torch_us / record.time_us
        if record.m == problem.m:
            return Verdict(TUNED_SLOWER * (ratio <= 1), record.torch_us, record.time_us, config)
        if max(ratio, 1 / ratio) > _OTHER_M_MARGIN:
            return Verdict(TUNED_SLOWER * (ratio <= 1), our_us * ratio, our_us, config)
    return Verdict(
        _why_left(problem, device, torch_us / (our_us or math.inf)), torch_us, our_us, config
    )


def why_not_planned(problem: Problem, device: Device) -> str:
    """Choosing a config takes a millisecond, which is longer than many such products do."""
    if baseline_formula.is_small_batch(problem, device):
        return TOO_SMALL
    if baseline_formula.is_outer_product(problem):
        return OUTER_PRODUCT
    return ADAPTER if baseline_formula.is_short_adapter(problem, device) else ""


def _is_required(problem: Problem) -> bool:
    """Whether torch would break a promise: batch invariance, or more accuracy than its TF32."""
    is_stricter = problem.precision in ("fp32", "ieee") and modes.default_precision() == "tf32"
    return bool(problem.split_length or (is_stricter and modes.for_torchs_products().precision))


def _why_left(problem: Problem, device: Device, ratio: float) -> str:
    if problem.precision == "ieee":
        return CUDA_CORES
    if device.interpreted:  # nothing is fast there, and the point is to test our kernels
        return ""
    if baseline_formula.is_measured(device):
        return "" if baseline_formula.wins(problem, ratio) else NO_GAIN
    return "" if baseline_formula.surely_wins(problem, device, ratio) else UNMEASURED
