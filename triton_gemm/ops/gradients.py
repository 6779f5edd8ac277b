"""Derivatives, backward and forward. They are made of products again, so any order works."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from triton_gemm.core import fallback, rules
from triton_gemm.core.problem import FLOATS
from triton_gemm.fusion import ACTIVATIONS, Fusion
from triton_gemm.internals import torch_internals
from triton_gemm.ops import autograd, foreign, library, shortcuts
from triton_gemm.ops.library import Options, is_watched
from triton_gemm.ops.reductions import Shape, of_left, of_right

Tensor = torch.Tensor

_LARGE_GRADIENT = 2**20  # elements
_PLAIN = Fusion()


def multiply(a: Tensor, b: Tensor, fusion: Fusion, options: Options) -> Tensor:
    """A checked product of two or more dimensions, by the shortest way that loses nothing."""
    if not is_watched():
        out_dtype, precision, config, mode = options
        fused, mode = None if fusion is _PLAIN else fusion, library.settled_mode(mode)
        result = shortcuts.multiply("matmul", a, b, out_dtype, precision, config, fused, mode)
        if result is not None:
            return result
    tensors = [x for x in (a, b, *fusion[:4]) if x is not None]
    if not library.are_unobserved(tensors, tracks=False):
        # A gradient may be of a subclass, though the operands were not.
        if foreign.why_left_to_torch(tensors, options.mode, options.config, options.precision):
            return fallback.multiply("matmul", a, b, None, options.out_dtype, fusion)
        return library.call(a, b, fusion, options, False)[0]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return _apply(library.compute, a, b, fusion, options.settled(a.dtype), False)[0]
    return library.compute(a, b, fusion, options, False)[0]


def can_skip_checks(a: Tensor, b: Tensor, fusion: Fusion | None) -> bool:
    """Whether `multiply_unchecked` takes these plain tensors."""
    keeps_nothing = fusion is None or fusion.activation is fusion.up is None
    return keeps_nothing and a.dim() >= 2 <= b.dim() and a.dtype in FLOATS


def multiply_unchecked(
    op: str, a: Tensor, b: Tensor, fusion: Fusion | None, options: Options
) -> Tensor:
    """For eager training, where a small model's step waits for the host.

    The forward pass is the call as it was made, whose plan stands for its checks.
    """
    out_dtype, precision, config, mode = options = options.settled(a.dtype)

    def compute(_keep: bool) -> tuple[Tensor, None]:
        arguments = out_dtype, precision, config, fusion, library.settled_mode(mode)
        result = shortcuts.multiply(op, a, b, *arguments)
        return library.run(op, a, b, None, *arguments) if result is None else result, None

    weight, fused = b if op in rules.LAYERS else b.mT, fusion or _PLAIN
    return _Product.apply((compute, fused, options, False), a, weight, *fused[:4])[0]


def _apply(
    call: Callable[..., Any], a: Tensor, b: Tensor, fusion: Fusion, options: Options, keep: bool
) -> Any:
    """`call` takes the other arguments, as `library.call` does."""
    addend, residual, up, up_addend = fusion.terms
    settings = partial(call, a, b, fusion, options), fusion, options, keep
    up_weight = None if up is None else up.mT
    return _Product.apply(settings, a, b.mT, addend, residual, up_weight, up_addend)


def _tracked(operator: Callable[..., Any], *arguments: Any) -> tuple[Tensor, Tensor]:
    a, b, fusion, options, keep = library.bundled(arguments)
    if not library.is_traced():  # a trace must not hold today's settings
        options = options.settled(a.dtype)
    result, kept = _apply(partial(library.call, operator=operator), a, b, fusion, options, keep)
    return result, kept if keep or not len(kept) else a.new_empty((0, *result.shape))


def _by_torch(*arguments: Any) -> tuple[Tensor, Tensor]:
    a, b, fusion, options, _ = library.bundled(arguments)
    fused = None if fusion.is_plain else fusion
    result = fallback.multiply("matmul", a, b, None, options.out_dtype, fused)
    return result, a.new_empty((0, *result.shape))


autograd.register(library.PRODUCT, _tracked, _by_torch)


class _Product(autograd.LeanFunction):
    """Its results are the operator's. What is kept is one, so that second order can reach it.

    What it saves for backward depends only on which inputs need gradients, and never on a mode or
    a transform. A checkpoint's second pass may run under other ones, and is matched by position.

    It takes b and up transposed, as a layer's weights are, so that a layer needs no extra node.
    """

    @staticmethod
    def forward(ctx: Any, settings: Any, a: Tensor, b: Tensor, *terms: Any) -> Any:
        """The fusion's terms are arguments too, so that autograd tracks them."""
        compute, fusion, options, keep = settings
        (_, residual, up, _), (activation, alpha, beta) = terms, fusion[4:7]
        _, of_a, of_b, of_addend, _, of_up, of_up_addend = ctx.needs_input_grad
        has_tangents = torch_internals.is_in_dual_level()
        bends = activation is not None or up is not None
        needs_slope = of_a or of_b or of_addend
        saves_bend = bends and (needs_slope or of_up or of_up_addend)
        bends = saves_bend or (bends and has_tangents)
        # ReLU's slope shows in its result, which the next layer saves anyway.
        ctx.by_result = activation == "relu" and residual is up is None
        keep = keep or (bends and not ctx.by_result)
        result, kept = compute(keep)

        bend = None if not bends else result if ctx.by_result else kept
        saved_bend = bend if saves_bend else None
        if saves_bend and not needs_slope:
            saved_bend = kept[:1].clone()  # only the gate's gradient needs the factor
        weights = (b, up) if of_a else (None, None)
        ctx.save_for_backward(a if of_b or of_up else None, *weights, saved_bend)
        if has_tangents:
            ctx.save_for_forward(a, b, up, bend)
            ctx.result_shape = result.shape
        if kept is not None and not keep:
            ctx.mark_non_differentiable(kept)
        ctx.set_materialize_grads(False)
        if options.out_dtype is not None or options.config is not None:
            options = options._replace(out_dtype=None, config=None)  # backward chooses its own
        ctx.scalars, ctx.keeps = (activation, alpha, beta), keep
        ctx.options, ctx.dtypes = options, (a.dtype, result.dtype)
        ctx.shapes = Shape.of(a), Shape.of(b), None if up is None else Shape.of(up)
        return result, kept

    @staticmethod
    def backward(ctx: Any, of_result: Any, of_kept: Any) -> Any:
        """torch sums each gradient to its input's shape, and gives it that dtype."""
        a, b, up, bend = ctx.saved_tensors
        _, needs_a, needs_b, needs_addend, needs_residual, needs_up, needs_up_addend = (
            ctx.needs_input_grad
        )
        activation, alpha, beta = ctx.scalars
        a_shape, b_shape, up_shape = ctx.shapes

        of_sums, of_up_sums = of_result, None
        if of_result is not None and bend is not None:
            x, *factor = (bend,) if ctx.by_result else bend.unbind()
            of_sums = of_result.to(x.dtype)
            if up_shape:
                of_up_sums = of_sums * _activated(activation, x)
                of_sums = of_sums * factor[0] if factor else None
            of_sums = None if of_sums is None else _times_slope(activation, x, of_sums)
        if of_kept is not None and ctx.keeps:
            of_sums = _total(of_sums, of_kept[0])
            of_up_sums = _total(of_up_sums, of_kept[1]) if up_shape else None

        product = partial(multiply, options=ctx.options)
        of_a = of_b = of_up = None
        if of_sums is not None and (needs_a or needs_b):
            g = as_operand(of_sums, ctx.dtypes[0])
            scaled = _PLAIN if alpha == 1 else Fusion(alpha=alpha)
            of_a = of_left(product, g, b, a_shape, scaled) if needs_a else None
            of_b = of_right(product, g, a, b_shape, scaled) if needs_b else None
        if of_up_sums is not None:
            if needs_a:
                of_a = of_left(product, of_up_sums, up, a_shape, Fusion(addend=of_a))
            of_up = of_right(product, of_up_sums, a, up_shape, _PLAIN) if needs_up else None
        return (
            None,
            of_a,
            of_b,
            _scaled(of_sums, beta) if needs_addend else None,
            of_result if needs_residual else None,
            of_up,
            of_up_sums if needs_up_addend else None,
        )

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        with torch_internals.set_forward_grad_enabled(True):
            return _tangents(ctx, autograd.primals(ctx.saved_tensors), tangents)


