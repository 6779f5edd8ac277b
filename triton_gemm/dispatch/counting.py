"""Counts the products that a process runs while a recording is open."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from triton_gemm import modes
from triton_gemm.core import rules
from triton_gemm.core.call import Call
from triton_gemm.core.operand import VECTOR_BYTES, TensorSpec
from triton_gemm.epilogues import program
from triton_gemm.internals import torch_internals


class Product(NamedTuple):
    call: Call  # of `TensorSpec`s, since lowering is slow and can wait until the recording ends
    is_torchs: bool


Seen = Product | str  # a string names a kind of product that the kernels do not take


class Tally:
    def __init__(self) -> None:
        self.blocks = 0
        # Each thread counts apart. A lock would do too, but a forked child could inherit it held.
        self._counts: Counter[tuple[int, Seen]] = Counter()

    def add(self, seen: Seen) -> None:
        self._counts[threading.get_ident(), seen] += 1

    def counts(self) -> Counter[Seen]:
        total: Counter[Seen] = Counter()
        for (_, seen), count in dict(self._counts).items():
            total[seen] += count
        return total


class _ThreadState(threading.local):
    paused = False


tallies: dict[Hashable, Tally] = {}  # replaced, never changed: other threads are reading it
thread = _ThreadState()
_lock = threading.Lock()


@contextmanager
def tallying(name: Hashable) -> Iterator[Tally]:
    """Count every thread's products. Blocks of one name that overlap share a tally."""
    global tallies
    with _lock:
        tally = tallies.get(name) or Tally()
        tally.blocks += 1
        tallies = tallies | {name: tally}
    try:
        yield tally
    finally:
        with _lock:
            tally.blocks -= 1
            tallies = {key: other for key, other in tallies.items() if other.blocks}


@contextmanager
def paused() -> Iterator[None]:
    """Count nothing more in this thread."""
    before, thread.paused = thread.paused, True
    try:
        yield
    finally:
        thread.paused = before


@contextmanager
def counted(call: Call, kind: str | None = None, *, is_torchs: bool = False) -> Iterator[None]:
    """Count the block as one product, however many it is made of, unless it raises."""
    # A compiler traces with fake tensors and benchmarks with real ones. Neither is the program.
    is_fake = isinstance(call.tensors[0], torch_internals.FakeTensor)
    seen = None
    if tallies and not (thread.paused or is_fake or torch_internals.compilers_context()):
        with torch_internals.without_function_modes():
            seen = kind or _describe(call, is_torchs)
    with paused():
        yield
    if seen is not None:
        for tally in tallies.values():
            tally.add(seen)


def _describe(call: Call, is_torchs: bool) -> Seen:
    """With no more than a shapes file holds, so that calls which it cannot tell apart are equal.

    A scalar matters only by whether it is 1, and a beta by whether it is 0 too.
    """
    if not all(map(rules.is_dense, call.all_tensors)):
        return "sparse or nested tensors"
    if program.is_traced(call.epilogue):
        return "tg.fuse"
    if call.epilogue.owner:
        return call.epilogue.owner
    if not rules.suits_the_kernels(call):
        return str(call.tensors[0].dtype)
    described = call.map(_spec)._replace(
        out=None if call.out is None else _spec(call.out),
        scalars=tuple(0.0 if i and x == 0 else 1.0 + (x != 1) for i, x in enumerate(call.scalars)),
        mode=(call.mode or 0) & modes.INVARIANT,
        precision=modes.allowed_precision(call.precision),
        config=None,
        aliased=_start_together(*call.tensors[:2]),
    )
    return Product(described, is_torchs)


def _start_together(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A meta tensor has no address to compare."""
    is_shared = a.untyped_storage() is b.untyped_storage()
    return is_shared and bool(a.storage_offset() == b.storage_offset())


def _spec(tensor: torch.Tensor) -> TensorSpec:
    """The tensor as it would be on a GPU, whose allocations are all aligned."""
    if tensor.is_cuda:
        return TensorSpec.of(tensor)
    aligned = int(tensor.storage_offset()) * tensor.itemsize % VECTOR_BYTES == 0
    return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, aligned, tensor.is_conj())
