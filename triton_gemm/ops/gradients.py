"""A product's derivatives, backward and forward. They are products again, so any order works."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_gemm import modes
from triton_gemm.core.call import LAYERS, Call
from triton_gemm.core.operand import VECTOR_BYTES
from triton_gemm.core.problem import WITH_PRECISION
from triton_gemm.dispatch.plans import Plan
from triton_gemm.epilogues import builtin
from triton_gemm.internals import torch_internals
from triton_gemm.kernels import builtin_backward
from triton_gemm.ops import elementwise, layer_backward, library, routing, unpacking
from triton_gemm.ops.reductions import Shape, of_left, of_right
from triton_gemm.precompile import background

_LARGE_GRADIENT = 2**20  # elements


def track(call: Call, compute: library.Compute, plan: Plan | None) -> library.Results:
    is_layer = call.op in LAYERS or call.packed
    tensors = call.tensors if is_layer else call.map(lambda x: x.mT, call.b_like).tensors
    if plan is not None:
        return _Derivatives.apply((call, compute, plan), *tensors)
    with background.tracking_gradients():
        return _Derivatives.apply((call, compute, plan), *tensors)


class _Derivatives(library.LeanFunction):
    """Its second result stacks the pre-activations, so that a second derivative can reach them.

    What it saves for backward depends only on which inputs need gradients, and never on a mode or
    a transform. A checkpoint's second pass may run under other ones, and is matched by position.

    It takes b and up transposed, as a layer's weights are, so that a layer needs no extra node.
    """

    @staticmethod
    def forward(ctx: Any, settings: Any, a: Tensor, b: Tensor, *others: Tensor) -> Any:
        call, compute, plan = settings
        epilogue, (_, needs_a, needs_b, *needs) = call.epilogue, ctx.needs_input_grad
        up, needs_up = (others[0], needs[0]) if epilogue.weights else (None, False)
        has_tangents, for_backward, for_forward = torch_internals.is_in_dual_level(), None, None
        if epilogue.activation_name is None and up is None:
            result, outputs = compute(call, plan)
        else:
            result, outputs, for_backward, for_forward = _activate(ctx, call, compute, has_tangents)
        weights = (b, up) if needs_a else (None, None)
        ctx.save_for_backward(a if needs_b or needs_up else None, *weights, for_backward)
        if has_tangents:
            ctx.save_for_forward(a, b, up, for_forward)
            ctx.result_shape, ctx.result_dtype = result.shape, result.dtype
        ctx.has_outputs = outputs is not None and len(outputs) > 0
        if outputs is not None and not ctx.has_outputs:
            ctx.mark_non_differentiable(outputs)
        ctx.set_materialize_grads(False)

        precision = call.precision
        if precision is None and a.dtype in WITH_PRECISION and not torch_internals.is_traced():
            precision = modes.default_precision()  # backward follows the settings of forward
        ctx.settings = epilogue, call.scalars or (1, 1), call.mode, precision, a.dtype
        ctx.packed = call.packed
        if plan is not None and call.op == "linear":
            ctx.layer = plan  # whose layouts have the shapes
        else:
            ctx.layer, ctx.shapes = None, [x if x is None else Shape.of(x) for x in (a, b, up)]
        return result, outputs

    @staticmethod
    def backward(ctx: Any, of_result: Any, of_outputs: Any) -> Any:
        """torch sums each gradient to its input's shape, and gives it that dtype."""
        a, b, up, saved = ctx.saved_tensors
        needs, layer = ctx.needs_input_grad, ctx.layer
        if layer and saved is None and (found := layer_backward.repeat(layer, of_result, a, b)):
            return None, *found, *[of_result] * (len(needs) - 3)
        epilogue, (alpha, beta), mode, precision, dtype = ctx.settings
        a_shape, b_shape, up_shape = layer_backward.shapes(layer) if layer else ctx.shapes
        b, up = _dense(ctx, b, up)
        if dtype is torch.complex64:  # torch's gradients are the conjugate derivatives
            a, b, layer = *(x if x is None else x.conj() for x in (a, b)), None

        of_x, of_factor = of_result, None  # x is the pre-activation, and the factor is up's
        sums: dict[str, Tensor] = {}  # the biases' gradients, where the kernel has made them
        has_more = of_outputs is not None and ctx.has_outputs
        if of_result is not None and saved is not None:
            of_x, of_factor, sums = _of_preactivations(ctx, of_result, saved, has_more)
        if has_more:
            of_x = _total(of_x, of_outputs[0])
            of_factor = _total(of_factor, of_outputs[1]) if up_shape else None

        product = partial(_multiply, mode, precision, dtype, alpha)
        of_a = of_b = of_up = gradient = None
        if layer and saved is not None and (found := layer_backward.repeat(layer, of_x, a, b)):
            of_a, of_b = found
        elif of_x is not None and (needs[1] or needs[2]):
            gradient = as_operand(of_x, dtype)
            of_a = of_left(product, gradient, b, a_shape) if needs[1] else None
            of_b = of_right(product, gradient, a, b_shape) if needs[2] else None
        if of_factor is not None:
            of_a = of_left(product, of_factor, up, a_shape, of_a) if needs[1] else None
            of_up = of_right(product, of_factor, a, up_shape) if needs[3] else None
        if layer and gradient is not None and gradient is of_x:
            layer_backward.remember(layer, gradient, a, b, mode, precision)
        if len(needs) == 3:
            return None, of_a, of_b
        of_addend = _scaled(sums.get("addend", of_x), beta) if up_shape or needs[3] else None
        others = {"up": of_up, "addend": of_addend, "up_addend": sums.get("up_addend", of_factor)}
        names = epilogue.weights + epilogue.inputs
        return None, of_a, of_b, *[others.get(name, of_result) for name in names]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        with torch_internals.set_forward_grad_enabled(True):
            return _tangents(ctx, library.primals(ctx.saved_tensors), tangents)


