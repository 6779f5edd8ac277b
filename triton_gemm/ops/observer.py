"""Counts the products that a process runs, torch's and ours, while a recording is open.

A `TorchDispatchMode` would see one thread only, and would change what `torch.compile` does.
So torch's products get a kernel for `BackendSelect`, a dispatch key that every thread has. It
comes after autograd, autocast, vmap and tensor subclasses, so it sees what the hardware gets.
"""

import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from triton_gemm import modes
from triton_gemm.core import rules
from triton_gemm.core.lowering import lower
from triton_gemm.core.operand import VECTOR_BYTES, TensorSpec
from triton_gemm.core.problem import Problem
from triton_gemm.fusion import Fusion
from triton_gemm.internals import torch_internals

# Every other product, such as matmul, linear, einsum or addbmm, is made of these.
_PRODUCTS = ("mm", "bmm", "mv", "dot")
_UPDATES = ("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_", "addmv", "addmv_")
_SPECIAL = ("_int_mm", "_scaled_mm", "_grouped_mm", "_scaled_mm_v2", "_scaled_grouped_mm")
_KEY = "BackendSelect"


class Call(NamedTuple):
    """A product's arguments. Lowering is slow, so it waits until the recording ends."""

    a: TensorSpec
    b: TensorSpec
    out: TensorSpec | None
    out_dtype: torch.dtype
    precision: str
    fusion: Fusion | None

    def problem(self) -> Problem:
        shape = rules.result_shape("matmul", self.a.shape, self.b.shape)
        if self.fusion and (offsets := self.fusion.offsets):
            shape = shape[1:] if len(shape) == 3 else (*offsets.shape, *shape)
        out = self.out
        if out is None or out.shape != shape:
            out = TensorSpec.contiguous(shape, self.out_dtype)
        return lower(self.a, self.b, out, self.precision, self.fusion)


Seen = Call | str  # a string names a kind of product that the kernels do not take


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
_tallies_lock = threading.Lock()
_thread = _ThreadState()
_libraries: list[torch.library.Library] = []  # one, while torch's products are intercepted
_callers: set[int] = set()  # the threads that have run an intercepted product
# torch frees a kernel that is removed, even while another thread is on its way into it.
_recent_kernels: deque[object] = deque(maxlen=4096)


@contextmanager
def observing(name: Hashable) -> Iterator[Tally]:
    """Count every thread's products. Blocks of one name that overlap share a tally."""
    global tallies
    with _tallies_lock:
        if not _libraries:
            _libraries.append(torch.compiler.disable(_intercept_torch)())
        tally = tallies.get(name) or Tally()
        tally.blocks += 1
        tallies = tallies | {name: tally}
    try:
        yield tally
    finally:
        with _tallies_lock:
            tally.blocks -= 1
            tallies = {key: other for key, other in tallies.items() if other.blocks}
        _release_torch()


@contextmanager
def paused() -> Iterator[None]:
    """Count nothing more in this thread."""
    before, _thread.paused = _thread.paused, True
    try:
        yield
    finally:
        _thread.paused = before


@contextmanager
def counting(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    precision: str | None,
    fusion: Fusion | None = None,
    *,
    foreign: str | None = None,
) -> Iterator[None]:
    """Count the block as one product, however many it is made of, unless it raises."""
    # A compiler traces with fake tensors and benchmarks with real ones. Neither is the program.
    if (
        not tallies
        or _thread.paused
        or isinstance(a, torch_internals.FakeTensor)
        or torch_internals.compilers_context()
    ):
        yield
        return
    with torch_internals.without_function_modes():
        seen = foreign or _describe(a, b, out, out_dtype, precision, fusion)
    with paused():
        yield
    for tally in tallies.values():
        tally.add(seen)


def _describe(
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    precision: str | None,
    fusion: Fusion | None,
) -> Seen:
    if not all(rules.is_dense(tensor) for tensor in (a, b, out) if tensor is not None):
        return "sparse or nested tensors"
    if not rules.suits_the_kernels(a.dtype, out_dtype, fusion):
        return str(a.dtype)
    if fusion is not None:
        fusion = fusion.map_all(_spec)._replace(alpha=1.0, beta=float(fusion.beta != 0), kept=())
        if fusion.residual is not None:
            out_dtype = torch.promote_types(a.dtype, fusion.residual.dtype)
    return Call(
        _spec(a),
        _spec(b),
        None if out is None else _spec(out),
        out_dtype or a.dtype,
        modes.allowed_precision(precision or modes.default_precision()),
        fusion,
    )


def _spec(tensor: torch.Tensor) -> TensorSpec:
    """The tensor as it would be on a GPU, whose allocations are all aligned."""
    if tensor.is_cuda:
        return TensorSpec.of(tensor)
    aligned = int(tensor.storage_offset()) * tensor.itemsize % VECTOR_BYTES == 0
    return TensorSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype, aligned)


def _intercept_torch() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in (*_PRODUCTS, *_UPDATES, *_SPECIAL):
        packet = getattr(torch.ops.aten, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            library.impl(op, _kernel(name, op), _KEY, with_keyset=True)
            _recent_kernels.append(torch.library.get_kernel(op, _KEY))
    return library


def _release_torch() -> None:
    """Remove the kernels, once nothing is recording and no other thread that used them is alive.

    A call that is in flight would fail. Until then, they pass calls through and try again.
    """
    if _tallies_lock.acquire(blocking=False):
        try:
            others = sys._current_frames().keys() - {threading.get_ident()}
            if _libraries and not tallies and _callers.isdisjoint(others):
                torch_internals.remove_kernels(_libraries.pop())
        finally:
            _tallies_lock.release()


def _kernel(name: str, op: Any) -> Callable[..., torch.Tensor]:
    later_keys = torch_internals.keys_after(torch.DispatchKey.BackendSelect)

    @torch.compiler.disable  # or Dynamo would trace this frame when it runs inside a compiled one
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        _callers.add(threading.get_ident())
        if not tallies:
            _release_torch()
        a, b, *rest = args[1:] if name in _UPDATES else args
        out = args[0] if name.endswith("_") else kwargs.get("out")
        out_dtype, fusion, foreign = rest[0] if rest else None, None, None
        if name in _SPECIAL:
            names = torch_internals.argument_names(op)
            try:
                out_dtype, fusion = _as_ours(name, a, b, dict(zip(names, args, strict=False)))
            except RuntimeError:
                foreign = f"torch.{name}"
        with counting(a, b, out, out_dtype, None, fusion, foreign=foreign):
            return op.redispatch(keys & later_keys, *args, **kwargs)

    return kernel


def _as_ours(
    name: str, a: torch.Tensor, b: torch.Tensor, given: dict[str, Any]
) -> tuple[torch.dtype | None, Fusion | None]:
    """The `out_dtype` and `Fusion` that mean the same. Raises `RuntimeError` if none do."""
    out_dtype, fusion = given.get("out_dtype"), None
    if name == "_int_mm":
        out_dtype = torch.int32
    elif name == "_scaled_mm":
        scales, fast = (given["scale_a"], given["scale_b"]), given.get("use_fast_accum", False)
        fusion = Fusion(given.get("bias"), scales=scales, fast_accum=fast)
    elif name == "_grouped_mm" and a.dim() == 2 and given.get("offs") is not None:
        out_dtype, fusion = None, Fusion(offsets=given["offs"])
    else:
        raise RuntimeError(name)
    rules.check_operands("mm", a, b, None, out_dtype, fusion)
    return out_dtype, fusion
