"""`grouped_mm`, its operator and its derivatives.

The offsets cut M if b has a matrix for each group, and K if it has one. Either form's gradients are
products of these two forms, so any order works.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from triton_gemm import ops
from triton_gemm.core import fallback, rules
from triton_gemm.fusion import Fusion
from triton_gemm.internals import torch_internals
from triton_gemm.kernels.config import Config
from triton_gemm.ops import autocast, autograd, checkpointing, foreign, gradients, library, observer
from triton_gemm.ops.reductions import Shape

_NAME = "grouped_mm"
_OPERATOR = library.define(
    "grouped_mm(Tensor a, Tensor b, Tensor offsets, str? config, int? mode) -> Tensor"
)


def checked(a: Any, b: Any, offsets: Any, config: Any) -> tuple[Tensor, Tensor]:
    """a and b as autocast would have them."""
    ops.check_options(None, config)
    ops.check_dense(_NAME, a=a, b=b, offs=offsets)
    rules.check_grouped_ranks(a, b)
    return autocast.operands(a, b, None, None, None)[:2]


def multiply(
    a: Tensor, b: Tensor, offsets: Tensor, config: Config | str | None, mode: int | None = None
) -> Tensor:
    if not library.are_unobserved((a, b, offsets), tracks=False):
        if foreign.why_left_to_torch((a, b, offsets), mode, config):
            return _by_torch(a, b, offsets)
        rules.check_operands(_NAME, a, b, None, None, Fusion(offsets=offsets))
        mode = library.mode_to_trace() if mode is None else mode
        return _OPERATOR(a, b, offsets, config and str(config), mode)
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        return _tracked(_compute, a, b, offsets, config, mode)
    return _compute(a, b, offsets, config, mode)


def _compute(
    a: Tensor, b: Tensor, offsets: Tensor, config: Config | str | None, mode: int | None
) -> Tensor:
    fusion = Fusion(offsets=offsets)
    return library.run(_NAME, a, b, None, None, None, config, fusion, library.settled_mode(mode))


def _tracked(
    compute: Callable[..., Tensor], a: Tensor, b: Tensor, offsets: Tensor, config: Any, mode: Any
) -> Tensor:
    if not library.is_traced():  # a trace must not hold today's mode
        mode = library.settled_mode(mode)
    return _Product.apply(a, b, offsets, (compute, config, mode))


def _by_torch(a: Tensor, b: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    # Such a trace would hold today's offsets.
    if foreign.is_exporting_to_onnx() or torch_internals.is_jit_tracing():
        raise NotImplementedError(f"{_NAME} cannot be traced as torch's operators, as ONNX needs")
    return fallback.multiply(_NAME, a, b, None, None, Fusion(offsets=offsets))


torch.library.register_kernel(_OPERATOR, None, _compute, lib=library.LIBRARY)
autograd.register(_OPERATOR, _tracked, _by_torch)
checkpointing.register(_OPERATOR, lambda *args: (torch.ops.aten._grouped_mm.default, *args[:3]))


class _Product(autograd.LeanFunction):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, offsets: Tensor, settings: Any) -> Tensor:
        compute, config, ctx.mode = settings
        result = compute(a, b, offsets, config, ctx.mode)
        needs_a, needs_b, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None, offsets)
        if torch_internals.is_in_dual_level():
            ctx.save_for_forward(a, b, offsets)
        ctx.b_by_columns = Shape.of(b).by_columns
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        a, b, offsets = ctx.saved_tensors
        gradient = gradients.as_operand(gradient, gradient.dtype)

        def product(x: Tensor, y: Tensor) -> Tensor:
            return multiply(x, y, offsets, None, ctx.mode)

        of_a = of_b = None
        if b is not None:
            of_a = product(gradient, b.mT) if b.dim() == 3 else product(b, gradient.mT).mT
        if a is not None and ctx.b_by_columns and gradient.dim() == 2:
            of_b = product(gradient.mT, a).mT  # or autograd would copy it into b's layout
        elif a is not None:
            of_b = product(a.mT, gradient)
        return of_a, of_b, None, None

    @staticmethod
    def jvp(ctx: Any, d_a: Tensor, d_b: Tensor, *_: None) -> Tensor:
        with torch_internals.set_forward_grad_enabled(True):
            a, b, offsets = autograd.primals(ctx.saved_tensors)
            through_a = multiply(d_a, b, offsets, None, ctx.mode)
            return through_a + multiply(a, d_b, offsets, None, ctx.mode)


@torch.library.register_fake(_OPERATOR, lib=library.LIBRARY)
def _fake(a: Tensor, b: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    fusion = Fusion(offsets=offsets)
    shape, _dtype = rules.check_operands(_NAME, a, b, None, None, fusion)
    with observer.counting(a, b, None, None, None, fusion):  # if meta
        return a.new_empty(shape)


@register_flop_formula(torch.ops.triton_gemm.grouped_mm)
def _flops(a: Sequence[int], b: Sequence[int], *_: Any, **__: Any) -> int:
    """As if the groups held every row: the offsets are on the device."""
    return 2 * a[0] * a[1] * b[-1]
