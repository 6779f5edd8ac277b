"""The figures that belong to no suite: host time, the cost of a new M, and what tuning does."""

import functools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch

import triton_gemm as tg
from bench import draws
from triton_gemm.core.device import current_gpu
from triton_gemm.kernels.config import Config
from triton_gemm.tuning import selection, timer
from triton_gemm.tuning.search import check, search
from triton_gemm.tuning.store import Records
from triton_gemm.tuning.workbench import Workbench, random_calls
from triton_gemm.workloads.case import Case

_GPU = torch.device("cuda")
# No two share a binary, so each meets an empty compile cache.
_NEW_SHAPES = [
    Case.parse_shape("7168x8192x5120"),
    Case.parse_shape("24x5120x5120", dtype="fp16", layout="nn"),
    Case.parse_shape("1537x1025x2047", layout="tn"),
    Case.parse_shape("3072x2048x2048", dtype="fp32", layout="nn"),
]


# One for each way to launch: the number of descriptors, scratch, and a second kernel.
HOST_CASES = {
    "aligned": Case.parse_shape("1024x1024x1024"),
    "short K": Case.parse_shape("2304x2048x256"),
    "split-K": Case.parse_shape("16x1024x4096"),
    "pointer": Case.parse_shape("64x63x65"),
    "repacked": Case.parse_shape("1000x1001x1003", layout="nn"),
    "bias": Case.parse_shape("1024x1024x1024", op="linear+bias"),
    "float32": Case.parse_shape("64x64x64", dtype="fp32"),
    "split float32": Case.parse_shape("1024x1024x1024", dtype="fp32", layout="nn"),
}


def host_time() -> dict[str, float]:
    return {
        f"host us, {label}, {who}": us
        for label, case in HOST_CASES.items()
        for who, us in zip(("torch", "ours"), host_us(case), strict=True)
    }


def host_us(case: Case) -> list[float]:
    """torch's microseconds on the host and ours, for warm calls on 256 sets of operands in turn."""
    operands = _operand_sets(case, 256)
    pair: list[Callable[..., object]] = [torch.matmul, tg.matmul]
    arguments: list[tuple[torch.Tensor, ...]] = [(a, b) for a, b, _ in operands]
    if not case.is_plain:
        pair = [torch.nn.functional.linear, tg.linear]
        arguments = [(a, b.mT, out[0]) for a, b, out in operands]
    calls = [functools.partial(_call_in_turn, multiply, arguments) for multiply in pair]
    return timer.host_us(calls, rounds=31, burst=len(operands))


def _operand_sets(case: Case, sets: int) -> list[tuple[torch.Tensor, ...]]:
    """Copies of a, b and out."""
    return [(*call.tensors[:2], call.out) for call in random_calls(case.call(), sets, _GPU)]


def _call_in_turn(multiply: Callable[..., object], arguments: list[Any], turn: int) -> None:
    multiply(*arguments[turn])


def new_m_time() -> dict[str, float]:
    """For every M to 4096 at N = K = 4096: the kernel count, and first-call time once compiled."""
    ((a, b, _),) = _operand_sets(Case.parse_shape("4096x4096x4096"), 1)
    binaries, times = set(), []
    tg.mm(a, b)  # so that the allocator holds a block for every later output
    for rows in (a[:m] for m in range(1, len(a) + 1)):
        start = time.perf_counter()
        tg.mm(rows, b)
        time_us = 1e6 * (time.perf_counter() - start)
        torch.cuda.synchronize()
        config = tg.explain(tg.mm, rows, b).config
        if config is not None and config.binary in binaries:
            times.append(time_us)
        binaries.add(config and config.binary)
    return {
        "new M: kernels": len(binaries),
        "new M: median us": statistics.median(times),
        "new M: 99th percentile us": statistics.quantiles(times, n=100)[-1],
    }


def tuning_time() -> dict[str, float]:
    """Seconds for the slowest of some new shapes, in a new process each time."""
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("empty", "warm"):
            variables = {"TRITON_CACHE_DIR": folder, "TRITON_GEMM_STORE": f"{folder}/{cache}.jsonl"}
            with (
                mock.patch.dict(os.environ, variables),
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ):
                seconds = max(process.map(_seconds_to_tune, _NEW_SHAPES))
            figures[f"seconds to tune, {cache} compile cache"] = seconds
    return figures


def _seconds_to_tune(case: Case) -> float:
    ((a, b, _),) = _operand_sets(case, 1)
    start = time.perf_counter()
    tg.tune(tg.matmul, a, b)
    return time.perf_counter() - start


def untuned_lengths() -> dict[str, float]:
    """Tunes two projections at five M each, and times 100 other M with and without the records."""
    device, draw, slowdowns = current_gpu(), random.Random(0), []
    assert device is not None
    where = torch.device("cuda", torch.cuda.current_device())
    for n, k in ((2048, 2048), (8192, 2048)):
        lengths = list(dict.fromkeys(draws.log_uniform(draw, 64, 3000) for _ in range(80)))
        problems = [Case.parse_shape(f"{m}x{n}x{k}").problem() for m in lengths[:55]]
        store = Records(search(x, device, where, graphs=True).record for x in problems[:5])
        for problem in problems[5:]:
            configs = [
                next(selection.choices(problem, device, x)).config for x in (store, Records())
            ]
            if configs[0] != configs[1]:  # or the same launch would only measure the noise
                slowdowns.append(_time_over_time(configs, Workbench(problem, device, where)))
    return {
        "untuned M: given another config by a store": len(slowdowns),
        "untuned M: worst time with a store over that without": max(slowdowns, default=1),
    }


def _time_over_time(configs: list[Config], bench: Workbench) -> float:
    calls, _ = check(configs, bench, lambda step: None, parallel=False)
    samples = timer.benchmark(
        [calls[config] for config in configs], bench.device,
        sets=bench.sets, graphs=True, **timer.THOROUGH._asdict(),
    )  # fmt: skip
    return statistics.median(samples[0]) / statistics.median(samples[1])


MEASUREMENTS = {
    "host us": host_time,
    "new M": new_m_time,
    "untuned M": untuned_lengths,
    "seconds": tuning_time,
}
