"""Launches through the CUDA driver, with all but the addresses worked out ahead.

Triton's public launcher rebuilds its arguments and every TMA descriptor on each call, which takes
longer than all of `torch.matmul`. How it launches is private and may change between releases, so
this one stands in for it only where it can check that: see `runner`.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import triton
from torch import Tensor
from triton.compiler import CompiledKernel

from triton_gemm.fusion import Fusion
from triton_gemm.internals import torch_internals
from triton_gemm.kernels.launch import Launch, Slot
from triton_gemm.runtime import counters, graphs, libcuda, tensor_maps
from triton_gemm.runtime.parameters import Addresses, Form, Template

Allocate = Callable[[], Tensor]  # for scratch

NEWEST_KNOWN_TRITON = (3, 9)  # raise it once the GPU tests pass on a newer one

_GRAPHED_LAUNCHES = range(2, 9)  # more are panels, which take long and come in any number
_TERMS = Slot.KEPT - Slot.ADDEND
_MAX_SHARED_BYTES = 228 * 1024  # more takes a launch attribute


@functools.cache
def available() -> bool:
    """Whether this Triton is known to launch as we do. If not, it warns once."""
    is_known = tuple(map(int, triton.__version__.split(".")[:2])) <= NEWEST_KNOWN_TRITON
    if not is_known:
        _warn_of_the_public_launcher("is newer than any that this release knows")
    return is_known


@functools.cache
def _warn_of_the_public_launcher(cause: str) -> None:
    warnings.warn(
        f"Triton {triton.__version__} {cause}, so triton_gemm uses its public launcher. "
        "A call then takes the host several times as long",
        stacklevel=2,
    )


def runner(
    launches: Sequence[Launch],
    kernels: Sequence[CompiledKernel],
    allocate: Allocate | None,
    counter_bytes: int,
    index: int,
) -> Callable[..., None] | None:
    """None if a kernel needs the public launcher."""
    if not (available() and all(map(_is_ordinary, kernels))):
        return None
    if any(map(_takes_descriptors, kernels)) and not tensor_maps.agree_with_the_driver(index):
        _warn_of_the_public_launcher("encodes TMA descriptors in an unknown way")
        return None
    if (template := Template.of(launches, kernels)) is None:
        _warn_of_the_public_launcher("does not show that a kernel has the expected parameters")
        return None
    return _Runner(template, allocate, counter_bytes, index).run


def _takes_descriptors(kernel: CompiledKernel) -> bool:
    return bool(kernel.metadata.tensordesc_meta)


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
        "_allocate", "_counter_bytes", "_counters", "_enqueue", "_graphs", "_idle_forms", "_index",
        "_supplies", "_template",
    )  # fmt: skip

    def __init__(
        self, template: Template, allocate: Allocate | None, counter_bytes: int, index: int
    ) -> None:
        self._template, self._allocate, self._index = template, allocate, index
        self._counter_bytes, self._counters = counter_bytes, counters.pool(index)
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
        stream = torch_internals.current_stream(self._index)
        size, graphed = self._counter_bytes, self._graphs
        stream_id = libcuda.stream_id(stream) if size or graphed else None
        scratch = out if self._allocate is None else self._allocate()
        addresses: Addresses = (
            a.data_ptr(),
            b.data_ptr(),
            out.data_ptr(),
            scratch.data_ptr(),
            size and self._counters.block(size, stream, stream_id),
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
        if graphed is None or stream_id is None or not graphed.replay(form, stream, stream_id):
            for arguments in launches:
                if status := self._enqueue(*arguments):
                    libcuda.recover(status, arguments)
        self._idle_forms.append(form)
