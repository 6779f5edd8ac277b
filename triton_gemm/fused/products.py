"""The product that a fused function follows, as a `Call`: by itself, or for one kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from triton_gemm import modes
from triton_gemm.core import rules
from triton_gemm.core.call import Call
from triton_gemm.dispatch.plans import PLAIN_TYPES
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.epilogues.program import Program
from triton_gemm.internals import torch_internals
from triton_gemm.ops import autocast, routing
from triton_gemm.quantized import products
from triton_gemm.quantized import tensor as quantized


class Traced(NamedTuple):
    call: Call  # with the function's inputs and numbers, but no epilogue yet
    program: Any  # a `Program`, or under Dynamo its text
    dtypes: Sequence[torch.dtype]  # of the results
    container: type | None  # that the function returned them in

    @staticmethod
    def of(
        product: Call, program: Program | str, inputs: Sequence[Tensor],
        numbers: tuple[float, ...], dtypes: Sequence[torch.dtype], container: type | None,
    ) -> "Traced":  # fmt: skip
        """The kernel's results have one dtype, which must hold each of the function's."""
        call = tuple.__new__(Call, ((*product.tensors, *inputs), None, numbers, *product[3:]))
        for dtype in dtypes:
            if dtype != call.tensors[0].dtype and dtype != torch.bool:
                call = call._replace(out_dtype=torch.float32)
        return tuple.__new__(Traced, (call, program, dtypes, container))

    def returned(self, results: Sequence[Tensor]) -> Any:
        """The kernel's results as the function would give them."""
        pairs = zip(results, self.dtypes, strict=True)
        cast = [x if x.dtype == dtype else x.to(dtype) for x, dtype in pairs]
        return cast[0] if self.container is None else self.container(cast)


def as_results(returned: Any) -> tuple[Sequence[Any], type | None]:
    """What a function returned, as a sequence, and the container that it came in."""
    return (returned, type(returned)) if type(returned) in (tuple, list) else ((returned,), None)


def call_of(a: Any, b: Any, precision: Any, config: Any) -> Call:
    """The transpose of a quantised weight makes it a layer's, unless that needs a gradient."""
    op = "matmul"
    if type(b) is quantized.TransposedWeight and not (b.requires_grad and torch.is_grad_enabled()):
        op, b = "linear", b.weight
    fields = (a, b), None, (), op, PLAIN, modes.active, None, precision, config, False, None, False
    return tuple.__new__(Call, fields)


def multiply(product: Call) -> Tensor:
    """By itself."""
    return quantized.multiply(product) if product.op == "linear" else routing.multiply(product)


def with_plain_operands(product: Call) -> Call | None:
    """After autocast, and with a quantised weight's blocks. None if there is no such call."""
    if product.precision is not None or product.config is not None:
        routing.check_options(product)
    if product.op == "linear":
        layer = quantized.with_storages(product)
        if layer.tensors[1].header.activations:  # `scaled_mm` takes only a bias
            return None
        product = products.as_the_kernels_see_it(layer).as_matmul()
    if type(product.tensors[0]) not in PLAIN_TYPES or type(product.tensors[1]) not in PLAIN_TYPES:
        return None
    return autocast.cast(product) if torch_internals.is_any_autocast_enabled() else product


def has_a_kernel(call: Call) -> bool:
    """Not in batch-invariant mode: two binaries may contract its steps into different `fma`s."""
    a, b = call.tensors[:2]
    if (call.mode or 0) & modes.INVARIANT or a.dim() < 2 or b.dim() < 2:
        return False
    return routing.has_kernels(a.device) and _has_plain_tensors(call)


def _has_plain_tensors(call: Call) -> bool:
    if is_dynamo_compiling():  # the dispatcher resolves the rest before it calls an operator
        return all([type(x) in PLAIN_TYPES and rules.is_dense(x) for x in call.tensors])  # noqa: C419
    return routing.has_plain_tensors(call)
