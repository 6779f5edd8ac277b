"""Puts `kernel.cpp` in the place of torch's kernels, and takes it out again."""

import ctypes
import functools
import re
from typing import Any

import torch

from triton_gemm import modes, runtime
from triton_gemm.dispatch import plans
from triton_gemm.internals import torch_internals
from triton_gemm.ops.library import LIBRARY
from triton_gemm.ops.torch_products import TorchProduct
from triton_gemm.override import native, operators, serving

_KEY = "CPU" if runtime.INTERPRETING else "CUDA"


def has_a_device() -> bool:
    """`is_available` would start the driver: too soon to choose a GPU later, or to fork."""
    return runtime.INTERPRETING or bool(torch.version.cuda and torch.cuda.device_count())


@functools.cache
def prepare() -> list[tuple[bytes, ...]]:
    """Does all that can fail or take long. Returns the arguments for each operator's `install`."""
    library = native.library()
    if not runtime.INTERPRETING:
        native.use_the_driver()
    modes.listeners.append(_pass_on_the_settings)
    plans.listeners.append(library.forget)
    return [_define_the_way_to_python(operator) for operator in operators.overridden(_KEY)]


def install() -> None:
    for arguments in prepare():
        native.library().install(*arguments)


def uninstall() -> None:
    native.library().uninstall()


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
        return serving.serve(TorchProduct.of(operator, arguments, {}))

    LIBRARY.impl(ours, ask, _KEY)
    return tuple(x.encode() for x in (name, overload, f"{LIBRARY.ns}::{ours}", _KEY))
