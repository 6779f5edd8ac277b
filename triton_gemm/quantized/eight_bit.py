"""A layer whose activations are 8-bit too: it quantises each input row, and uses `scaled_mm`.

Each function takes the layer's `Call`, with a `Storage` as its weight, and the result's dtype.
"""

from typing import Any

import torch
from torch import Tensor

from triton_gemm.core import rules
from triton_gemm.core.call import Call
from triton_gemm.ops import library, routing, row_quantizer
from triton_gemm.quantized.storage import Storage


def multiply(call: Call, dtype: torch.dtype) -> Tensor:
    """Only a bias is fused, since that is all that `scaled_mm` takes."""
    bias, others = _checked_inputs(call, dtype)
    settings = dtype, call.mode, call.config
    product = _StraightThrough.apply(call.tensors[0], bias, call.tensors[1], settings)
    return call.evaluate([product], others)[0]


def as_the_kernels_see_it(call: Call, dtype: torch.dtype) -> Call:
    (x, weight), (bias, _) = call.tensors[:2], _checked_inputs(call, dtype)
    codes = x.new_empty(x.shape[:-1].numel(), weight.header.k, dtype=weight.codes.dtype)
    scales = x.new_empty(len(codes), 1, dtype=torch.float32)
    return _scaled(codes, scales, bias, weight, (dtype, call.mode, call.config))


def _checked_inputs(call: Call, dtype: torch.dtype) -> tuple[Tensor | None, dict[str, Tensor]]:
    """The bias, if it is one that `scaled_mm` can add, and the epilogue's other inputs."""
    x, weight = call.tensors[:2]
    dense = call.map(lambda _: weight.codes, ("b",))
    rules.check_types(dense)
    if torch.is_autocast_enabled(x.device.type if x.is_cuda else "cpu"):
        dense = dense.map(lambda bias: bias.to(dtype), ("addend",))
    rules.check(dense.map(lambda y: y.new_empty((), dtype=dtype).expand(y.shape), ("a", "b")))
    inputs = {name: dense.named[name] for name in call.epilogue.inputs}
    is_bias = "addend" in inputs and inputs["addend"].shape == (weight.header.n,)
    return inputs.pop("addend") if is_bias else None, inputs


def _scaled(codes: Tensor, scales: Tensor, bias: Any, weight: Any, settings: Any) -> Call:
    dtype, mode, config = settings
    operands = codes, weight.codes.T, scales, weight.scales.T
    return Call.scaled(*operands, bias, out_dtype=dtype, mode=mode, config=config)


class _StraightThrough(torch.autograd.Function):
    """The gradient of x is as if x had not been rounded."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: Storage, settings: Any) -> Tensor:
        ctx.weight, ctx.mode, (n, k) = weight, settings[1], weight.codes.shape
        rows = x.reshape(x.shape[:-1].numel(), k)
        rows = rows if weight.order is None else rows.index_select(1, weight.order)
        codes, scales = row_quantizer.quantize(rows, weight.codes.dtype)
        product = routing.multiply(_scaled(codes, scales, bias, weight, settings))
        return product.view(*x.shape[:-1], n).detach()  # so that it can be updated in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        of_x = None
        if ctx.needs_input_grad[0]:
            weight = ctx.weight.dequantize().to(gradient.dtype)
            # Dynamo would refuse routing's checks in a backward pass.
            call = Call.fused(gradient.unsqueeze(0), weight, mode=ctx.mode)
            of_x = library.operator_for(call).call(call)[0].squeeze(0)
        return of_x, gradient if ctx.needs_input_grad[1] else None, None, None
