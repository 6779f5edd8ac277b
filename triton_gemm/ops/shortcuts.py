"""A call that is just like an earlier one goes straight to that one's plan.

Reading all that a plan's key holds from Python takes as long as the launch does. Dynamo's guard
compares the same in one C++ call: type, dispatch keys, dtype, device, sizes and strides.
"""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from triton_gemm import dispatch, modes
from triton_gemm.core import rules
from triton_gemm.core.operand import VECTOR_BYTES
from triton_gemm.fusion import Fusion
from triton_gemm.internals import torch_internals
from triton_gemm.kernels.config import Config
from triton_gemm.ops import observer
from triton_gemm.ops.library import PLAIN_TYPES, is_plain

_MAX_KEYS = 4096
_MAX_ALIKE = 8  # with the same sizes and options; each one that does not match takes time


class _Shortcut(NamedTuple):
    matches: Callable[..., bool]  # takes the tensors
    plan: weakref.ref[dispatch.Plan]  # a plan that `dispatch` drops takes its shortcut with it


_shortcuts: dict[Hashable, tuple[_Shortcut, ...]] = {}


@torch_internals.never_compiled
def multiply(
    op: str,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None,
    precision: str | None,
    config: Config | str | None,
    fusion: Fusion | None,
    mode: int,
) -> Tensor | None:
    """`dispatch.multiply` where nothing is watching, or None if the call must go the long way.

    It takes plain aligned tensors that need no gradient, and no term but an unscaled addend.
    """
    if type(a) not in PLAIN_TYPES or type(b) not in PLAIN_TYPES or observer.tallies:
        return None
    tracks = is_grad_enabled()
    if tracks and (a.requires_grad or b.requires_grad):
        return None
    tensors: tuple[Tensor, ...] = (a, b)
    activation = added = None
    try:
        starts, left, right = a.data_ptr() | b.data_ptr(), a.shape, b.shape
        if fusion is not None:
            addend, residual, up, _, activation, alpha, beta = fusion[:7]
            unscaled = alpha == beta == 1 and type(alpha * beta) is not complex
            if not (unscaled and residual is up is None):
                return None
            if addend is not None:
                if type(addend) not in PLAIN_TYPES or (tracks and addend.requires_grad):
                    return None
                tensors, added, starts = (a, b, addend), addend.shape, starts | addend.data_ptr()
    except RuntimeError:  # no address or no sizes, on which the guard might end the process
        return None
    if starts % VECTOR_BYTES:
        return None
    if precision is None and a.dtype is torch.float32:
        precision = modes.default_precision()

    deterministic = torch_internals.is_deterministic()
    key = (op, left, right, added, activation, out_dtype, precision, config, mode, deterministic)
    for matches, reference in _shortcuts.get(key, ()):
        if matches(*tensors) and (plan := reference()):
            if plan.gpu is not None and plan.gpu != torch_internals.current_device():
                return None
            rules.check_memory(op, tensors, plan.extents)
            out = plan.allocate()
            try:
                plan.run(a, b, out, fusion)
            except torch.OutOfMemoryError:  # the long way knows a route without scratch
                return None
            return out
    if not all(map(is_plain, tensors)):
        return None
    remember = partial(_remember, key, tensors)
    return dispatch.multiply(op, a, b, None, out_dtype, precision, config, fusion, mode, remember)


def _remember(key: Hashable, tensors: tuple[Tensor, ...], plan: dispatch.Plan) -> None:
    alike = [shortcut for shortcut in _shortcuts.get(key, ()) if shortcut.plan()]
    distinct = len(set(map(id, tensors))) == len(tensors)  # the guard matches no others
    if torch_internals.TensorGuards is None or not distinct or len(alike) >= _MAX_ALIKE:
        return
    guard = torch_internals.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(x.shape) for x in tensors],
        dynamic_dims_strides=[list(x.stride()) for x in tensors],
    )
    if key not in _shortcuts and len(_shortcuts) >= _MAX_KEYS:
        _shortcuts.clear()
    _shortcuts[key] = (*alike, _Shortcut(guard.check, weakref.ref(plan)))
