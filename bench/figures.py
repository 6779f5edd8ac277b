"""The figures that belong to no suite: host time, allocations and the time that tuning takes."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch

import triton_gemm as tg
from triton_gemm.report.case import Case
from triton_gemm.tuning import timer
from triton_gemm.tuning.workbench import random_operands

_GPU = torch.device("cuda")
# No two share a binary, so each meets an empty compile cache.
_NEW_SHAPES = [
    Case.parse_shape("7168x8192x5120"),
    Case.parse_shape("24x5120x5120", dtype="fp16", layout="nn"),
    Case.parse_shape("1537x1025x2047", layout="tn"),
    Case.parse_shape("3072x2048x2048", dtype="fp32", layout="nn"),
]


def host_time() -> dict[str, float]:
    """Microseconds on the host for a warm call, on 256 sets of operands in turn."""
    figures = {}
    for label, case in {
        "tma": Case.parse_shape("1024x1024x1024"),
        "pointer": Case.parse_shape("64x63x65"),
        "float32": Case.parse_shape("64x64x64", dtype="fp32"),
    }.items():
        operands = random_operands(case.specs(), 256, _GPU)
        kernel = tg.explain(tg.matmul, *operands[0][:2]).kernel
        if label == "tma" and kernel != label:
            continue  # this GPU has no such path

        def call(multiply: Callable[..., object], operands: list = operands) -> timer.Call:
            return lambda turn: multiply(operands[turn][0], operands[turn][1])

        times = timer.host_us([call(torch.matmul), call(tg.matmul)], rounds=31, burst=len(operands))
        figures[f"host us, {label}, torch"], figures[f"host us, {label}, ours"] = times
    return figures


def extra_allocation() -> dict[str, float]:
    """The most that a call allocated beside its output, over the four layouts."""
    extra = 0
    for shape in ("2048x1024x4096", "2047x1024x4095"):
        for layout in ("nn", "nt", "tn", "tt"):
            ((a, b, _),) = random_operands(Case.parse_shape(shape, layout=layout).specs(), 1, _GPU)
            before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
            out_bytes = tg.matmul(a, b).nbytes
            after = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
            extra = max(extra, after - before - out_bytes)
    return {"bytes allocated beside the output": extra}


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
    ((a, b, _),) = random_operands(case.specs(), 1, _GPU)
    start = time.perf_counter()
    tg.tune(tg.matmul, a, b)
    return time.perf_counter() - start


MEASUREMENTS = {"host us": host_time, "bytes": extra_allocation, "seconds": tuning_time}
