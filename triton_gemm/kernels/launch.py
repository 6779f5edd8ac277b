"""A kernel launch as data. The runtime compiles it, runs it or interprets it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

# An argument names one of the call's tensors, `operand.SCRATCH`, or this.
COUNTERS = "counters"  # int32 zeros, which a kernel must leave as zeros
TRITONS_SHARED_BYTES = 512  # the most that Triton may take, in a launch that has `shared_bytes`


@dataclass(frozen=True)
class Pointer:
    tensor: str
    dtype: torch.dtype
    aligned: bool
    offset: int = 0  # in bytes


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor, made on the host. Its last dimension is the contiguous one."""

    tensor: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    offset: int = 0  # in bytes
    rounds_to_tf32: bool = False  # TMA rounds as it loads, for free; wgmma would truncate
    box: tuple[int, ...] = ()  # what a copy moves, if not `block`; a new one costs no compile


@dataclass(frozen=True)
class Scalar:
    """The bits of a float64, as an int64. A new value costs neither a compile nor a plan."""

    name: str


@dataclass(frozen=True)
class Multiple:
    """A run-time integer of which the compiler knows one factor, and so can widen accesses."""

    value: int
    factor: int


@dataclass(frozen=True)
class Constant:
    """A value that is compiled in."""

    value: object


ABSENT = Constant(None)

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
    # Programmatic dependent launch; the kernel must call `scheduler.wait_for_previous_kernel`.
    # If the kernel has a parameter `pdl`, it is given this value.
    pdl: bool = False
    scratch_bytes: int = 0  # the launches of one product share their scratch
    counters: int = 0  # and their counters
    max_registers: int | None = None  # for each thread
    cluster: int = 1  # this many consecutive programs run at once, and reach each other's memory
    shared_bytes: int = 0  # in all, for a kernel that lays out its own after Triton's

    @property
    def needs_direct_launcher(self) -> bool:
        """Triton's own takes all these from the binary."""
        has_box = any(isinstance(x, Descriptor) and x.box for x in self.arguments.values())
        return has_box or self.cluster > 1 or self.shared_bytes > 0

    def given(self, **arguments: Argument) -> "Launch":
        return replace(self, arguments={**self.arguments, **arguments})


def like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A tuple of `items`, with the field names of `model` if it has any."""
    return type(model)(*items) if hasattr(model, "_fields") else tuple(items)
