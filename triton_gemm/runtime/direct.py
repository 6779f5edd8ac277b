"""Launches through the CUDA driver, with all but the addresses worked out ahead.

Triton's public launcher rebuilds its arguments and every TMA descriptor on each call, which takes
longer than all of `torch.matmul`. How it launches is private and may change between releases, so
this one stands in for it only where it can check that: see `runner`.
"""

import functools
import warnings
from collections.abc import Callable, Sequence

import triton
from torch import Tensor
from triton.compiler import CompiledKernel

from triton_gemm.internals import torch_internals, triton_internals
from triton_gemm.kernels.launch import Launch
from triton_gemm.runtime import counters, graphs, libcuda, tensor_maps
from triton_gemm.runtime.arguments import bits_of
from triton_gemm.runtime.parameters import ParameterBuffer, Template

Allocate = Callable[[], Tensor]  # for scratch

_GRAPHED_LAUNCHES = range(2, 9)  # more are panels, which take long and come in any number


@functools.cache
def available() -> bool:
    """Whether this Triton is known to launch as we do. If not, it warns once."""
    if not (is_known := triton_internals.is_known_release()):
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
    names: tuple[str, ...],
    allocate: Allocate | None,
    counter_bytes: int,
    index: int,
) -> Callable[..., None] | None:
    """None if a kernel needs the public launcher."""
    if not available() or any(map(triton_internals.needs_tritons_launcher, kernels)):
        return None
    uses_tma = any(map(triton_internals.descriptor_layouts, kernels))
    if uses_tma and not tensor_maps.agree_with_the_driver(index):
        _warn_of_the_public_launcher("encodes TMA descriptors in an unknown way")
        return None
    if (template := Template.of(launches, kernels, names)) is None:
        _warn_of_the_public_launcher("does not show that a kernel has the expected parameters")
        return None
    # The nodes that `graphs` makes state no cluster.
    graphed = len(template.steps) in _GRAPHED_LAUNCHES and all(x.cluster == 1 for x in launches)
    scratch_bytes = max((launch.scratch_bytes for launch in launches), default=0)
    return DirectRunner(template, allocate, scratch_bytes, counter_bytes, index, graphed).run


def runner_of(run: Callable[..., None]) -> "DirectRunner | None":
    """None if `run` is another launcher's."""
    owner = getattr(run, "__self__", None)
    return owner if isinstance(owner, DirectRunner) else None


class DirectRunner:
    """Not a closure, whose cells would each be one more object for the garbage collector."""

    __slots__ = (
        "_allocate", "_enqueue", "_idle_buffers", "_index",
        "counter_bytes", "counters", "graphs", "scratch_bytes", "template",
    )  # fmt: skip

    def __init__(
        self,
        template: Template,
        allocate: Allocate | None,
        scratch_bytes: int,
        counter_bytes: int,
        index: int,
        graphed: bool,
    ) -> None:
        self.template, self._allocate, self._index = template, allocate, index
        self.counter_bytes, self.counters = counter_bytes, counters.pool(index)
        self.scratch_bytes = scratch_bytes
        self._enqueue = libcuda.library().cuLaunchKernelEx
        self._idle_buffers: list[ParameterBuffer] = []
        self.graphs = None
        if graphed:
            functions, pdl, *_ = zip(*template.steps, strict=True)
            self.graphs = graphs.of(functions, pdl)

    def run(self, tensors: Sequence[Tensor], out: Tensor, scalars: Sequence[float] = ()) -> None:
        try:
            buffer = self._idle_buffers.pop()
        except IndexError:  # the first call, or other threads have them all
            buffer = ParameterBuffer(self.template)
        stream = torch_internals.current_stream(self._index)
        size, graphed = self.counter_bytes, self.graphs
        stream_id = libcuda.stream_id(stream) if size or graphed else None
        scratch = self._allocate and self._allocate()
        addresses = [
            stream,
            0 if scratch is None else scratch.data_ptr(),
            size and self.counters.block(size, stream, stream_id),
            out.data_ptr(),
        ]
        for x in tensors:
            addresses.append(x.data_ptr())
        if scalars:
            addresses += map(bits_of, scalars)
        launches = buffer.patched(addresses)
        if graphed is None or stream_id is None or not graphed.replay(buffer, stream, stream_id):
            for arguments in launches:
                if status := self._enqueue(*arguments):
                    libcuda.recover(status, arguments)
        self._idle_buffers.append(buffer)
