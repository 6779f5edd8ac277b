"""A layer whose weights are quantised, as calls of the kernels.

Each function takes the layer's `Call`, with a `Storage` in place of each quantised weight.
"""

from typing import Any

import torch
from torch import Tensor

from triton_gemm.core import rules
from triton_gemm.core.call import PACKED, Call
from triton_gemm.formats.packed import SCALE_DTYPES
from triton_gemm.internals.torch_internals import is_any_autocast_enabled
from triton_gemm.ops import routing
from triton_gemm.quantized import eight_bit
from triton_gemm.quantized.storage import Storage


def multiply(call: Call) -> Tensor:
    if call.epilogue.weights and not _pack_alike(*call.tensors[1:3]):
        return _one_weight_at_a_time(call)
    dtype = _checked_dtype(call)
    if call.tensors[1].header.activations:
        return eight_bit.multiply(call, dtype)
    return routing.multiply(_dense(call) if dtype is torch.float32 else _packed(call))


def as_the_kernels_see_it(call: Call) -> Call:
    """With the layouts, but not the values, of the first product that it runs."""
    if call.epilogue.weights and not _pack_alike(*call.tensors[1:3]):
        call = next(x for x in _halves(call) if isinstance(x.tensors[1], Storage))
    dtype = _checked_dtype(call)
    if call.tensors[1].header.activations:
        return eight_bit.as_the_kernels_see_it(call, dtype)
    return _dense(call) if dtype is torch.float32 else _packed(call)


def _checked_dtype(call: Call) -> torch.dtype:
    """That the layer computes in."""
    x, weight = call.tensors[:2]
    if not isinstance(x, Tensor):
        raise rules.not_a_tensor(call.op, "x", x)
    if is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    if x.dtype is not weight.header.dtype:
        advice = f". weight.to({x.dtype}) converts it, and leaves it quantised"
        raise RuntimeError(
            f"{call.op} needs operands of one dtype, but got {x.dtype} and a quantised weight of "
            f"{weight.header.dtype}{advice * (x.dtype in SCALE_DTYPES.values())}"
        )
    return x.dtype


def _packed(call: Call) -> Call:
    x, weight, *others = call.tensors
    if weight.order is not None:
        rules.result_shape(call.op, x.shape, (weight.header.n, weight.header.k))
        x = x.index_select(-1, weight.order)
    elif x.dim() > 2 and rules.is_dense(x):  # its batch then folds into M
        x = x.contiguous()
    if call.epilogue.weights:
        others[0] = others[0].codes
    settings = PACKED, *call[4:-2], weight.header.packed, False
    return tuple.__new__(Call, ((x, weight.codes, *others), None, (), *settings))


def _dense(call: Call) -> Call:
    """No kernel unpacks to float32."""
    return call.map(lambda weight: weight.dequantize(), call.b_like)


def _pack_alike(gate: Any, up: Any) -> bool:
    if not (isinstance(gate, Storage) and isinstance(up, Storage)):
        return False
    is_in_order = gate.order is None and up.order is None
    return gate.header == up.header and is_in_order and not gate.header.activations


def _halves(call: Call) -> list[Call]:
    """A gate's two layers."""
    named = call.named
    settings = {"mode": call.mode, "precision": call.precision, "config": call.config}
    return [
        Call.fused(named["a"], named[weight], named.get(bias), op="linear", **settings)
        for weight, bias in (("b", "addend"), ("up", "up_addend"))
    ]


def _one_weight_at_a_time(call: Call) -> Tensor:
    gate, up = [
        multiply(x) if isinstance(x.tensors[1], Storage) else routing.multiply(x)
        for x in _halves(call)
    ]
    if gate.shape != up.shape:
        raise RuntimeError(
            f"{call.op} needs gate_weight and up_weight of one shape, but they give "
            f"{gate.shape[-1]} and {up.shape[-1]} features"
        )
    return call.evaluate([gate, up], {})[0]
