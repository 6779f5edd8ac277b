"""`triton_gemm::grouped_mm` and its derivatives.

The offsets divide M if b has a matrix for each group, and K if it has one. Either form's gradients
are products of these two forms, so any order works.
"""

from typing import Any

import torch
from torch import Tensor

from triton_gemm.core.call import GROUPED, Call
from triton_gemm.dispatch.plans import Plan
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.internals import torch_internals
from triton_gemm.ops import gradients, library, routing
from triton_gemm.ops.reductions import Shape


class _GroupedProduct(library.Operator):
    schema = "grouped_mm(Tensor a, Tensor b, Tensor offsets, str? config, int? mode) -> Tensor"

    def pack(self, call: Call) -> tuple[Any, ...]:
        return *call.tensors, call.config and str(call.config), call.mode

    def unpack(self, *arguments: Any) -> Call:
        return Call(arguments[:3], op=GROUPED, config=arguments[3], mode=arguments[4])

    def track(self, call: Call, compute: library.Compute, plan: Plan | None) -> library.Results:
        return _Derivatives.apply((call, compute, plan), *call.tensors), None

    def flops(self, *shapes: Any, out_shape: Any) -> int:
        """As if the groups held every row: the offsets are on the device."""
        (m, k), b = shapes[:2]
        return 2 * m * k * b[-1]

    def counterpart(self, *arguments: Any) -> tuple[Any, ...]:
        return torch.ops.aten._grouped_mm.default, *arguments[:3]


class _Derivatives(library.LeanFunction):
    @staticmethod
    def forward(ctx: Any, settings: Any, a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
        call, compute, plan = settings
        result, _ = compute(call, plan)
        _, needs_a, needs_b, _ = ctx.needs_input_grad
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None, offsets)
        if torch_internals.is_in_dual_level():
            ctx.save_for_forward(a, b, offsets)
        ctx.mode, ctx.b_by_columns = call.mode, Shape.of(b).by_columns
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        a, b, offsets = ctx.saved_tensors
        gradient = gradients.as_operand(gradient, gradient.dtype)

        def product(x: Tensor, y: Tensor) -> Tensor:
            return _multiply(x, y, offsets, ctx.mode)

        of_a = of_b = None
        if b is not None:
            of_a = product(gradient, b.mT) if b.dim() == 3 else product(b, gradient.mT).mT
        if a is not None and ctx.b_by_columns and gradient.dim() == 2:
            of_b = product(gradient.mT, a).mT  # or autograd would copy it into b's layout
        elif a is not None:
            of_b = product(a.mT, gradient)
        return None, of_a, of_b, None

    @staticmethod
    def jvp(ctx: Any, _: None, d_a: Tensor, d_b: Tensor, __: None) -> Tensor:
        with torch_internals.set_forward_grad_enabled(True):
            a, b, offsets = library.primals(ctx.saved_tensors)
            return _multiply(d_a, b, offsets, ctx.mode) + _multiply(a, d_b, offsets, ctx.mode)


def _multiply(a: Tensor, b: Tensor, offsets: Tensor, mode: int | None) -> Tensor:
    """The stated dtype keeps autocast out."""
    return routing.multiply(Call((a, b, offsets), None, (), GROUPED, PLAIN, mode, a.dtype))


_GroupedProduct()
