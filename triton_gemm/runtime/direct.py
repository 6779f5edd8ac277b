"""Launches through the CUDA driver, with all but the addresses worked out ahead.

Triton's public launcher rebuilds its arguments and every TMA descriptor on each call, which takes
longer than all of `torch.matmul`. How it launches is private and may change between releases, so
this one stands in for it only on those where the GPU tests have run.
"""

import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel

from triton_gemm.fusion import Fusion
from triton_gemm.kernels.launch import Launch, Slot
from triton_gemm.runtime import graphs, libcuda
from triton_gemm.runtime.parameters import Addresses, Form, Template

Allocate = Callable[[], Tensor]  # for scratch

TESTED_VERSIONS = ("3.6.0", "3.8.0", "3.9.0")

_GRAPHED_LAUNCHES = range(2, 9)  # more are panels, which take long and come in any number
_TERMS = Slot.KEPT - Slot.ADDEND
_MAX_SHARED_BYTES = 228 * 1024  # more takes a launch attribute


@functools.cache
def available() -> bool:
    try:
        # A nightly has a release's `__version__`; only its package's version tells them apart.
        installed = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return False
    return installed == triton.__version__ and installed in TESTED_VERSIONS


def runner(
    launches: Sequence[Launch],
    kernels: Sequence[CompiledKernel],
    allocate: Allocate | None,
    index: int,
) -> Callable[..., None] | None:
    """None if a kernel needs the public launcher."""
    if (
        available()
        and all(map(_is_ordinary, kernels))
        and (known := Template.of(launches, kernels))
    ):
        return _Runner(known, allocate, index).run
    return None


def _is_ordinary(kernel: CompiledKernel) -> bool:
    """Instrumented builds take scratch memory from Triton, and clusters take launch attributes."""
    metadata = kernel.metadata
    return not (
        metadata.global_scratch_size
        or metadata.profile_scratch_size
        or metadata.num_ctas > 1
        or metadata.launch_cooperative_grid
        or metadata.shared > _MAX_SHARED_BYTES
    )


class _Runner:
    """Not a closure, whose cells would each be one more object for the garbage collector."""

    __slots__ = (
        "_allocate", "_enqueue", "_graphs", "_idle_forms", "_index", "_supplies", "_template",
    )  # fmt: skip

    def __init__(self, template: Template, allocate: Allocate | None, index: int) -> None:
        self._template, self._allocate, self._index = template, allocate, index
        self._enqueue = libcuda.library().cuLaunchKernelEx
        self._idle_forms: list[Form] = []
        blanks = template.outline.blanks
        last_slot = blanks[-1][0] if blanks else Slot.STREAM  # an empty product has no launch
        self._supplies = last_slot - Slot.STREAM  # of a `Fusion`, up to the last that is taken
        self._graphs = None
        if len(steps := template.outline.steps) in _GRAPHED_LAUNCHES:
            functions, starts_early, *_ = zip(*steps, strict=True)
            self._graphs = graphs.of(functions, starts_early)

    def run(self, a: Tensor, b: Tensor, out: Tensor, fusion: Fusion | None = None) -> None:
        try:
            form = self._idle_forms.pop()
        except IndexError:  # the first call, or other threads have them all
            form = Form(self._template)
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        scratch = out if self._allocate is None else self._allocate()
        addresses: Addresses = (
            a.data_ptr(),
            b.data_ptr(),
            out.data_ptr(),
            scratch.data_ptr(),
            stream,
        )
        if fusion is not None and self._supplies == 1:  # most layers take only a bias
            addresses += (fusion.addend.data_ptr(),)
        elif fusion is not None:
            count = self._supplies
            supplies: tuple[Any, ...] = fusion[:count] if count <= _TERMS else fusion.supplies()
            for x in supplies:
                addresses += (x if x is None or type(x) is int else x.data_ptr(),)
        launches = form.filled(addresses)
        if (
            self._graphs is None
            or torch._C._cuda_isCurrentStreamCapturing()  # it also binds a thread's context
            or not self._graphs.replay(form, stream)
        ):
            for arguments in launches:
                if status := self._enqueue(*arguments):
                    libcuda.recover(status, arguments)
        self._idle_forms.append(form)
