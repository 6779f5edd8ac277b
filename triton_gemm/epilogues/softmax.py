"""The epilogues of `linear_cross_entropy`'s logits (docs/internals/loss.md).

Logits are in bits here, that is times log2(e), since the hardware's exponential has base 2.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from triton_gemm.epilogues.description import REDUCED_COLS, Epilogue
from triton_gemm.epilogues.pointwise import tanh

OWNER = "tg.linear_cross_entropy"
# Shifts are multiples of this, so most rows have one shift for all their blocks. A block's greatest
# exponential is then within 2^64 of 1, which bf16 holds with room for the small ones.
_SHIFT_STEP = tl.constexpr(128.0)
_EXACT = tl.constexpr(2.0**24)  # from here on, float32 cannot round to a step
LOWEST_SHIFT = tl.constexpr(torch.finfo(torch.float32).min)
_MINUS_INFINITY = tl.constexpr(-math.inf)
_CLOCKS, _CAP_CLOCKS = 0.12, 0.15


@triton.jit
def logits_of(
    x: tl.tensor, bias: tl.tensor, scale: tl.tensor, inverse_cap: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The logits, and the soft cap's slope."""
    slope = 1.0
    if bias is not None:
        x += bias
    if inverse_cap is not None:
        x = tanh(x * inverse_cap)
        slope = 1 - x * x
    # A bare product would be contracted into the subtraction of the shift, which must be exact.
    return tl.fma(x, scale, 0.0), slope


@triton.jit
def _exponentials(
    x: tl.tensor, target: tl.tensor, bias: tl.tensor, scale: tl.tensor, inverse_cap: tl.tensor,
    cols: tl.tensor, inside: tl.tensor, activation: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The target is left out, since its term of the gradient is too large to round to 16 bits."""
    logits, slope = logits_of(x, bias, scale, inverse_cap)
    others = tl.where(inside & (cols != target), logits, _MINUS_INFINITY)
    most = tl.maximum(tl.max(others, 1, keep_dims=True), LOWEST_SHIFT)
    shift = tl.floor(tl.fma(most, 1 / _SHIFT_STEP, 0.5)) * _SHIFT_STEP
    shift = tl.where(tl.abs(most) < _EXACT, shift, most)
    exponentials = tl.exp2(others - shift)
    total = tl.sum(tl.where(inside, logits, 0.0), 1, keep_dims=True)
    return exponentials * slope, shift, tl.sum(exponentials, 1, keep_dims=True), total


@triton.jit
def _gradient(
    x: tl.tensor, target: tl.tensor, log_sum: tl.tensor, at_target: tl.tensor, weight: tl.tensor,
    bias: tl.tensor, scale: tl.tensor, inverse_cap: tl.tensor, smoothing: tl.tensor,
    cols: tl.tensor, activation: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    logits, slope = logits_of(x, bias, scale, inverse_cap)
    elsewhere = tl.exp2(logits - log_sum) - smoothing
    return (tl.where(cols == target, at_target, elsewhere) * (weight * slope),)


def _logits_reference(
    x: Any, target: Any, scale: float, bias: Any = None, inverse_cap: Any = None, **_: Any
) -> tuple[Any, Any, Any]:
    """Also where the targets are."""
    x = x if bias is None else x + bias
    x = x if inverse_cap is None else torch.tanh(x * inverse_cap)
    is_target = torch.arange(x.shape[1], device=x.device) == target
    return x * scale, 1 if inverse_cap is None else 1 - x * x, is_target


def _exponentials_reference(x: Any, **named: Any) -> tuple[Any, ...]:
    logits, slope, is_target = _logits_reference(x, **named)
    others = logits.masked_fill(is_target, -math.inf).split(REDUCED_COLS, 1)
    most = torch.stack([block.amax(1) for block in others]).clamp(min=LOWEST_SHIFT.value)
    shifts = (most / _SHIFT_STEP.value + 0.5).floor() * _SHIFT_STEP.value
    blocks = [(block - shift[:, None]).exp2() for block, shift in zip(others, shifts, strict=True)]
    sums, totals = (
        torch.stack([block.sum(1) for block in each])
        for each in (blocks, logits.split(REDUCED_COLS, 1))
    )
    return torch.cat(blocks, 1) * slope, shifts, sums, totals


def _gradient_reference(
    x: Any, log_sum: Any, at_target: Any, weight: Any, smoothing: float, **named: Any
) -> tuple[Any, ...]:
    logits, slope, is_target = _logits_reference(x, **named)
    return (
        torch.where(is_target, at_target, (logits - log_sum).exp2() - smoothing) * weight * slope,
    )


_EXPONENTIALS = Epilogue("exponentials", _exponentials, _exponentials_reference).but(
    inputs=("target",), scalars=("scale",), reductions=("shifts", "sums"), owner=OWNER
)
_GRADIENT = Epilogue("softmax_gradient", _gradient, _gradient_reference).but(
    inputs=("target", "log_sum", "at_target", "weight"), scalars=("scale", "smoothing"), owner=OWNER
)


def exponentials(*, has_bias: bool, has_cap: bool, has_smoothing: bool) -> Epilogue:
    """For each block it also gives the shift, the exponentials' sum, and perhaps the logits'."""
    reductions = _EXPONENTIALS.reductions + ("totals",) * has_smoothing
    return _variant(_EXPONENTIALS, has_bias, has_cap).but(reductions=reductions)


def gradient(*, has_bias: bool, has_cap: bool) -> Epilogue:
    """The gradient of the product, once each row's `log_sum` is known."""
    return _variant(_GRADIENT, has_bias, has_cap)


def _variant(epilogue: Epilogue, has_bias: bool, has_cap: bool) -> Epilogue:
    return epilogue.but(
        inputs=epilogue.inputs + ("bias",) * has_bias,
        scalars=epilogue.scalars + ("inverse_cap",) * has_cap,
        clocks=_CLOCKS + _CAP_CLOCKS * has_cap,
    )
