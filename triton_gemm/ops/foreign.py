"""The tensor subclasses and exporters that know only torch's own products, and so get those."""

import sys

import torch

from triton_gemm import modes
from triton_gemm.core import fallback
from triton_gemm.core.call import GROUPED, SCALED, Call
from triton_gemm.core.problem import WITH_PRECISION
from triton_gemm.dispatch.plans import PLAIN_TYPES
from triton_gemm.internals import torch_internals
from triton_gemm.ops import autocast

# Those with a `__torch_dispatch__` of their own that takes our operators.
_TAKE_OUR_OPERATORS = {
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.functional_tensor.FunctionalTensor",
    "torch.distributed._functional_collectives.AsyncCollectiveTensor",
    "torch.distributed.tensor.DTensor",
    "torch.distributed.tensor._api.DTensor",
}


def materialised(call: Call) -> Call:
    """With the values of each tensor that only stands for them, such as a quantised `weight.T`."""
    return call.map(lambda x: x.clone() if _stands_for_its_clone(type(x)) else x)


@torch_internals.run_while_tracing  # torch 2.11 cannot trace `hasattr` on DTensor's class
def _stands_for_its_clone(subclass: type[torch.Tensor]) -> bool:
    return hasattr(subclass, "stands_for_its_clone")


def why_left_to_torch(call: Call) -> str | None:
    """Why the product must be left to torch's operators, or None.

    Those would ignore batch invariance, a config, and a precision that is not torch's own. A
    subclass then gets our operator all the same, to pass on or to refuse.
    """
    if is_exporting_to_onnx():
        return "ONNX has no operator of ours"
    for tensor in call.all_tensors:
        if type(tensor) not in PLAIN_TYPES and _has_its_own_products(type(tensor)):
            mode = modes.active if call.mode is None else call.mode
            precision = call.precision if tensor.dtype in WITH_PRECISION else None
            if call.config is not None or mode & modes.INVARIANT:
                return None
            if precision is not None and precision != modes.default_precision():
                return None
            return f"the tensor subclass {type(tensor).__name__} has products of its own"
    return None


def multiply(call: Call, *, casts: bool = True) -> torch.Tensor:
    """By torch's operators. With `casts`, autocast has yet to see the call."""
    if call.op == GROUPED and (is_exporting_to_onnx() or torch_internals.is_jit_tracing()):
        # Such a trace would hold today's offsets.
        raise NotImplementedError(f"{GROUPED} cannot be traced as torch's operators, as ONNX needs")
    if casts and call.out is None and call.out_dtype is None and call.op not in (GROUPED, SCALED):
        return fallback.eager(call)  # under torch's own autocast and checks
    return fallback.multiply(autocast.cast(call) if casts else call)


@torch_internals.run_while_tracing
def _has_its_own_products(subclass: type[torch.Tensor]) -> bool:
    if f"{subclass.__module__}.{subclass.__name__}" in _TAKE_OUR_OPERATORS:
        return False
    overrides = (
        vars(base).get(name)
        for base in subclass.__mro__[: subclass.__mro__.index(torch.Tensor)]
        for name in ("__torch_dispatch__", "__torch_function__")
    )
    return any(x not in (None, torch_internals.no_torch_function) for x in overrides)


@torch_internals.run_while_tracing
def is_exporting_to_onnx() -> bool:
    """The module is slow to import, and another thread may be halfway through that."""
    is_exporting = getattr(sys.modules.get("torch.onnx"), "is_in_onnx_export", None)
    return bool(is_exporting and is_exporting())
