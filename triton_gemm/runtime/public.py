"""Launches through `kernel[grid](...)`: slower on the host, but any Triton has it."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from triton_gemm.internals import triton_internals
from triton_gemm.kernels.launch import Descriptor, Launch
from triton_gemm.runtime.arguments import Values, bind, in_order
from triton_gemm.runtime.libcuda import bind_context

# The interpreter patches `triton.language` and keeps the program's id in a global.
_interpreter_lock = threading.Lock()


def runner(launch: Launch, kernel: Any) -> Callable[[Values], None]:
    enqueue, arguments = kernel[launch.programs, 1, 1], tuple(in_order(launch))
    if gluon := triton_internals.is_gluon(launch.kernel):
        # Gluon's descriptors may refuse one of these. Find out while another kernel can be chosen.
        for argument in arguments:
            if isinstance(argument, Descriptor):
                empty = torch.empty(0, dtype=argument.dtype, device="cpu")
                bind(replace(argument, tensor="a", offset=0), {"a": empty}, gluon=True)

    def run(values: Values) -> None:
        bind_context()
        enqueue(*bind(arguments, values, gluon=gluon))

    return run


def interpreted_runner(launch: Launch) -> Callable[[Values], None]:
    def run(values: Values) -> None:
        detached = {name: x.detach() if torch.is_tensor(x) else x for name, x in values.items()}
        run_once(launch.kernel, (launch.programs,), *bind(tuple(in_order(launch)), detached))

    return run


def run_once(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """For work so long that the host's time does not count, and so needs no `Launch`."""
    if not triton_internals.INTERPRETING:
        bind_context()
        kernel[grid](*arguments, **options)
        return
    # Infinities and NaNs are results like any other.
    with _interpreter_lock, triton_internals.patched_interpreter(), np.errstate(all="ignore"):
        kernel[grid](*arguments, **options)
