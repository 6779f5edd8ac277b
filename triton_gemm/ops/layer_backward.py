"""The fast start of the backward pass of a layer with no gate.

A small layer's step waits for the host. Finding two plans, and making the transposed views that
they are found by, takes as long as launching them. So the forward plan remembers both, behind one
guard. A plan reads only its tensors' addresses, so they then need no views.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from triton_gemm import dispatch
from triton_gemm.core.call import Call
from triton_gemm.core.operand import TensorSpec
from triton_gemm.dispatch import counting, plans
from triton_gemm.dispatch.plans import Plan
from triton_gemm.internals import torch_internals
from triton_gemm.internals.torch_internals import is_deterministic, is_watched
from triton_gemm.ops.reductions import Shape, as_rows

# Layers of one shape share a plan, but some are frozen, and some have an input with no gradient.
_MOST_KNOWN = 8


class _Known(NamedTuple):
    state: tuple[bool, ...]
    matches: Callable[..., bool]
    extents: plans.Extents
    of_input: Plan | None
    of_weight: Plan | None


def repeat(layer: Plan, gradient: Any, x: Any, weight: Any) -> tuple[Any, Any] | None:
    """The gradients of x and the weight, or None if they must be found the long way.

    Each of the two is None if the other needs no gradient.
    """
    if (tensors := _if_unobserved(layer, gradient, x, weight)) is None:
        return None
    now = x is None, weight is None, is_deterministic()
    for known in layer.backward:
        if known.state == now and known.matches(*tensors):
            break
    else:
        return None
    if dispatch.first_freed(tensors, known.extents) is not None:
        return None
    of_input, of_weight = known.of_input, known.of_weight
    found: list[Any] = [None, None]
    try:
        if of_input:
            found[0] = of_input.allocate()
            of_input.run((gradient, weight), found[0])
        if of_weight:
            found[1] = of_weight.allocate()
            of_weight.run((gradient, x), found[1])
    except torch.OutOfMemoryError:  # the long way has a route that needs no scratch
        return None
    return found[0], found[1]


def remember(layer: Plan, gradient: Tensor, x: Any, weight: Any, mode: int, precision: Any) -> None:
    """After the long way, if that multiplied the tensors as they lie, with nothing copied."""
    tensors = _if_unobserved(layer, gradient, x, weight)
    if tensors is None or len(layer.backward) >= _MOST_KNOWN:
        return
    x_shape, weight_shape, _ = shapes(layer)
    lies_by_rows = not (x_shape.by_columns or weight_shape.by_columns)
    if not (lies_by_rows and all(t.dim() == 2 or t.is_contiguous() for t in tensors)):
        return
    call = Call((), mode=mode, out_dtype=gradient.dtype, precision=precision)
    of_input = None if weight is None else plans.find(call._replace(tensors=(gradient, weight)))
    folded = None if x is None else call._replace(tensors=(as_rows(gradient).mT, as_rows(x)))
    of_weight = folded and plans.find(folded)
    found = [plan for plan in (of_input, of_weight) if plan and plan.config]
    if len(found) == len(tensors) - 1 and (guards := torch_internals.guards_for(tensors)):
        state = x is None, weight is None, is_deterministic()
        extents = plans.extents_of(map(TensorSpec.of, tensors))
        layer.backward = (_Known(state, guards[0], extents, of_input, of_weight), *layer.backward)


def shapes(layer: Plan) -> tuple[Shape, Shape, Any]:
    """Of x and the weight. There is no second weight."""
    return Shape(*layer.layouts[0][:2]), Shape(*layer.layouts[1][:2]), None


def _if_unobserved(layer: Plan, gradient: Any, x: Any, weight: Any) -> tuple[Tensor, ...] | None:
    """Those that are not None, unless autograd, a mode or a recording must see their products."""
    if is_watched() or is_grad_enabled() or counting.tallies:
        return None
    if layer.gpu is not None and layer.gpu != torch_internals.current_device():
        return None
    saved = (weight,) if x is None else (x,) if weight is None else (x, weight)
    if not plans.suit_a_guard(tensors := (gradient, *saved)):
        return None
    # A guard does not see that two tensors are one, which would make their product symmetric.
    return None if gradient.data_ptr() in (saved[0].data_ptr(), saved[-1].data_ptr()) else tensors
