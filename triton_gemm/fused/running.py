"""Runs a traced function's product, and its backward pass.

Each `Call` here has the function's inputs and numbers, but no epilogue yet.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from triton_gemm import dispatch, modes
from triton_gemm.core import rules
from triton_gemm.core.call import Call
from triton_gemm.epilogues.program import PRODUCT, Program, epilogue_of
from triton_gemm.internals import torch_internals
from triton_gemm.ops import epilogue_backward, routing, unpacking
from triton_gemm.ops.gradients import as_operand
from triton_gemm.ops.library import LeanFunction
from triton_gemm.ops.reductions import Shape, of_left, of_right

Launch = Callable[[Call, Program], list[Tensor]]


def with_epilogue(call: Call, program: Program) -> Call:
    tensors = tuple([x.view(torch.int8) if x.dtype is torch.bool else x for x in call.tensors])
    return tuple.__new__(Call, (tensors, *call[1:4], epilogue_of(program), *call[5:]))


def launch(call: Call, program: Program) -> list[Tensor]:
    """All the results have one dtype."""
    call = with_epilogue(call, program)
    if not (names := call.epilogue.outputs):
        return [dispatch.multiply(call)]
    spec = rules.result_of(call)
    outputs = [call.tensors[0].new_empty(spec.shape, dtype=spec.dtype) for _ in names]
    return [dispatch.multiply(call._replace(tensors=(*call.tensors, *outputs))), *outputs]


def multiply(call: Call, program: Program, launch: Launch = launch) -> Sequence[Tensor]:
    if torch.is_grad_enabled() and torch_internals.any_requires_grad(*call.tensors):
        return _Tracked.apply((call, program, launch), *call.tensors)
    return launch(call, program)


@functools.cache
def _for_backward(program: Program, needs: tuple[bool, ...]) -> tuple[Program, list[bool]]:
    """The program that also stores the product, and whether each result has a gradient."""
    names = PRODUCT, PRODUCT, *epilogue_of(program).inputs
    sources = {name for name, is_needed in zip(names, needs, strict=True) if is_needed}
    return replace(program, results=(*program.results, PRODUCT)), program.tracked(sources)


class _Tracked(LeanFunction):
    """Forward also stores the product. Backward finds the steps' slopes from that."""

    @staticmethod
    def forward(ctx: Any, settings: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        call, program, launch = settings
        saving, tracked = _for_backward(program, ctx.needs_input_grad[1:])
        *results, product = launch(call, saving)
        pairs = zip(results, tracked, strict=True)
        ctx.mark_non_differentiable(*[x for x, is_tracked in pairs if not is_tracked])
        ctx.save_for_backward(product, *tensors)
        ctx.set_materialize_grads(False)
        precision, dtype = call.precision, tensors[0].dtype
        if precision is None and dtype is torch.float32 and not torch_internals.is_traced():
            precision = modes.default_precision()  # backward follows the settings of forward
        ctx.settings = program, call.scalars, call.packed, call.mode, precision
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        """torch sums each gradient to its input's shape, and gives it that dtype."""
        product, a, b, *inputs = ctx.saved_tensors
        program, scalars, packed, mode, precision = ctx.settings
        needs_a, needs_b, *needs = ctx.needs_input_grad[1:]

        def times(x: Tensor, y: Tensor, addend: Tensor | None) -> Tensor:
            """The stated dtype keeps autocast out."""
            settings = {"mode": mode, "out_dtype": a.dtype, "precision": precision}
            return routing.multiply(Call.fused(x, y, addend, **settings))

        def weight() -> Tensor:
            return b.mT if packed is None else unpacking.unpack(b, packed, a.dtype)

        if torch.is_grad_enabled():  # for a second derivative, the product needs its history
            product = times(a, weight().mT, None)
        sources, wanted = [product, *inputs], [needs_a or needs_b, *needs]
        of_product, *of_inputs = epilogue_backward.gradients(
            program, scalars, sources, given, wanted, a.dtype
        )
        of_a = of_b = None
        if of_product is not None:
            gradient = as_operand(of_product, a.dtype)
            of_a = of_left(times, gradient, weight(), Shape.of(a)) if needs_a else None
            of_b = of_right(times, gradient, a, Shape.of(b.mT)).mT if needs_b else None
        return None, of_a, of_b, *of_inputs
