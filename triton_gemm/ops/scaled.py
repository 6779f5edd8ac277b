"""`scaled_mm` and its operator. As in torch, it has no gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from triton_gemm import modes, ops
from triton_gemm.core import fallback, rules
from triton_gemm.fusion import Fusion
from triton_gemm.kernels.config import Config
from triton_gemm.ops import autograd, checkpointing, foreign, library, observer

_NAME = "scaled_mm"
_OPERATOR = library.define(
    """scaled_mm(
    Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias,
    ScalarType out_dtype, bool fast_accum, str? config, int? mode
) -> Tensor"""
)


def multiply(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    config: Config | str | None,
) -> Tensor:
    tensors = (a, b, scale_a, scale_b) if bias is None else (a, b, scale_a, scale_b, bias)
    if config is None and library.are_unobserved(tensors, torch.is_grad_enabled()):
        fusion = Fusion(bias, scales=(scale_a, scale_b), fast_accum=bool(fast_accum))
        return library.run(_NAME, a, b, None, out_dtype, None, None, fusion, modes.active)
    fusion = checked(a, b, scale_a, scale_b, bias, fast_accum, config)
    if foreign.why_left_to_torch(tensors, None, config):
        return _by_torch(a, b, scale_a, scale_b, bias, out_dtype)
    rules.check_operands(_NAME, a, b, None, out_dtype, fusion)
    settings = fusion.fast_accum, config and str(config), library.mode_to_trace()
    return _OPERATOR(a, b, scale_a, scale_b, bias, out_dtype, *settings)


def checked(
    a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, fast_accum: Any, config: Any
) -> Fusion:
    ops.check_options(None, config)
    ops.check_dense(_NAME, a=a, b=b, scale_a=scale_a, scale_b=scale_b)
    if bias is not None:
        ops.check_dense(_NAME, bias=bias)
    return Fusion(bias, scales=(scale_a, scale_b), fast_accum=bool(fast_accum))


@torch.library.register_kernel(_OPERATOR, None, lib=library.LIBRARY)
def _real(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    scale_a, scale_b, bias, out_dtype, fast_accum, config, mode = rest
    fusion = Fusion(bias, scales=(scale_a, scale_b), fast_accum=fast_accum)
    mode = library.settled_mode(mode)
    return library.run(_NAME, a, b, None, out_dtype, None, config, fusion, mode).contiguous()


class _WithoutDerivatives(autograd.LeanFunction):
    @staticmethod
    def forward(ctx: Any, compute: Any, *arguments: Any) -> Tensor:
        return compute(*arguments)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(
            f"{_NAME} has no derivative. Call it under torch.no_grad(), or detach its inputs"
        )

    jvp = backward


def _by_torch(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    scale_a, scale_b, bias, out_dtype, *_ = rest
    return fallback.multiply(_NAME, a, b, None, out_dtype, Fusion(bias, scales=(scale_a, scale_b)))


autograd.register(_OPERATOR, _WithoutDerivatives.apply, _by_torch)
checkpointing.register(_OPERATOR, lambda *args: (torch.ops.aten._scaled_mm.default, *args[:4]))


@torch.library.register_fake(_OPERATOR, lib=library.LIBRARY)
def _fake(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    scale_a, scale_b, bias, out_dtype, fast_accum, *_ = rest
    fusion = Fusion(bias, scales=(scale_a, scale_b), fast_accum=fast_accum)
    shape, dtype = rules.check_operands(_NAME, a, b, None, out_dtype, fusion)
    with observer.counting(a, b, None, dtype, None, fusion):  # if meta
        return a.new_empty(shape, dtype=dtype)


@register_flop_formula(torch.ops.triton_gemm.scaled_mm)
def _flops(a: Sequence[int], b: Sequence[int], *_: Any, **__: Any) -> int:
    return 2 * a[0] * a[1] * b[1]
