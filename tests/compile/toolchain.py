"""Compiles in a child process, since this one may have chosen the interpreter for good."""

import contextlib
import gc
import io
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

from triton_gemm import kernels
from triton_gemm.runtime import compiler


class Binary(NamedTuple):
    ptx: str
    shared_bytes: int
    spilled_bytes: int
    ptxas_log: str


@contextlib.contextmanager
def toolchain():
    """Yields `compile(problem, device, config) -> [Binary]`, with one for each launch.

    In place of a config it takes a function of the other two that gives the launches.
    """
    # A cached kernel would come with no log.
    logging = {"TRITON_INTERPRET": "0", "TRITON_DUMP_PTXAS_LOG": "1", "TRITON_ALWAYS_COMPILE": "1"}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        with mock.patch.dict(os.environ, logging):
            child.submit(_start).result()
        yield lambda *job: child.submit(_compile, *job).result()


_built = {}  # legs share a binary, and so do many products' copies


def _start():
    gc.freeze()  # or the collector walks all of torch's objects while Triton makes its own


def _compile(problem, device, config):
    describe = config if callable(config) else partial(kernels.launches, config=config)
    launches = describe(problem, device)
    keys = [(compiler.variant_of(launch), device.capability) for launch in launches]
    for key, launch in zip(keys, launches, strict=True):
        if key not in _built:
            _built[key] = _build(launch, device)
    return [_built[key] for key in keys]


def _build(launch, device):
    with contextlib.redirect_stdout(io.StringIO()) as log:
        kernel = compiler.build(launch, device)
    spilled = int(re.findall(r"(\d+) bytes spill stores", log.getvalue())[-1])
    return Binary(kernel.asm["ptx"], kernel.metadata.shared, spilled, log.getvalue())


def accesses_before_waiting(ptx):
    """The accesses to global memory that some path reaches before a `griddepcontrol.wait`."""
    lines = [line.partition("//")[0].strip() for line in ptx[ptx.index(".entry") :].splitlines()]
    labels = {m[1]: i for i, line in enumerate(lines) if (m := re.match(r"(\$\w+):", line))}
    found, seen, starts = [], set(), [0]
    while starts:
        for i in range(starts.pop(), len(lines)):
            if i in seen or "griddepcontrol.wait" in lines[i] or lines[i] == "ret;":
                break
            seen.add(i)
            if ".prefetch." not in lines[i]:  # L2 is coherent, so that may come at any time
                found += re.findall(r"(?:ld|st|atom|cp\.async)\S*\.global.*", lines[i])
            if ".branchtargets" in lines[i]:  # the warps' roles
                table = " ".join(lines[i:]).partition("targets")[2].partition(";")[0]
                starts += [labels[name] for name in re.findall(r"\$\w+", table)]
            elif jump := re.search(r"bra(?:\.uni)?\s+(\$\w+)", lines[i]):
                starts.append(labels[jump[1]])
            if lines[i].startswith(("bra", "brx")):
                break
    return found
