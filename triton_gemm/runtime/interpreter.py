"""Runs a launch in Triton's interpreter, on the CPU."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton
from triton.runtime import interpreter

from triton_gemm.kernels.launch import Launch
from triton_gemm.runtime.arguments import bind, in_order

# The interpreter patches `triton.language` and keeps the program's id in a global.
_lock = threading.Lock()


def runner(launch: Launch) -> Callable[..., None]:
    arguments = tuple(in_order(launch))

    def run(*supplies: Any) -> None:
        values = bind(arguments, [x.detach() if torch.is_tensor(x) else x for x in supplies])
        # Infinities and NaNs are results like any other, not causes for a warning.
        with _lock, _run_time_loop_bounds(), _patching_once(), np.errstate(all="ignore"):
            launch.kernel[(launch.programs,)](*values)

    return run


@contextmanager
def _run_time_loop_bounds() -> Iterator[None]:
    """Triton 3.6 calls `int()` on a one-element array, which NumPy refuses from 2.4 on."""
    if not triton.__version__.startswith("3.6."):
        yield
        return
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index
    try:
        yield
    finally:
        interpreter._patch_lang_tensor = patch_tensor


@contextmanager
def _patching_once() -> Iterator[None]:
    """The interpreter patches the language at each call of a helper, which is most of its time.

    Our functions all name the language one way, and Triton's own another.
    """
    patch, scopes = interpreter._patch_lang, {}

    def patch_once(function: Any) -> Any:
        package = function.__module__.partition(".")[0]
        if package not in scopes:
            scopes[package] = patch(function)
        return scopes[package]

    interpreter._patch_lang = patch_once
    try:
        yield
    finally:
        interpreter._patch_lang = patch