def _of_preactivations(
    ctx: Any, gradient: Tensor, saved: Tensor, has_more: bool
) -> tuple[Any, Any, dict[str, Tensor]]:
    """Their gradients, and by name the biases' too, if those are complete with no more to add."""
    epilogue = ctx.settings[0]
    x, *factor = (saved,) if ctx.saves_result else saved.unbind()
    gradient = gradient if gradient.dtype is x.dtype else gradient.to(x.dtype)
    if len(factor) == len(epilogue.weights) and elementwise.may_run((gradient, saved)):
        if not gradient.is_contiguous() or gradient.data_ptr() % VECTOR_BYTES:
            # Any other layout would need a binary that `precompile` cannot foresee.
            gradient = gradient.clone(memory_format=torch.contiguous_format)
        biases = () if has_more else ctx.biases
        function, outputs = builtin_backward.describe(epilogue, x.shape, x.dtype, biases)
        if found := elementwise.run(function, (x, *factor, gradient), (), outputs):
            sums = dict(zip(biases, found[1 + len(factor) :], strict=True))
            return found[0], found[1] if factor else None, sums
    if not epilogue.weights:
        return epilogue.activation.backward(gradient, x), None, {}
    of_x = epilogue.activation.backward(gradient * factor[0], x) if factor else None
    return of_x, gradient * epilogue.activation.reference(x), {}


def _dense(ctx: Any, *weights: Any) -> Any:
    """A derivative sums along N, for which packed weights are not laid out. So it unpacks them."""
    if ctx.packed is None:
        return weights
    dtype = ctx.settings[-1]
    return [x if x is None else unpacking.unpack(x, ctx.packed, dtype) for x in weights]


def _activate(
    ctx: Any, call: Call, compute: library.Compute, has_tangents: bool
) -> tuple[Any, ...]:
    """`compute`'s two results, and the pre-activations for backward and for forward mode."""
    epilogue = call.epilogue
    named = call.named
    needed = {name for name, needs in zip(named, ctx.needs_input_grad[1:]) if needs}  # noqa: B905
    needed.discard("residual")
    biases = builtin_backward.biases_of(epilogue)
    are_rows = all(named[name].dim() < 2 for name in biases)
    ctx.biases = biases if are_rows and not needed.isdisjoint(biases) else ()
    ctx.saves_result = builtin.saves_result(epilogue)
    if (needed or has_tangents) and not ctx.saves_result:
        call = call._replace(epilogue=builtin.saving(epilogue))
    result, outputs = compute(call, None)
    saved = result if ctx.saves_result else outputs
    if needed and needed <= {"up", "up_addend"}:  # only the gate's gradient needs the factor
        return result, outputs, saved[:1].clone(), saved
    return result, outputs, saved if needed else None, saved


def _tangents(ctx: Any, primals: list[Any], tangents: tuple[Any, ...]) -> Any:
    (a, b, up, saved), dtype = primals, ctx.result_dtype
    epilogue, (alpha, beta), mode, precision, operand_dtype = ctx.settings
    d = dict(zip(("a", "b", *epilogue.tensors), tangents, strict=False))
    b, up = _dense(ctx, b, up)

    def of_product(weight: Tensor, d_weight: Tensor | None, total: Any) -> Tensor:
        for x, y in ((d["a"], weight), (a, d_weight)):
            if x is not None and y is not None:
                total = _multiply(mode, precision, dtype, alpha, x, y.mT, total)
        if total is None:
            return a.new_zeros(ctx.result_shape, dtype=dtype)
        return total.to(dtype).expand(ctx.result_shape)

    d_outputs = [of_product(b, d["b"], _scaled(d.get("addend"), beta) if beta else None)]
    d_result = d_outputs[0]
    if saved is not None:
        x, *factor = (saved.to(dtype),) if ctx.saves_result else saved.to(dtype).unbind()
        d_result = epilogue.activation.backward(d_result, x)
        if factor:
            d_outputs.append(of_product(up, d["up"], d.get("up_addend")))
            d_result = d_result * factor[0] + epilogue.activation.reference(x) * d_outputs[1]
    # A copy, since an update in place of the result must not reach an input's tangent.
    d_result = d_result.clone() if d.get("residual") is None else d_result + d["residual"]
    return d_result, torch.stack(d_outputs).to(operand_dtype) if ctx.has_outputs else None


def _multiply(
    mode: int | None,
    precision: str | None,
    dtype: torch.dtype,
    alpha: float,
    x: Tensor,
    y: Tensor,
    addend: Tensor | None,
) -> Tensor:
    """It chooses its own config. The stated dtype keeps autocast out."""
    if addend is None and alpha == 1:  # most layers; `fused` takes a microsecond
        call = Call((x, y), None, (), "matmul", builtin.PLAIN, mode, dtype, precision)
    else:
        call = Call.fused(
            x, y, addend, alpha=alpha, mode=mode, out_dtype=dtype, precision=precision
        )
    return routing.multiply(call)


def as_operand(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient of a sum is one number repeated, which TMA cannot read."""
    if gradient.dtype != dtype:
        return gradient.to(dtype)
    if torch_internals.is_watched() or gradient.numel() < _LARGE_GRADIENT:
        return gradient
    return gradient.contiguous() if 0 in gradient.stride()[-2:] else gradient


def _scaled(tensor: Tensor | None, factor: float) -> Tensor | None:
    return tensor if tensor is None or factor == 1 else tensor * factor


def _total(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first + second