def _tangents(ctx: Any, saved: list[Any], tangents: tuple[Any, ...]) -> Any:
    a, b, up, bend = saved
    d_a, d_b, d_addend, d_residual, d_up, d_up_addend = tangents
    (activation, alpha, beta), (operand_dtype, dtype) = ctx.scalars, ctx.dtypes
    options = ctx.options._replace(out_dtype=dtype)

    def whole(total: Tensor | None) -> Tensor:
        if total is None:
            return a.new_zeros(ctx.result_shape, dtype=dtype)
        return total.to(dtype).expand(ctx.result_shape)

    def of_sums(right: Tensor, d_right: Tensor | None, total: Any, scale: float) -> Tensor:
        for x, y in ((d_a, right), (a, d_right)):
            if x is not None and y is not None:
                total = multiply(x, y.mT, Fusion(addend=total, alpha=scale), options)
        return whole(total)

    d_kept = [of_sums(b, d_b, _scaled(d_addend, beta) if beta else None, alpha)]
    d_result = d_kept[0]
    if bend is not None:
        x, *factor = (bend.to(dtype),) if ctx.by_result else bend.to(dtype).unbind()
        d_result = _times_slope(activation, x, d_result)
        if factor:
            d_kept.append(of_sums(up, d_up, d_up_addend, 1.0))
            d_result = d_result * factor[0] + _activated(activation, x) * d_kept[1]
    # A copy, since an update in place of the result must not reach an input's tangent.
    d_result = d_result.clone() if d_residual is None else d_result + d_residual
    return d_result, torch.stack(d_kept).to(operand_dtype) if ctx.keeps else None


def _activated(activation: str | None, x: Tensor) -> Tensor:
    return x if activation is None else ACTIVATIONS[activation](x)


def _times_slope(activation: str | None, x: Tensor, change: Tensor) -> Tensor:
    aten = torch.ops.aten
    if activation is None:
        return change
    if activation == "relu":
        return aten.threshold_backward.default(change, x, 0)
    if activation != "silu":
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        return aten.gelu_backward.default(change, x, approximate=approximate)
    if not torch.is_grad_enabled() and not torch_internals.is_in_dual_level():
        return aten.silu_backward.default(change, x)  # it has no derivative of its own
    sigmoid = x.sigmoid()
    return change * sigmoid * (1 + x * (1 - sigmoid))


def as_operand(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient of a sum is one number repeated, which TMA cannot read."""
    if gradient.dtype != dtype:
        return gradient.to(dtype)
    if is_watched() or 0 not in gradient.stride()[-2:] or gradient.numel() < _LARGE_GRADIENT:
        return gradient
    return gradient.contiguous()


def _scaled(tensor: Tensor | None, factor: float) -> Tensor | None:
    return tensor if tensor is None or factor == 1 else tensor * factor


def _total(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first + second
