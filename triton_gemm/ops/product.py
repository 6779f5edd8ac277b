"""`triton_gemm::product`: a `matmul` of two or more dimensions, with a built-in epilogue."""

import math
from typing import Any

import torch
from torch import Tensor

from triton_gemm.core.call import Call
from triton_gemm.dispatch.plans import Plan
from triton_gemm.epilogues import builtin
from triton_gemm.ops import gradients, library

TENSOR_NAMES = ("a", "b", "addend", "residual", "up", "up_addend")  # in the schema's order


class Product(library.Operator):
    # With `keep`, the second result stacks the pre-activations; otherwise it stacks nothing.
    schema = """product(
        Tensor a, Tensor b, Tensor? addend, Tensor? residual, Tensor? up, Tensor? up_addend,
        str? activation, float alpha, float beta,
        ScalarType? out_dtype, str? precision, str? config, int? mode, bool keep
    ) -> (Tensor, Tensor)"""

    def pack(self, call: Call) -> tuple[Any, ...]:
        named, epilogue = call.as_matmul().named, call.epilogue
        tensors = [named.get(name) for name in TENSOR_NAMES]
        config = None if call.config is None else str(call.config)
        settings = call.out_dtype, call.precision, config, call.mode, bool(epilogue.outputs)
        return *tensors, epilogue.activation_name, *(call.scalars or (1.0, 1.0)), *settings

    def unpack(self, *arguments: Any) -> Call:
        *fused, dtype, precision, config, mode, keep = arguments
        call = Call.fused(*fused, out_dtype=dtype, precision=precision, config=config, mode=mode)
        return call._replace(epilogue=builtin.saving(call.epilogue)) if keep else call

    def track(self, call: Call, compute: library.Compute, plan: Plan | None) -> library.Results:
        return gradients.track(call, compute, plan)

    def returned(self, call: Call, result: Tensor, outputs: Tensor | None) -> Any:
        if outputs is None or len(outputs) != len(
            call.epilogue.outputs
        ):  # saved for autograd alone
            outputs = call.tensors[0].new_empty((0, *result.shape))
        return result, outputs

    def flops(self, *shapes: Any, out_shape: Any) -> int:
        a, _, _, _, up, *_ = shapes
        return 2 * math.prod(out_shape[0]) * a[-1] * (1 if up is None else 2)

    def counterpart(self, *arguments: Any) -> tuple[Any, ...]:
        aten, (a, b, addend) = torch.ops.aten, arguments[:3]
        if b.dim() == 2:
            plain, update, a = aten.mm, aten.addmm, a.flatten(0, -2)
        else:
            plain, update = aten.bmm, aten.baddbmm
        return (plain.default, a, b) if addend is None else (update.default, addend, a, b)


PRODUCT = Product().overload
