"""`torch.autocast`: which tensors it casts, and its cache of weights' casts."""

import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from triton_gemm import modes
from triton_gemm.core.call import SCALED, Call
from triton_gemm.internals import torch_internals


class _Casts(dict[tuple[int, torch.dtype, bool], tuple[Tensor, int, Tensor]]):
    """One region's. It maps (a weight's id, dtype, grad mode) to (the weight, its version, cast).

    The weight is held so that no other tensor gets its id.
    """


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.casts: Callable[[], _Casts | None] = lambda: None  # a weak reference


_thread = _ThreadState()


def cast(call: Call, *, may_be_watched: bool = True) -> Call:
    """With its tensors as `torch.autocast` would cast them. It leaves a stated result dtype alone.

    It leaves a residual alone too, as the addition in eager code would.
    """
    a = call.tensors[0]
    if call.out is not None or call.out_dtype is not None or a.is_meta or call.op == SCALED:
        return call
    kind = "cuda" if a.is_cuda else "cpu" if a.is_cpu else a.device.type  # `device` takes longer
    if not torch.is_autocast_enabled(kind):
        return call
    dtype, tensors = torch.get_autocast_dtype(kind), list(call.tensors)
    has_residual = "residual" in call.epilogue.inputs  # which is the last
    casts = _regions_casts(a) if _may_cache(may_be_watched) else None
    for i in range(len(tensors) - has_residual):
        if (given := tensors[i].dtype) is torch.float32 and casts is not None:
            tensors[i] = _cached(tensors[i], dtype, casts)
        elif given.is_floating_point and given not in (dtype, torch.float64):
            tensors[i] = tensors[i].to(dtype)
    return tuple.__new__(Call, (tuple(tensors), *call[1:]))


def _may_cache(may_be_watched: bool) -> bool:
    """A cast made inside a trace or a transform must not outlive that."""
    if may_be_watched and (torch_internals.is_traced() or torch_internals.is_transforming()):
        return False
    return torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()


def _cached(x: Tensor, dtype: torch.dtype, casts: _Casts) -> Tensor:
    # torch's rule for what is a weight.
    if not (x.requires_grad and x.is_leaf) or torch_internals.is_view(x) or x.is_inference():
        return x.to(dtype)
    key, version = (id(x), dtype, torch.is_grad_enabled()), torch_internals.version_of(x)
    if (found := casts.get(key)) is None or found[1] != version:
        result = x.bfloat16() if dtype is torch.bfloat16 else x.to(dtype)  # `to` is slow to parse
        found = casts[key] = x, version, result
    return found[2]


def _regions_casts(like: Tensor) -> _Casts:
    casts = _thread.casts()
    return _new_casts(like.device) if casts is None else casts


def _new_casts(device: torch.device) -> _Casts:
    """A cache that lasts just as long as torch's own, which Python cannot read.

    torch caches its cast of an empty weight, and that cast's autograd node then owns our cache.
    """
    is_overridden = modes.for_torchs_products().is_overridden
    # No mode must see this product. Nor will a checkpoint, since an addend saves nothing.
    with (
        torch_internals.without_function_modes(),
        torch_internals.without_dispatch_modes(),
        torch.enable_grad(),
        modes.bypassing_the_override() if is_overridden else nullcontext(),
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
