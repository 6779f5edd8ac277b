"""Runs products as a new user's would run: with nothing tuned."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from unittest import mock

from triton_gemm import kernels
from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.runtime import compiler
from triton_gemm.tuning import selection
from triton_gemm.tuning.store import Records


@contextmanager
def empty_store() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ):
        os.environ["TRITON_GEMM_STORE"] = empty
        os.environ["TRITON_GEMM_WORKERS"] = "0"  # they would take cores from what is timed
        os.environ.pop("TRITON_GEMM_AUTOTUNE", None)
        yield


def compile_choices(problems: Iterable[Problem], device: Device) -> None:
    chosen = ((p, next(selection.choices(p, device, Records())).config) for p in problems)
    compile_all(chosen, device)


def compile_all(chosen: Iterable[tuple[Problem, Config]], device: Device) -> None:
    """Compile on all cores. The calls themselves would compile one kernel at a time."""
    launches = (x for problem, config in chosen for x in kernels.launches(problem, device, config))
    for _ in compiler.build_in_parallel(launches, device):
        pass
