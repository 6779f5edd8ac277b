"""The public function: its checks, the tokens' weights, and the choice of a route."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from triton_gemm import modes, runtime
from triton_gemm.core import rules
from triton_gemm.core.call import Call
from triton_gemm.dispatch.plans import PLAIN_TYPES
from triton_gemm.internals import torch_internals
from triton_gemm.internals.symbolic import may_equal, surely
from triton_gemm.loss import operators, plain
from triton_gemm.loss.logits import Options
from triton_gemm.ops import autocast, routing
from triton_gemm.quantized.tensor import QuantizedTensor

_NAME = "linear_cross_entropy"
_REDUCTIONS = ("mean", "sum", "none")
_TARGET_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target)`, in far less memory.

    It holds the logits of only one chunk of tokens at a time. The loss is float32, or float64 for
    such tensors.

    Args:
        input: Of shape (..., width).
        linear_weight: Of shape (vocabulary, width).
        target: Class indices, of shape (...). One that is out of range and is not `ignore_index`
            makes the loss and the gradients NaN. On a CPU, in eager mode, it raises `IndexError`.
        reduction: `"mean"`, over the tokens that are not ignored, `"sum"` or `"none"`.
        softcap: Replaces the logits by `softcap * tanh(logits / softcap)`.
        temperature: Divides the logits, after any soft cap.
    """
    options = _options(reduction, ignore_index, label_smoothing, softcap, temperature)
    x, weight, bias = _layer(input, linear_weight, linear_bias, target)
    indices, weights = _targets(target.reshape(-1), weight.shape[0], int(ignore_index))
    count = (weights != 0).sum() if reduction == "mean" else None
    layer = x, weight, bias, indices

    if not _suits_the_kernels(layer):
        losses = plain.losses(*layer, options)
    else:
        wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in layer[:3]]
        # fp16 lacks the range for unnormalised exponentials, and smoothing adds a term to each.
        if (
            any(wanted)
            and reduction != "none"
            and x.dtype is torch.bfloat16
            and not label_smoothing
        ):
            shares = weights if count is None else weights / count.clamp(min=1)
            loss = operators.loss_and_gradients(*layer, *options, shares, wanted)[0]
            return loss if count is None else loss.where(count > 0, math.nan)
        losses = operators.losses(*layer, *options)[0]
    losses = operators.weighted(losses, weights)
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() if count is None else losses.sum() / count


def _options(
    reduction: Any, ignore_index: Any, smoothing: Any, softcap: Any, temperature: Any
) -> Options:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, but got {reduction!r}")
    if not isinstance(ignore_index, (int, Integral, torch.SymInt)):
        raise TypeError(
            f"{_NAME} needs an int for ignore_index, but got {type(ignore_index).__name__}"
        )
    given = {"label_smoothing": smoothing, "softcap": softcap, "temperature": temperature}
    for name, value in given.items():
        if value is None and name == "softcap":
            continue
        if not isinstance(value, (int, float, Real, torch.SymFloat)):
            raise TypeError(f"{_NAME} needs a number for {name}, but got {type(value).__name__}")
        if name == "label_smoothing" and not 0 <= float(value) <= 1:
            raise ValueError(f"label_smoothing must be from 0 to 1, but got {value}")
        if name != "label_smoothing" and not 0 < float(value) < math.inf:
            raise ValueError(f"{name} must be positive and finite, but got {value}")
    cap = None if softcap is None else float(softcap)
    return Options(float(smoothing), cap, float(temperature), modes.active)


def _layer(x: Any, weight: Any, bias: Any, target: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """Checked and cast, with a row of x for each token."""
    named = {"input": x, "linear_weight": weight, "target": target}
    for name, tensor in (named if bias is None else named | {"linear_bias": bias}).items():
        if not isinstance(tensor, Tensor):
            raise rules.not_a_tensor(_NAME, name, tensor)
        if not rules.is_dense(tensor):
            raise RuntimeError(f"{_NAME} needs dense tensors, but {name} is sparse or nested")
        if tensor.device != x.device:
            raise RuntimeError(f"{_NAME} has input on {x.device}, but {name} is on {tensor.device}")
    if (
        x.dim() < 1
        or weight.dim() != 2
        or surely(x.shape[-1] != weight.shape[1])
        or not weight.shape[0]
    ):
        raise RuntimeError(
            f"{_NAME} needs input of shape (..., width) and linear_weight of shape (vocabulary, "
            f"width), with at least one row, but got {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if target.dtype not in _TARGET_DTYPES or not may_equal(target.shape, x.shape[:-1]):
        raise RuntimeError(
            f"{_NAME} needs a target of integer class indices, of shape {tuple(x.shape[:-1])}, "
            f"but got {target.dtype} of shape {tuple(target.shape)}"
        )
    if bias is not None and not may_equal(bias.shape, weight.shape[:1]):
        raise RuntimeError(
            f"{_NAME} needs linear_bias of shape ({weight.shape[0]},), but got {tuple(bias.shape)}"
        )
    weight = weight.dequantize() if type(weight) is QuantizedTensor else weight
    tensors = autocast.cast(Call.fused(x, weight, bias, op="linear")).tensors
    if not x.is_floating_point() or any(t.dtype != tensors[0].dtype for t in tensors):
        got = " and ".join([str(t.dtype) for t in tensors])
        raise RuntimeError(f"{_NAME} needs a layer of one floating-point dtype, but got {got}")
    rows = tensors[0].reshape(target.numel(), x.shape[-1])
    return rows, tensors[1], None if bias is None else tensors[2]


def _targets(target: Tensor, vocabulary: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """As int32, and their weights: 1, or 0 if ignored, or NaN if out of range. Those two are -1."""
    target = target.long()
    is_counted = target != ignore_index
    is_invalid = is_counted & ((target < 0) | (target >= vocabulary))
    is_at_hand = target.is_cpu and not (runtime.INTERPRETING or torch_internals.is_watched())
    if is_at_hand and is_invalid.any():
        raise IndexError(f"target {target[is_invalid][0]} is out of range for {vocabulary} classes")
    indices = target.where(is_counted & ~is_invalid, -1).int()
    return indices, is_counted.float().masked_fill(is_invalid, math.nan)


def _suits_the_kernels(layer: tuple[Any, ...]) -> bool:
    x = layer[0]
    if x.dtype not in (torch.bfloat16, torch.float16) or surely(x.numel() == 0):
        return False
    if any(t is not None and type(t) not in PLAIN_TYPES for t in layer):
        return False
    if torch_internals.is_transforming_or_dual() or routing.is_being_saved():
        return False
    return routing.has_kernels(x.device)
