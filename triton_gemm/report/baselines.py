"""The torch code that a user would write for a case's result.

Where torch's own kernel refuses the operands, a note says what runs in its place.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_gemm.core import fallback, rules
from triton_gemm.fusion import Fusion
from triton_gemm.tuning.workbench import Operands

Baseline = tuple[Callable[..., Tensor], str | None]


def product(operands: Operands) -> Baseline:
    """For a plain product. It takes a, b and perhaps `out`."""
    a, b, like = operands
    if a.dtype == torch.int8:
        if _runs(torch._int_mm, a, b):
            return torch._int_mm, None
        return _in_float64, "in float64, since torch._int_mm refuses"
    return torch.matmul if like.dtype == a.dtype else partial(_widening, like), None


def program(operands: Operands, fusion: Fusion | None) -> Baseline:
    """For any case. It takes a, b and a `Fusion`."""
    a, b, like = operands
    if fusion is None:
        multiply, note = product(operands)
        return lambda a, b, _: multiply(a, b), note
    if fusion.scales:
        if _runs(native := partial(_scaled, like.dtype), a, b, fusion):
            return native, None
        return partial(_dequantising, like.dtype), "dequantised, since torch._scaled_mm refuses"
    if fusion.offsets is not None:
        if _has_a_grouped_kernel(a, b) and _runs(_grouped, a, b, fusion):
            return _grouped, None
        offsets = fusion.offsets.tolist()
        note = "group by group, since torch._grouped_mm has no kernel for this"
        return lambda a, b, _: fallback.group_by_group(a, b, offsets), note
    return _layer, None


def _runs(multiply: Callable[..., Tensor], a: Tensor, *rest: Any) -> bool:
    try:
        return a.is_cuda and multiply(a, *rest) is not None
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        return False


def _has_a_grouped_kernel(a: Tensor, b: Tensor) -> bool:
    """Otherwise it reads the offsets on the host, or traps on a K that is cut off 16 bytes."""
    suits = a.is_cuda and a.dtype == torch.bfloat16 and b.dim() == 3 and a.stride(1) == 1
    return suits and torch.cuda.get_device_capability(a.device)[0] in (9, 10)


def _scaled(dtype: torch.dtype, a: Tensor, b: Tensor, fusion: Fusion) -> Tensor:
    scale_a, scale_b = fusion.scales
    return torch._scaled_mm(a, b, scale_a, scale_b, fusion.addend, None, dtype, fusion.fast_accum)


def _dequantising(dtype: torch.dtype, a: Tensor, b: Tensor, fusion: Fusion) -> Tensor:
    return fallback.multiply("scaled_mm", a, b, None, dtype, fusion)


def _grouped(a: Tensor, b: Tensor, fusion: Fusion) -> Tensor:
    return torch._grouped_mm(a, b, fusion.offsets)


def _layer(a: Tensor, b: Tensor, fusion: Fusion) -> Tensor:
    if b.dim() > 2:
        return fallback.eager("matmul", a, b, fusion)
    return fallback.eager("linear", a, *rules.as_matmul("linear", b, fusion))


def _in_float64(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    sums = a.double() @ b.double()
    return sums.int() if out is None else out.copy_(sums)


def _widening(like: Tensor, a: Tensor, b: Tensor, out: Any = None) -> Tensor:
    if not a.is_cuda:  # torch has `out_dtype` on CUDA alone, and only for mm and bmm
        return torch.matmul(a.to(like.dtype), b.to(like.dtype), out=out)
    if a.dim() == 2:
        return torch.mm(a, b, like.dtype, out=out)
    out = None if out is None else out.flatten(0, -3)
    return torch.bmm(a.flatten(0, -3), b.flatten(0, -3), like.dtype, out=out).view(like.shape)
