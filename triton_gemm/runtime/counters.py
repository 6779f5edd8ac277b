"""Zeroed memory for split-K's arrival counters, which each kernel leaves at zero again.

Clearing them on every call would cost a launch, and scratch from torch's allocator may hold
anything. So they have memory of their own, with a block for each sequence of kernels that run one
after another: a stream, or a stream's part of a captured graph.

The memory comes from the driver. From torch it might land in a graph's private pool, whose other
tensors may overwrite it.
"""

import ctypes
import threading
from collections import defaultdict
from collections.abc import Hashable
from ctypes import byref, c_size_t, c_uint64, c_void_p

import torch

from triton_gemm.runtime import libcuda

_COUNTER_BYTES = 4
_LEAST_BLOCK_BYTES = 4096  # enough for any product outside batch-invariant mode
_SLAB_BYTES = 2**20  # allocating waits for the GPU, so blocks come from larger slabs
_SEMAPHORE_BYTES = 64  # room for a sem_t
_NON_BLOCKING, _OUT_OF_MEMORY = 1, 2  # a CUstream_flags and a CUresult
_NO_DESTRUCTOR_SYNC, _MOVE = 1, 1  # a CUuserObject_flags and a CUuserObjectRetain_flags

_libc = ctypes.CDLL(None)
_libc.malloc.restype = c_void_p


def block_bytes(counters: int) -> int:
    """Rounded up to a power of two, so that a stream needs few blocks. 0 for no counters."""
    needed = counters * _COUNTER_BYTES
    return needed and max(_LEAST_BLOCK_BYTES, 1 << (needed - 1).bit_length())


class Pool:
    """One GPU's blocks. That GPU must be the current one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: dict[tuple[Hashable, int], int] = {}  # by owner and size
        self._semaphores: dict[tuple[Hashable, int], c_void_p] = {}  # of blocks that graphs own
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # by size

    def block(self, size: int, stream: int, stream_id: int | None) -> int:
        """The address of the block for a launch on `stream`, whose id is None during a capture."""
        owner: Hashable = stream_id
        graph = None
        if stream_id is None:
            capture_id, graph = libcuda.capture(stream)
            owner = capture_id, stream
        return self._blocks.get((owner, size)) or self._assign((owner, size), graph)

    def _assign(self, key: tuple[Hashable, int], graph: c_void_p | None) -> int:
        _, size = key
        with self._lock, libcuda.sparing_captures():
            if key not in self._blocks:
                if not self._free[size]:
                    self._reclaim()
                if not self._free[size]:
                    self._free[size] = _zeroed_blocks(size, is_capturing=graph is not None)
                if graph is not None:
                    self._semaphores[key] = _posted_at_the_end_of(graph)
                self._blocks[key] = self._free[size].pop()
            return self._blocks[key]

    def _reclaim(self) -> None:
        """Take back the blocks of graphs that have been destroyed."""
        for key, semaphore in list(self._semaphores.items()):
            if _libc.sem_trywait(semaphore) == 0:
                _libc.free(self._semaphores.pop(key))
                self._free[key[1]].append(self._blocks.pop(key))


_pools: dict[int, Pool] = {}


def pool(index: int) -> Pool:
    return _pools.get(index) or _pools.setdefault(index, Pool())


def _zeroed_blocks(size: int, *, is_capturing: bool) -> list[int]:
    """Allocate a slab of blocks. A new stream clears it, since the caller's may be capturing."""
    driver, total = libcuda.library(), max(size, _SLAB_BYTES)
    start, stream = c_uint64(), c_void_p()
    status = driver.cuMemAlloc_v2(byref(start), c_size_t(total))
    if status == _OUT_OF_MEMORY and not is_capturing:
        torch.cuda.empty_cache()  # torch may be holding memory that it does not use
        status = driver.cuMemAlloc_v2(byref(start), c_size_t(total))
    if status == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"the GPU has no {total} bytes left for split-K's counters")
    libcuda.check(status)
    libcuda.check(driver.cuStreamCreate(byref(stream), _NON_BLOCKING))
    libcuda.check(driver.cuMemsetD8Async(start, 0, c_size_t(total), stream))
    libcuda.check(driver.cuStreamSynchronize(stream))
    libcuda.check(driver.cuStreamDestroy_v2(stream))
    return list(range(start.value, start.value + total, size))


def _posted_at_the_end_of(graph: c_void_p) -> c_void_p:
    """A semaphore that the driver posts once the graph and all its copies are gone.

    It calls back from a thread of its own, perhaps while Python exits. So the callback is plain C,
    and Python does not own the memory.
    """
    driver, user_object = libcuda.library(), c_void_p()
    semaphore = c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
    _libc.sem_init(semaphore, 0, 0)
    libcuda.check(
        driver.cuUserObjectCreate(
            byref(user_object), semaphore, _libc.sem_post, 1, _NO_DESTRUCTOR_SYNC
        )
    )
    libcuda.check(driver.cuGraphRetainUserObject(graph, user_object, 1, _MOVE))
    return semaphore
