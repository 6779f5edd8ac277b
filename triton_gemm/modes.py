"""The process-wide switches that change how a call is planned."""

import itertools
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from triton_gemm.internals import torch_internals

AUTOTUNE, INVARIANT = 1, 2
FORWARD = 4  # only in a compiled graph's calls: they were traced in forward mode

# A bit for each mode that is on. It is a plain int, so that Dynamo guards on it.
active = 0

# Counts, not saved values: blocks in different threads may end in any order.
_open_blocks: Counter[int] = Counter()
_lock = threading.Lock()

_listeners: list[Callable[[], object]] = []


class Settings(NamedTuple):
    """All that this module knows of how torch's own products are to run."""

    is_overridden: bool = False  # by `tg.enable()`
    precision: str | None = None  # that was given to it
    mode: int = 0

    @property
    def number(self) -> int:
        """Equal for equal settings, and 0 if the products are not overridden."""
        return self.is_overridden and _numbers.setdefault(self, next(_unused_numbers))


class _ThreadState(threading.local):
    bypasses = 0


thread = _ThreadState()
_bypasses = 0  # of all the threads
_override = Settings()
_numbers: dict[Settings, int] = {}
_unused_numbers = itertools.count(1)


@contextmanager
def autotune() -> Iterator[None]:
    """Tune each new shape at first sight and save the winner, in every thread of the process.

    One record serves all M up to the same power of two. Nothing is tuned during CUDA-graph
    capture or under `torch.use_deterministic_algorithms`.
    """
    with _switched_on(AUTOTUNE):
        yield


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Make each row of a result the same, bit for bit, whatever else is in the batch.

    Its bits depend on neither the number of rows, its position, the other rows nor the tuning.
    This holds in every thread of the process.
    """
    with _switched_on(INVARIANT):
        yield


@contextmanager
def _switched_on(mode: int) -> Iterator[None]:
    _count(mode, 1)
    try:
        yield
    finally:
        _count(mode, -1)


def _count(mode: int, change: int) -> None:
    global active
    with _lock:
        _open_blocks[mode] += change
        active = sum(bit for bit, blocks in _open_blocks.items() if blocks)
        _announce()


def set_override(is_on: bool, precision: str | None) -> None:
    global _override
    with _lock:
        _override = Settings(is_on, precision)
        _announce()


def for_torchs_products() -> Settings:
    return _override._replace(mode=active)


@contextmanager
def bypassing_the_override() -> Iterator[None]:
    """In this thread torch runs its own kernels, by which the tuner checks and times ours."""
    try:
        _count_bypasses(1)
        yield
    finally:
        _count_bypasses(-1)


def _count_bypasses(change: int) -> None:
    global _bypasses
    with _lock:
        thread.bypasses += change
        _bypasses += change
        _announce()


def is_any_thread_bypassing() -> bool:
    return _bypasses > 0


def listen(listener: Callable[[], object]) -> None:
    """It is called now, and after any change, by the thread that made it."""
    with _lock:
        _listeners.append(listener)
        listener()


def _announce() -> None:
    for listener in _listeners:
        listener()


def autotuning(mode: int) -> bool:
    asked = bool(mode & AUTOTUNE) or os.environ.get("TRITON_GEMM_AUTOTUNE") == "1"
    return asked and not torch.are_deterministic_algorithms_enabled()


def allowed_precision(precision: str | None) -> str:
    """`NVIDIA_TF32_OVERRIDE=0` forbids TF32 whatever a program asks for, as it does in cuBLAS."""
    precision = precision or default_precision()
    forbidden = precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0"
    return "fp32" if forbidden else precision


def default_precision() -> str:
    """What `precision=None` means now. Reading the older `allow_tf32` flag can raise."""
    setting = torch_internals.fp32_precision("cuda", "matmul")
    return setting if setting in ("ieee", "tf32") else "fp32"
