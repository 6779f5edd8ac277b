"""Launches through Triton's private C launcher, with all but the addresses worked out ahead.

The public launcher rebuilds its arguments and every TMA descriptor on each call, which takes
longer than all of `torch.matmul`. The private one changes between releases, so it is used only
on those where the GPU tests have run.
"""

import functools
import importlib.metadata
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.compiler import CompiledKernel

from triton_gemm.kernels.launch import Descriptor, Launch, Pointer
from triton_gemm.runtime.arguments import bind, in_order
from triton_gemm.runtime.public import bind_context

TESTED_VERSIONS = ("3.6.0", "3.8.0", "3.9.0")


@functools.cache
def available() -> bool:
    try:
        # A nightly has a release's `__version__`; only its package's version tells them apart.
        installed = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return False
    return installed == triton.__version__ and installed in TESTED_VERSIONS


def supports(kernel: CompiledKernel) -> bool:
    """Instrumented builds take scratch memory that only the public launcher supplies."""
    metadata = kernel.metadata
    return available() and not (metadata.global_scratch_size or metadata.profile_scratch_size)


def runner(launch: Launch, kernel: CompiledKernel, index: int) -> Callable[..., None]:
    template: list[Any] = []
    pointers: list[tuple[int, int]] = []
    descriptors: list[tuple[int, int, Callable[[int], object]]] = []
    layouts = iter(kernel.metadata.tensordesc_meta or ())
    for argument in in_order(launch):
        if isinstance(argument, Pointer):
            pointers.append((len(template), int(argument.slot)))
            template.append(None)
        elif isinstance(argument, Descriptor):
            encoder = _encoder(argument, next(layouts))
            descriptors.append((len(template), int(argument.slot), encoder))
            template += [None, *argument.shape, *argument.strides]
        else:
            template.append(bind(argument, ()))

    programs, early = launch.programs, launch.starts_early
    current_stream = torch._C._cuda_getCurrentRawStream
    # After the stream come: the function, two launch flags, and metadata, hooks and scratch.
    fixed: tuple[Any, ...]
    if spread := triton.__version__ == "3.6.0":
        enqueue = kernel.run.launch
        if descriptors:  # wrapped by a function that encodes them on every call
            enqueue = inspect.getclosurevars(enqueue).nonlocals["launcher"]
        fixed = (None, None, kernel.packed_metadata, None, None, None)
    else:
        enqueue = triton.runtime.driver.active.utils.launch
        fixed = (kernel.packed_metadata, *[None] * 5)
        fixed += (kernel.run.arg_annotations, kernel.run.kernel_signature)
    fixed = (kernel.function, False, early, *fixed)

    def run(*tensors: torch.Tensor) -> None:
        values = template.copy()
        for position, slot in pointers:
            values[position] = tensors[slot].data_ptr()
        for position, slot, encoder in descriptors:
            values[position] = _tensor_map(encoder, tensors[slot].data_ptr())
        if spread:
            enqueue(programs, 1, 1, current_stream(index), *fixed, *values)
        else:
            enqueue(programs, 1, 1, current_stream(index), *fixed, values)

    return run


def _encoder(descriptor: Descriptor, layout: dict[str, Any]) -> Callable[[int], object]:
    """A function from an address to the 128 bytes that TMA reads, in the compiler's `layout`."""
    utils = triton.runtime.driver.active.utils
    fill = getattr(utils, "fill_tma_descriptor_tiled", None) or utils.fill_tma_descriptor
    pad_with_nan = 0
    fields = (
        layout["swizzle"],
        layout["elem_size"],
        TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]],
        layout["block_size"],
        descriptor.shape,
        descriptor.strides,
        pad_with_nan,
    )
    return lambda address: fill(address, *fields)


@functools.lru_cache(maxsize=8192)
def _tensor_map(encoder: Callable[[int], object], address: int) -> object:
    """A map holds an address and no memory, and torch's allocator hands out the same ones again."""
    try:
        return encoder(address)
    except RuntimeError:
        bind_context()
        return encoder(address)
