"""`triton_gemm::packed_linear`: a layer with quantised weights, which get no gradient."""

from typing import Any

import torch
from torch import Tensor

from triton_gemm.core.call import PACKED, Call
from triton_gemm.epilogues import builtin
from triton_gemm.ops import unpacking
from triton_gemm.ops.product import TENSOR_NAMES, Product


class _PackedLinear(Product):
    schema = f"""{PACKED}(
        Tensor x, Tensor blocks, Tensor? bias, Tensor? residual, Tensor? up, Tensor? up_bias,
        str? activation, {unpacking.SHAPE_SCHEMA}, str? config, int? mode, bool keep
    ) -> (Tensor, Tensor)"""

    def pack(self, call: Call) -> tuple[Any, ...]:
        assert call.packed
        named, epilogue = call.named, call.epilogue
        tensors = [named.get(name) for name in TENSOR_NAMES]
        settings = None if call.config is None else str(call.config), call.mode
        shape = unpacking.flattened(call.packed)
        return *tensors, epilogue.activation_name, *shape, *settings, bool(epilogue.outputs)

    def unpack(self, *arguments: Any) -> Call:
        packed, (config, mode, keep) = unpacking.shape_from(*arguments[7:-3]), arguments[-3:]
        call = Call.fused(*arguments[:7], op=PACKED, packed=packed, config=config, mode=mode)
        return call._replace(epilogue=builtin.saving(call.epilogue)) if keep else call

    def counterpart(self, *arguments: Any) -> tuple[Any, ...]:
        x: Tensor = arguments[0].flatten(0, -2)
        _, n, k = unpacking.shape_from(*arguments[7:-3])
        return torch.ops.aten.mm.default, x, torch.empty(k, n, dtype=x.dtype, device="meta")


_PackedLinear()
