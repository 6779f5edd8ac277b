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

_Function = Callable[..., Any]

# The interpreter patches `triton.language` and keeps the program's id in a global.
_lock = threading.Lock()


def runner(launch: Launch) -> Callable[..., None]:
    arguments = tuple(in_order(launch))

    def run(*supplies: Any) -> None:
        values = bind(arguments, [x.detach() if torch.is_tensor(x) else x for x in supplies])
        with (
            _lock,
            _replaced(interpreter, "_patch_lang", _once),
            _replaced(interpreter, "_patch_lang_tensor", _with_loop_bounds),
            _replaced(interpreter.InterpreterBuilder, "create_splat", _keeping_booleans),
            np.errstate(all="ignore"),  # infinities and NaNs are results like any other
        ):
            launch.kernel[(launch.programs,)](*values)

    return run


@contextmanager
def _replaced(owner: Any, name: str, wrap: Callable[[_Function], _Function]) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


def _once(patch_language: _Function) -> _Function:
    """The interpreter patches the language at each call of a helper, which is most of its time.

    Our functions all name the language one way, and Triton's own another.
    """
    scopes = {}

    def patch_once(function: Any) -> Any:
        package = function.__module__.partition(".")[0]
        if package not in scopes:
            scopes[package] = patch_language(function)
        return scopes[package]

    return patch_once


def _with_loop_bounds(patch_tensor: _Function) -> _Function:
    """Triton 3.6 calls `int()` on a one-element array, which NumPy refuses from 2.4 on."""

    def patch_tensor_and_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return patch_tensor_and_index if triton.__version__.startswith("3.6.") else patch_tensor


def _keeping_booleans(splat: _Function) -> _Function:
    """A comparison of scalars would spread as integers, which Triton 3.9 refuses as a mask."""

    def splat_as_it_is(builder: Any, block_type: Any, scalar: Any) -> Any:
        if scalar.data.dtype == np.bool_:
            scalar = interpreter.TensorHandle(scalar.data, triton.language.int1)
        return splat(builder, block_type, scalar)

    return splat_as_it_is
