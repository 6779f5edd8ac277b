"""The tensor subclasses and exporters that know only torch's own products, and so get those."""

import sys
from collections.abc import Iterable

import torch

from triton_gemm import modes
from triton_gemm.internals import torch_internals
from triton_gemm.ops import library

# Those with a `__torch_dispatch__` of their own that takes our operators.
_ACQUAINTED = {
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.functional_tensor.FunctionalTensor",
    "torch.distributed._functional_collectives.AsyncCollectiveTensor",
    "torch.distributed.tensor.DTensor",
    "torch.distributed.tensor._api.DTensor",
}


def why_left_to_torch(
    tensors: Iterable[torch.Tensor], mode: int | None, config: object, precision: str | None = None
) -> str | None:
    """Why a product of these must be left to torch's operators, or None.

    Those would ignore batch invariance, a config, and a precision that is not torch's own. A
    subclass then gets our operator all the same, to pass on or to refuse.
    """
    if is_exporting_to_onnx():
        return "ONNX has no operator of ours"
    for tensor in tensors:
        if type(tensor) not in library.PLAIN_TYPES and _has_its_own_products(type(tensor)):
            if config is not None or library.settled_mode(mode) & modes.INVARIANT:
                return None
            if (
                precision
                and tensor.dtype == torch.float32
                and precision != modes.default_precision()
            ):
                return None
            return f"the tensor subclass {type(tensor).__name__} has products of its own"
    return None


@torch_internals.run_while_tracing
def _has_its_own_products(subclass: type[torch.Tensor]) -> bool:
    if f"{subclass.__module__}.{subclass.__name__}" in _ACQUAINTED:
        return False
    overrides = (
        vars(base).get(name)
        for base in subclass.__mro__[: subclass.__mro__.index(torch.Tensor)]
        for name in ("__torch_dispatch__", "__torch_function__")
    )
    return any(x not in (None, torch_internals.no_torch_function) for x in overrides)


@torch_internals.run_while_tracing
def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
