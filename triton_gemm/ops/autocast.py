"""`torch.autocast`: which tensors it casts, and its cache of weights' casts."""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_gemm.core.call import SCALED, Call
from triton_gemm.internals import torch_internals


class _Cast(NamedTuple):
    weight: Tensor  # held, so that no other tensor gets its id
    version: int
    result: Tensor


class _Casts(dict[tuple[int, torch.dtype, bool], _Cast]):
    """One region's, by the weight's id, the dtype and the grad mode."""


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.casts: Callable[[], _Casts | None] = lambda: None  # a weak reference


_thread = _ThreadState()


def cast(call: Call) -> Call:
    """With its tensors as `torch.autocast` would cast them. It leaves a stated result dtype alone.

    It leaves a residual alone too, as the addition in eager code would.
    """
    a = call.tensors[0]
    if call.out is not None or call.out_dtype is not None or a.is_meta or call.op == SCALED:
        return call
    kind = "cuda" if a.is_cuda else a.device.type
    if not torch.is_autocast_enabled(kind):
        return call
    dtype, named = torch.get_autocast_dtype(kind), zip(call.names, call.tensors, strict=False)
    tensors = [x if name == "residual" else _cast(x, dtype) for name, x in named]
    return Call(tuple(tensors), *call[1:])


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point():
        return tensor
    if torch_internals.is_traced() or not _is_cached(tensor):
        return tensor.to(dtype)
    if (casts := _thread.casts()) is None:
        casts = _new_casts(tensor.device)
    key = id(tensor), dtype, torch.is_grad_enabled()
    version = torch_internals.version_of(tensor)
    if (found := casts.get(key)) is None or found.version != version:
        found = casts[key] = _Cast(tensor, version, tensor.to(dtype))
    return found.result


def _is_cached(tensor: Tensor) -> bool:
    """torch's rule for what is a weight. A cast made inside a transform must not outlive that."""
    return (
        tensor.requires_grad
        and tensor.is_leaf
        and tensor.dtype is torch.float32
        and torch.is_autocast_cache_enabled()
        and not (torch_internals.is_view(tensor) or tensor.is_inference())
        and not (torch.is_inference_mode_enabled() or torch_internals.is_transforming())
    )


def _new_casts(device: torch.device) -> _Casts:
    """A cache that lasts just as long as torch's own, which Python cannot read.

    torch caches its cast of an empty weight, and that cast's autograd node then owns our cache.
    """
    # No mode must see this product. Nor will a checkpoint, since an addend saves nothing.
    with (
        torch_internals.without_function_modes(),
        torch_internals.without_dispatch_modes(),
        torch.enable_grad(),
    ):
        empty = torch.empty(0, 0, dtype=torch.float32, device=device)
        product: Any = torch.addmm(
            torch.empty_like(empty, requires_grad=True), empty, empty
        ).grad_fn
    cast_node, _ = product.next_functions[0]
    casts = _Casts()
    cast_node.metadata["casts"] = casts
    _thread.casts = weakref.ref(casts)
    return casts
