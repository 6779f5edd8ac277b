"""`triton_gemm::scaled_mm`. As in torch, it has no gradient."""

from typing import Any

import torch

from triton_gemm.core.call import Call
from triton_gemm.dispatch.plans import Plan
from triton_gemm.ops import library


class _ScaledProduct(library.Operator):
    schema = """scaled_mm(
        Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias,
        ScalarType out_dtype, bool fast_accum, str? config, int? mode
    ) -> Tensor"""

    def pack(self, call: Call) -> tuple[Any, ...]:
        settings = call.out_dtype, call.fast_accum, call.config and str(call.config), call.mode
        return *call.tensors[:4], call.named.get("addend"), *settings

    def unpack(self, *arguments: Any) -> Call:
        *tensors, out_dtype, fast, config, mode = arguments
        return Call.scaled(*tensors, out_dtype=out_dtype, fast_accum=fast, config=config, mode=mode)

    def track(self, call: Call, compute: library.Compute, plan: Plan | None) -> library.Results:
        return _WithoutDerivatives.apply((call, compute, plan), *call.tensors), None

    def flops(self, *shapes: Any, out_shape: Any) -> int:
        (m, k), (_, n) = shapes[:2]
        return 2 * m * n * k

    def counterpart(self, *arguments: Any) -> tuple[Any, ...]:
        return torch.ops.aten._scaled_mm.default, *arguments[:4]


class _WithoutDerivatives(library.LeanFunction):
    @staticmethod
    def forward(ctx: Any, settings: Any, *_: torch.Tensor) -> torch.Tensor:
        call, compute, plan = settings
        return compute(call, plan)[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(
            "scaled_mm has no derivative. Call it under torch.no_grad(), or detach its inputs"
        )

    jvp = backward


_ScaledProduct()
