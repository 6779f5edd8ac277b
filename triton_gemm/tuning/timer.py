"""The one timer, for the tuner and the benchmark (docs/internals/benchmarks.md)."""

import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from triton_gemm.core.device import Device

# Enqueues one product, on the input set that its argument selects (modulo the number of sets).
Call = Callable[[int], object]

MAX_INPUT_SETS = 512
_MAX_GRAPH_CALLS = 512
_MAX_STREAM_CALLS = 64


class Pace(NamedTuple):
    rounds: int
    sample_ms: float
    warm_ms: float


THOROUGH = Pace(rounds=15, sample_ms=10, warm_ms=400)  # for benchmarks


def input_sets(bytes_per_set: int, device: Device) -> int:
    """How many copies of the operands to cycle through, so that none is still in L2 when reused."""
    return min(MAX_INPUT_SETS, math.ceil(2 * device.l2_bytes / max(bytes_per_set, 1)))


def benchmark(
    calls: Sequence[Call],
    device: Device,
    *,
    sets: int,
    rounds: int,
    sample_ms: float,
    warm_ms: float,
    graphs: bool,
) -> list[list[float]]:
    """Each contender's GPU microseconds for one call, once for every round.

    A GPU at its power limit changes clock with what ran just before. So the samples run back to
    back, after a warm-up, in a new order each round.

    With `graphs`, a sample is a CUDA-graph replay. Capture makes some CUDA calls fail in other
    threads, so code that runs inside a user's program must not use it.
    """
    if graphs:
        pool = torch.cuda.graph_pool_handle()  # replays never overlap, so they can share scratch
        samples = [_graph_sample(call, pool, sets, sample_ms) for call in calls]
    else:
        samples = [_stream_sample(call, device, sample_ms) for call in calls]
    warm_until = time.perf_counter() + warm_ms / 1000
    while time.perf_counter() < warm_until:
        _read([sample() for sample in samples])

    shuffle = random.Random(0)
    order = [i for _ in range(rounds) for i in shuffle.sample(range(len(calls)), len(calls))]
    times: list[list[float]] = [[] for _ in calls]
    for i, time_us in zip(order, _read([samples[i]() for i in order]), strict=True):
        times[i].append(time_us)
    return times


def rough_us(call: Call) -> float:
    """One call's time, or the host's time to launch it if that is longer."""
    call(0)
    return _read([_timed(lambda: call(0), 1)])[0]


def host_us(calls: Sequence[Call], *, rounds: int, burst: int) -> list[float]:
    """Each contender's median host time for a call, in bursts too short to fill the GPU's queue."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, bursts in zip(calls, times, strict=True):
            torch.cuda.current_stream().synchronize()
            start = time.perf_counter()
            for i in range(burst):
                call(i)
            bursts.append((time.perf_counter() - start) / burst * 1e6)
    return [statistics.median(bursts) for bursts in times]


_Timed = tuple[torch.cuda.Event, torch.cuda.Event, int]


def _timed(enqueue: Callable[[], object], count: int) -> _Timed:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    enqueue()
    end.record()
    return start, end, count


def _read(samples: Sequence[_Timed]) -> list[float]:
    torch.cuda.current_stream().synchronize()
    return [1000 * start.elapsed_time(end) / count for start, end, count in samples]


def _calls_per_sample(call: Call, sample_ms: float) -> int:
    return math.ceil(1000 * sample_ms / rough_us(call))


def _graph_sample(call: Call, pool: Any, sets: int, sample_ms: float) -> Callable[[], _Timed]:
    count = min(_calls_per_sample(call, sample_ms), _MAX_GRAPH_CALLS)
    count = math.ceil(count / sets) * sets
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    with torch.cuda.stream(stream):
        call(0)  # cuBLAS sets itself up for each new stream
        stream.synchronize()
        graph.capture_begin(pool)
        try:
            for i in range(count):
                call(i)
        finally:
            graph.capture_end()
    graph.replay()  # the first replay uploads the graph
    _read([])
    return lambda: _timed(graph.replay, count)


@functools.cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


def _stream_sample(call: Call, device: Device, sample_ms: float) -> Callable[[], _Timed]:
    count = min(_calls_per_sample(call, sample_ms), _MAX_STREAM_CALLS)
    counter = itertools.count()

    def enqueue() -> None:
        for _ in range(count):
            call(next(counter))

    start = time.perf_counter()
    trial = _timed(enqueue, count)
    enqueue_us = (time.perf_counter() - start) * 1e6
    host_keeps_ahead = _read([trial])[0] * count > 2 * enqueue_us

    def sample() -> _Timed:
        if not host_keeps_ahead:  # hold the GPU until the whole sample is queued
            torch.cuda._sleep(round((1.5 * enqueue_us + 50) * device.clock_mhz))
        return _timed(enqueue, count)

    return sample
