"""Puts `kernel.cpp` in the place of torch's kernels, and takes it out again.

While it is being built, `stand_in.py` does its work (docs/internals/override.md).
"""

import ctypes
import functools
import math
import os
import re
import threading
import time
import warnings
from typing import Any

import torch

from triton_gemm import modes, runtime
from triton_gemm.dispatch import plans
from triton_gemm.internals import torch_internals
from triton_gemm.ops.library import LIBRARY
from triton_gemm.ops.torch_products import TorchProduct
from triton_gemm.override import extension, native, operators, serving
from triton_gemm.override.stand_in import StandIn
from triton_gemm.precompile import background, resources

_KEY = "CPU" if runtime.INTERPRETING else "CUDA"
_POLL_SECONDS = 0.1  # the cache may be on a slow file system
_PAUSE_US = 5000

lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_stand_ins: dict[Any, StandIn] = {}  # by operator
_next_poll = math.inf  # infinite unless the stand-ins are waiting for the build


def has_a_device() -> bool:
    """`is_available` would start the driver: too soon to choose a GPU later, or to fork."""
    return runtime.INTERPRETING or bool(torch.version.cuda and torch.cuda.device_count())


def install() -> None:
    """With `lock` held."""
    global _next_poll
    if not extension.build().has_succeeded() and resources.most_workers():
        background.start()  # the kernels are likely to be missing too
        _next_poll = 0
        for operator in operators.overridden(_KEY):
            if operator not in _stand_ins:
                _stand_ins[operator] = StandIn(operator, _KEY, lock, _hand_over_if_built)
    else:
        _install_the_extension()


def uninstall() -> None:
    """With `lock` held."""
    global _next_poll
    _next_poll = math.inf
    if native.is_loaded():
        native.library().uninstall()
    _run_with_the_gil(_removals())


def _hand_over_if_built() -> None:
    global _next_poll
    if time.monotonic() < _next_poll:
        return
    with lock:
        if time.monotonic() < _next_poll:
            return
        _next_poll = time.monotonic() + _POLL_SECONDS
        try:
            if extension.build().is_running():
                return
            _prepared()
        except (RuntimeError, OSError) as error:
            _next_poll = math.inf
            message = f"triton_gemm: each product now takes the host longer than torch's. {error}"
            warnings.warn(message, stacklevel=2)
            return
        if not modes.is_any_thread_bypassing():  # the extension would not know of that thread
            _next_poll = math.inf
            _install_the_extension()


def _install_the_extension() -> None:
    arguments, steps = _prepared(), _removals()
    for operator in arguments.keys() - _stand_ins.keys():  # a stand-in that stays goes on serving
        steps.append(functools.partial(native.library().install, *arguments[operator]))
    _run_with_the_gil(steps)


def _removals() -> list[Any]:
    """The steps that remove each stand-in that may go.

    torch does not change its kernels atomically. So the first step pauses, until any thread that
    is on its way to a product has reached a stand-in, where it waits for the GIL.
    """
    leaving = [operator for operator, stand_in in _stand_ins.items() if stand_in.is_last()]
    steps = [functools.partial(_stand_ins.pop(operator).remove) for operator in leaving]
    return steps and [functools.partial(ctypes.PyDLL(None).usleep, _PAUSE_US), *steps]


def _run_with_the_gil(steps: list[Any]) -> None:
    """They are all in C. A loop in Python could give up the GIL between them."""
    list(map(functools.partial.__call__, steps))


@functools.cache
def _prepared() -> dict[Any, tuple[bytes, ...]]:
    """Does all that can fail or take long. Returns the arguments for each operator's `install`."""
    library = native.library()
    if not runtime.INTERPRETING:
        native.use_the_driver()
    modes.listen(_pass_on_the_settings)
    plans.listeners.append(library.forget)
    return {x: _define_the_way_to_python(x) for x in operators.overridden(_KEY)}


def _pass_on_the_settings() -> None:
    native.library().set_settings(ctypes.c_int64(modes.for_torchs_products().number))
    native.library().bypass_in_this_thread(modes.thread.bypasses > 0)


def _define_the_way_to_python(operator: Any) -> tuple[bytes, ...]:
    """The kernel asks Python through an operator with the same arguments, all of them required."""
    name, _, overload = operator.name().partition(".")
    parameters = re.split(r"\(|\) ->", torch_internals.schema_of(operator).replace("(a!)", ""))[1]
    parameters = re.sub(r"\*, |=\w+", "", parameters)
    ours = f"_override_{name.removeprefix('aten::')}_{overload}"
    LIBRARY.define(f"{ours}({parameters}) -> Tensor?")

    @torch_internals.never_compiled
    def ask(*arguments: Any) -> torch.Tensor | None:
        return serving.answer(TorchProduct.of(operator, arguments, {}))

    LIBRARY.impl(ours, ask, _KEY)
    return tuple(x.encode() for x in (name, overload, f"{LIBRARY.ns}::{ours}", _KEY))
