"""Enqueues a plan's launches as one CUDA graph, whose nodes are updated to suit each call.

A launch costs the host about twice as much as a whole graph does, and four times as much as an
update. An update does not affect the replays that are already enqueued.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p

from triton_gemm.runtime import libcuda
from triton_gemm.runtime.parameters import ParameterBuffer

_MAX_STREAMS = 64


class Graphs:
    """The graphs for one sequence of kernels. Plans of any size share them.

    Each stream has its own, since replays of one graph wait for each other. None is destroyed:
    that would be an error during a capture.
    """

    def __init__(self, pdl: Sequence[bool]) -> None:
        self._pdl = pdl
        self._idle: dict[int, list[Graph]] = {}  # by the stream's id
        self._reserved: dict[int, Graph] = {}
        self._refused: set[int] = set()

    def replay(self, buffer: ParameterBuffer, stream: int, stream_id: int) -> bool:
        """Enqueue on a stream that is not capturing. Returns False if no graph can be used."""
        try:
            graph = self._idle[stream_id].pop()
        except LookupError:  # the stream's first call, or other threads have them all
            return self._replay_a_new_one(buffer, stream, stream_id)
        graph.replay(buffer)
        self._idle[stream_id].append(graph)
        return True

    def reserved(self, stream_id: int) -> "Graph | None":
        """One for `override/kernel.cpp` alone. None unless the stream has replayed one."""
        if stream_id not in self._reserved:
            with contextlib.suppress(LookupError):
                self._reserved.setdefault(stream_id, self._idle[stream_id].pop())
        return self._reserved.get(stream_id)

    def _replay_a_new_one(self, buffer: ParameterBuffer, stream: int, stream_id: int) -> bool:
        is_full = len(self._idle) + len(self._refused) >= _MAX_STREAMS
        if stream_id in self._refused or (is_full and stream_id not in self._idle):
            return False
        with libcuda.sparing_captures():
            try:
                # A node runs in the context that it was made in, not in that of the stream.
                is_green = libcuda.is_green(stream)
                graph = None if is_green else Graph(buffer, self._pdl, stream)
            except (AttributeError, RuntimeError):  # an older driver, or no memory
                graph = None
            if graph is None:
                self._refused.add(stream_id)
                return False
            graph.replay(buffer)  # which uploads it
        self._idle.setdefault(stream_id, []).append(graph)
        return True


@functools.cache
def of(functions: tuple[int, ...], pdl: tuple[bool, ...]) -> Graphs:
    return Graphs(pdl)


class Graph:
    def __init__(self, buffer: ParameterBuffer, pdl: Sequence[bool], stream: int) -> None:
        driver, graph = libcuda.library(), c_void_p()
        self._update, self._launch = driver.cuGraphExecKernelNodeSetParams_v2, driver.cuGraphLaunch
        self._stream, self.executable, self._cursor = c_void_p(stream), c_void_p(), c_void_p()
        self.nodes = [c_void_p() for _ in buffer.steps]
        self._addresses: object = None  # the last call's tensor addresses
        self.is_busy = c_uint64()  # `kernel.cpp` sets this while it updates a reserved one

        libcuda.check(driver.cuGraphCreate(byref(graph), 0))
        for node, step in zip(self.nodes, buffer.steps, strict=True):
            described = c_void_p(buffer.start + step.node)
            libcuda.check(
                driver.cuGraphAddKernelNode_v2(byref(node), graph, None, c_size_t(0), described)
            )
        for pair, overlaps in zip(itertools.pairwise(self.nodes), pdl[1:], strict=True):
            ends, edge = map(byref, pair), libcuda.edge(overlaps)
            libcuda.check(driver.cuGraphAddDependencies_v2(graph, *ends, edge, c_size_t(1)))
        libcuda.check(
            driver.cuGraphInstantiateWithFlags(byref(self.executable), graph, c_uint64(0))
        )

    def replay(self, buffer: ParameterBuffer) -> None:
        # `buffer.moved` holds only if this graph ran the previous call. Each call has a new list.
        moved = buffer.moved if buffer.earlier_addresses is self._addresses else ~0
        self._addresses = buffer.addresses
        executable, cursor = self.executable, self._cursor
        for node, step in zip(self.nodes, buffer.steps):  # noqa: B905 (strict takes time)
            if step.uses & moved:
                cursor.value = buffer.start + step.node
                if status := self._update(executable, node, cursor):
                    libcuda.check(status)
        if status := self._launch(executable, self._stream):
            libcuda.check(status)
