"""A kernel launch as data. The runtime compiles it, runs it or interprets it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch


class Slot(IntEnum):
    """Which of a call's tensors an argument stands for."""

    A = 0
    B = 1
    OUT = 2
    SCRATCH = 3  # bytes that the runtime allocates for each call, and does not clear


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
Argument = int | Multiple | Constant | Pointer | Descriptor | tuple["Argument", ...]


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
    max_registers: int | None = None  # for each thread
