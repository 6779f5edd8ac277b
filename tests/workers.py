"""For a child process that stands in for a program on an A100: it compiles, but runs nothing."""

import os
import time
from pathlib import Path

import torch

from tests.support import problem
from triton_gemm.core.call import Call
from triton_gemm.core.device import PRESETS
from triton_gemm.precompile import background
from triton_gemm.runtime import compiler
from triton_gemm.tuning import selection
from triton_gemm.tuning.store import Records

DEVICE = PRESETS["a100"]


def launches(shape, **fields):
    return selection.first_that_loads(problem(shape, **fields), DEVICE, Records(), list)[1]


def multiply(shape, requires_grad=False, **fields):
    """What a first call does, short of loading its kernel."""
    operands = torch.empty(0, requires_grad=requires_grad), torch.empty(0)
    background.note(Call(operands), problem(shape, **fields), DEVICE)
    for launch in launches(shape, **fields):
        compiler.build_for_a_call(launch, DEVICE)


def is_built(shape, **fields):
    return all(compiler.cached(launch, DEVICE) for launch in launches(shape, **fields))


def servers(cache=None):
    """The processes of the server that uses this cache: itself, and its workers."""
    wanted, found = f"TRITON_CACHE_DIR={cache or os.environ['TRITON_CACHE_DIR']}\0".encode(), []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            is_one = b"triton_gemm.precompile.server" in (folder / "cmdline").read_bytes()
            if is_one and wanted in (folder / "environ").read_bytes():
                found.append(int(folder.name))
        except OSError:  # it has ended
            continue
    return found


def wait_until(condition, seconds=150):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.05)
