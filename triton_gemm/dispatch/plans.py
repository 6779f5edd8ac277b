"""The plan cache. It finds a plan by a call's settings and sizes, and then by its tensors' layouts.

Reading the layouts from Python takes as long as the launch does. So a plan that is used again gets
one of Dynamo's guards, which compares type, dispatch keys, dtype, device and strides in C++.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from triton_gemm.core.call import FIRST_SETTING, Call
from triton_gemm.core.device import Device
from triton_gemm.core.operand import VECTOR_BYTES, TensorSpec
from triton_gemm.core.problem import WITH_PRECISION, Problem
from triton_gemm.internals import torch_internals
from triton_gemm.internals.torch_internals import is_deterministic
from triton_gemm.kernels.config import Config
from triton_gemm.modes import default_precision
from triton_gemm.runtime import Runner

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

Extents = tuple[tuple[int, int, int], ...]  # of each tensor: its place, element's bytes and span's

MAX_KEYS = 4096
# For one key, and for one plan. Each that does not match takes time.
_MAX_PLANS, _MAX_GUARDS = 32, 8


@dataclass(slots=True, eq=False)
class Plan:
    """How to run every call with one key and one set of layouts. It holds no tensors."""

    problem: Problem
    device: Device
    gpu: int | None  # that must be the current one, if there are several
    shape: tuple[int, ...]  # of the result
    names: tuple[str, ...]  # of the call's tensors and scalars
    layouts: tuple[Any, ...]
    extents: Extents
    allocate: Callable[[], torch.Tensor]
    run: Runner
    config: Config | None  # None if no kernel builds, and torch computes the product
    guards: tuple[Callable[..., bool], ...] = ()
    backward: tuple[Any, ...] = ()  # a layer's, as `ops.layer_backward` finds their plans


lock = threading.RLock()  # for changes; a lookup takes none
_plans: dict[Hashable, tuple[Plan, ...]] = {}
listeners: list[Callable[[], object]] = []  # called when plans may have gone stale


@torch_internals.never_compiled
def find(call: Call) -> Plan | None:
    """By the guards. It takes any call: finding a plan proves that its tensors are plain."""
    tensors = call.tensors if call.out is None else (*call.tensors, call.out)
    if suit_a_guard(tensors):
        for plan in _plans.get(key_of(call), ()):
            for matches in plan.guards:
                if matches(*tensors):
                    return plan
    return None


def suit_a_guard(tensors: tuple[Any, ...]) -> bool:
    """A guard ignores alignment, and would end the process on a tensor with no sizes or address."""
    try:
        for x in tensors:
            if type(x) not in PLAIN_TYPES or x.is_nested or x.data_ptr() % VECTOR_BYTES:
                return False
    except RuntimeError:
        return False
    return True


def find_by_layout(call: Call) -> Plan | None:
    """For a call on plain tensors that no guard matched."""
    tensors = call.all_tensors
    wanted = tuple(map(layout_of, tensors))
    for plan in _plans.get(key_of(call), ()):
        if plan.layouts == wanted:
            if len(plan.guards) < _MAX_GUARDS and all(layout[-1] for layout in wanted):
                plan.guards = torch_internals.guards_for(tensors) + plan.guards
            return plan
    return None


def layout_of(x: torch.Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.data_ptr() % VECTOR_BYTES == 0


def extents_of(specs: Iterable[TensorSpec]) -> Extents:
    return tuple((place, x.dtype.itemsize, x.span_bytes) for place, x in enumerate(specs))


def key_of(call: Call) -> Hashable:
    """Sizes are slow to read and hash, so it leaves most of them to the layouts."""
    a, b = call.tensors[0], call.tensors[1]
    return (
        call[FIRST_SETTING:], a.shape, b.numel(), call.out is None, is_deterministic(),
        a.data_ptr() == b.data_ptr(),  # a symmetric product's plan reads only one of them
        a.dtype in WITH_PRECISION and (call.precision or default_precision()),
        call.scalars and tuple([(type(x), x == 0, x == 1) for x in call.scalars]),
    )  # fmt: skip


def add(call: Call, plan: Plan) -> None:
    key = key_of(call)
    with lock:
        if key not in _plans and len(_plans) >= MAX_KEYS:
            del _plans[next(iter(_plans))]  # the oldest: a hit then needs no bookkeeping
        _plans[key] = (plan, *_plans.get(key, ()))[:_MAX_PLANS]


def drop(is_stale: Callable[[Plan], bool] = lambda plan: True) -> None:
    with lock:
        dropped_or_not = list(held())
        for key, alike in list(_plans.items()):
            _plans[key] = tuple(plan for plan in alike if not is_stale(plan))
            if not _plans[key]:
                del _plans[key]
        for plan in dropped_or_not:
            plan.backward = ()
        for listener in listeners:
            listener()


def held() -> Iterator[Plan]:
    return (plan for alike in list(_plans.values()) for plan in alike)
