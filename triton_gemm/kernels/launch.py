"""A kernel launch as data. The runtime compiles it, runs it or interprets it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import torch


class Slot(IntEnum):
    """What a call supplies. Those from `ADDEND` on come with a `Fusion`."""

    A = 0
    B = 1
    OUT = 2
    SCRATCH = 3  # bytes that the runtime allocates for each call, and does not clear
    COUNTERS = 4  # int32 zeros, which a kernel must leave as zeros
    STREAM = 5
    ADDEND = 6
    RESIDUAL = 7
    UP = 8
    UP_ADDEND = 9
    KEPT = 10
    KEPT_UP = 11
    ALPHA = 12
    BETA = 13
    SCALE_A = 14
    SCALE_B = 15
    OFFSETS = 16


@dataclass(frozen=True)
class Pointer:
    slot: Slot
    dtype: torch.dtype
    aligned: bool
    offset: int = 0  # in bytes


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor, made on the host. Its last dimension is the contiguous one."""

    slot: Slot
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    offset: int = 0  # in bytes
    rounds_to_tf32: bool = False  # as it loads, at no cost; wgmma alone would truncate


@dataclass(frozen=True)
class Scalar:
    """The bits of a float64, as an int64. A new value costs neither a compile nor a plan."""

    slot: Slot


@dataclass(frozen=True)
class Multiple:
    """A run-time integer of which the compiler knows one factor, and so can widen accesses."""

    value: int
    factor: int


@dataclass(frozen=True)
class Constant:
    """A value that is compiled in."""

    value: object


# Nothing is assumed of a bare int, so a new value never costs a compile.
# A tuple holds no descriptor.
Argument = int | Multiple | Constant | Scalar | Pointer | Descriptor | tuple["Argument", ...]


@dataclass(frozen=True)
class Launch:
    kernel: Any  # a @triton.jit or @gluon.jit function
    programs: int
    arguments: Mapping[str, Argument]
    num_warps: int
    num_stages: int
    # Programmatic dependent launch; the kernel must call `schedule.await_previous_kernel`.
    starts_early: bool = False
    scratch_bytes: int = 0  # the launches of one product share their scratch
    counters: int = 0  # and their counters
    max_registers: int | None = None  # for each thread

    def given(self, **arguments: Argument) -> "Launch":
        return replace(self, arguments={**self.arguments, **arguments})

    def redirected(self, change: Callable[[Any], Argument]) -> "Launch":
        """With `change` of each `Pointer` and `Descriptor`."""
        arguments = {name: _changed(x, change) for name, x in self.arguments.items()}
        return replace(self, arguments=arguments)


def _changed(argument: Argument, change: Callable[[Any], Argument]) -> Argument:
    if isinstance(argument, tuple):
        return like(argument, [_changed(item, change) for item in argument])
    return change(argument) if isinstance(argument, (Pointer, Descriptor)) else argument


def like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A tuple of `items`, with the field names of `model` if it has any."""
    return type(model)(*items) if hasattr(model, "_fields") else tuple(items)
