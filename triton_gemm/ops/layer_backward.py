"""The fast start of a plain layer's backward pass.

A small layer's step waits for the host. Finding two plans, and making the transposed views that
they are found by, takes as long as launching them. So the forward plan remembers both, behind one
guard. A plan reads only its tensors' addresses, so they then need no views.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_gemm import dispatch
from triton_gemm.core.call import Call
from triton_gemm.dispatch import counting, plans
from triton_gemm.dispatch.plans import Plan
from triton_gemm.internals import torch_internals
from triton_gemm.ops.reductions import Shape, as_rows


class _Known(NamedTuple):
    state: tuple[bool, ...]
    matches: Callable[..., bool]
    settings: tuple[Any, ...]  # a `Call`'s fields after its tensors
    of_input: Plan | None
    of_weight: Plan | None


def repeat(layer: Plan, gradient: Any, x: Any, weight: Any) -> tuple[Any, Any] | None:
    """The gradients of x and the weight, or None if they must be found the long way.

    Each of the two is None if the other needs no gradient.
    """
    if not (tensors := _if_unobserved(gradient, x, weight)) or not (known := layer.backward):
        return None
    state, matches, settings, of_input, of_weight = known
    if state != _state(x, weight) or not matches(*tensors):
        return None
    return (
        of_input and dispatch.multiply(_new(Call, ((gradient, weight), *settings)), of_input),
        of_weight and dispatch.multiply(_new(Call, ((gradient, x), *settings)), of_weight),
    )


def remember(layer: Plan, gradient: Tensor, x: Any, weight: Any, mode: int, precision: Any) -> None:
    """After the long way, if that multiplied the tensors as they lie, with nothing copied."""
    if not (tensors := _if_unobserved(gradient, x, weight)) or layer.backward:
        return
    x_shape, weight_shape, _ = shapes(layer)
    lies_by_rows = not (x_shape.by_columns or weight_shape.by_columns)
    if not (lies_by_rows and all(t.is_contiguous() for t in tensors)):
        return
    if gradient.dtype != layer.problem.a.dtype:
        return
    call = Call((), mode=mode, out_dtype=gradient.dtype, precision=precision)
    of_input = None if weight is None else plans.find(call._replace(tensors=(gradient, weight)))
    folded = None if x is None else call._replace(tensors=(as_rows(gradient).mT, as_rows(x)))
    of_weight = folded and plans.find(folded)
    found = [plan for plan in (of_input, of_weight) if plan and plan.config]
    if len(found) == len(tensors) - 1 and (guards := torch_internals.guards_for(tensors)):
        layer.backward = _Known(_state(x, weight), guards[0], call[1:], of_input, of_weight)


def shapes(layer: Plan) -> tuple[Shape, Shape, Any]:
    """Of x and the weight. A plain layer has no second weight."""
    return Shape(*layer.layouts[0][:2]), Shape(*layer.layouts[1][:2]), None


def _if_unobserved(gradient: Any, x: Any, weight: Any) -> tuple[Tensor, ...] | None:
    """Those that are not None, unless autograd, a mode or a recording must see their products."""
    if torch_internals.is_watched() or torch.is_grad_enabled() or counting.tallies:
        return None
    saved = (weight,) if x is None else (x,) if weight is None else (x, weight)
    return tensors if plans.suit_a_guard(tensors := (gradient, *saved)) else None


def _state(x: Any, weight: Any) -> tuple[bool, ...]:
    return x is None, weight is None, torch_internals.is_deterministic()


_new = tuple.__new__  # `Call(...)` runs Python
