"""Runs a traced function's product, and its backward pass.

Each `Call` here has the function's inputs and numbers, but no epilogue yet.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triton_gemm import dispatch
from triton_gemm.core import rules
from triton_gemm.core.call import Call
from triton_gemm.epilogues.program import PRODUCT, Program, epilogue_of
from triton_gemm.ops import routing
from triton_gemm.ops.reductions import as_rows


def multiply(call: Call, program: Program) -> list[Tensor]:
    """All the results have one dtype."""
    if torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors):
        return _Tracked.apply(call, program, *call.tensors)
    return _launch(call, program)


def with_epilogue(call: Call, program: Program) -> Call:
    tensors = tuple(x.view(torch.int8) if x.dtype is torch.bool else x for x in call.tensors)
    return call._replace(tensors=tensors, epilogue=epilogue_of(program))


def _launch(call: Call, program: Program) -> list[Tensor]:
    call, outputs = with_epilogue(call, program), []
    if names := call.epilogue.outputs:
        spec = rules.result_of(call)
        outputs = [call.tensors[0].new_empty(spec.shape, dtype=spec.dtype) for _ in names]
    return [dispatch.multiply(call._replace(tensors=(*call.tensors, *outputs))), *outputs]


class _Tracked(torch.autograd.Function):
    """Forward also stores the product. Backward runs the steps on that again, under autograd."""

    @staticmethod
    def forward(ctx: Any, call: Call, program: Program, *tensors: Tensor) -> tuple[Tensor, ...]:
        *results, product = _launch(call, replace(program, results=(*program.results, PRODUCT)))
        names = PRODUCT, PRODUCT, *epilogue_of(program).inputs
        sources = {name for name, x in zip(names, tensors, strict=True) if x.requires_grad}
        pairs = zip(results, program.tracked(sources), strict=True)
        ctx.mark_non_differentiable(*(x for x, is_tracked in pairs if not is_tracked))
        ctx.save_for_backward(product, *tensors)
        ctx.set_materialize_grads(False)
        ctx.call, ctx.program = call._replace(tensors=()), program
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        product, a, b, *inputs = ctx.saved_tensors
        of_a, of_b, *wanted = ctx.needs_input_grad[2:]

        def times(x: Tensor, y: Tensor) -> Tensor:
            return routing.multiply(Call((x, y), mode=ctx.call.mode, precision=ctx.call.precision))

        if torch.is_grad_enabled():  # for a second derivative, the product needs its history
            product = times(a, b)
        with torch.enable_grad():
            pairs = zip((product, *inputs), (of_a or of_b, *wanted), strict=True)
            sources = [x.to(torch.float32, copy=True).requires_grad_(y) for x, y in pairs]
        of_product, *of_inputs = _slopes(ctx.program, ctx.call.scalars, sources, gradients)
        to_a = to_b = None
        if of_product is not None:
            gradient = of_product.to(a.dtype)
            to_a = times(gradient, b.mT).sum_to_size(a.shape) if of_a else None
            if b.dim() == 2:  # the batch is then more rows
                a, gradient = as_rows(a), as_rows(gradient)
            to_b = times(a.mT, gradient).sum_to_size(b.shape) if of_b else None
        return None, None, to_a, to_b, *of_inputs


def _slopes(
    program: Program, scalars: tuple[float, ...], sources: list[Tensor],
    gradients: tuple[Tensor | None, ...],
) -> list[Tensor | None]:  # fmt: skip
    """The gradients of `sources`: the product, and then each input."""
    epilogue = epilogue_of(program)
    named = dict(zip(epilogue.inputs + epilogue.scalars, (*sources[1:], *scalars), strict=True))
    with torch.enable_grad():
        pairs = zip(program(sources[0], **named), gradients, strict=True)
        used = [(x, y.float()) for x, y in pairs if y is not None and x.requires_grad]
    if not used:
        return [None] * len(sources)
    (results, given), wanted = zip(*used, strict=True), [x for x in sources if x.requires_grad]
    options = {"create_graph": torch.is_grad_enabled(), "allow_unused": True}
    found = iter(torch.autograd.grad(results, wanted, given, **options))
    return [next(found) if x.requires_grad else None for x in sources]
