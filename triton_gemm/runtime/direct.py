"""Launches through Triton's private C launcher, with all but the addresses worked out ahead.

The public launcher rebuilds its arguments and every TMA descriptor on each call, which takes
longer than all of `torch.matmul`. The private one changes between releases, so it is used only
on those where the GPU tests have run.
"""

import functools
import importlib.metadata
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.compiler import CompiledKernel

from triton_gemm.kernels.launch import Argument, Descriptor, Launch, Pointer
from triton_gemm.runtime.arguments import bind, in_order
from triton_gemm.runtime.public import bind_context

TESTED_VERSIONS = ("3.6.0", "3.8.0", "3.9.0")

_Addresses = tuple[int, int, int, int]  # by `Slot`
_Filler = Callable[[_Addresses], object]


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
    blanks: list[tuple[int, _Filler]] = []
    layouts = iter(kernel.metadata.tensordesc_meta or ())
    for argument in in_order(launch):
        if isinstance(argument, Descriptor):
            blanks.append((len(template), _descriptor_filler(argument, next(layouts))))
            template += [None, *argument.shape, *argument.strides]
        elif filler := _pointer_filler(argument):
            blanks.append((len(template), filler))
            template.append(None)
        else:
            template.append(bind(argument, ()))
    enqueue, fixed, spread = _entry(kernel, launch.starts_early)

    def fill(addresses: _Addresses) -> tuple[Any, ...]:
        values = template.copy()
        for position, filler in blanks:
            values[position] = filler(addresses)
        return (*fixed, *values) if spread else (*fixed, values)

    programs, current_stream = launch.programs, torch._C._cuda_getCurrentRawStream

    def run(a: Tensor, b: Tensor, out: Tensor, scratch: Tensor | None = None) -> None:
        extra = 0 if scratch is None else scratch.data_ptr()
        arguments = _remembered(fill, (a.data_ptr(), b.data_ptr(), out.data_ptr(), extra))
        enqueue(programs, 1, 1, current_stream(index), *arguments)

    return run


@functools.cache
def _entry(
    kernel: CompiledKernel, early: bool
) -> tuple[Callable[..., None], tuple[Any, ...], bool]:
    """The C function, what it takes after the stream, and whether the kernel's own are spread."""
    # The function, two launch flags, and metadata, hooks and scratch.
    fixed: tuple[Any, ...] = (kernel.function, False, early)
    if triton.__version__ == "3.6.0":
        enqueue = kernel.run.launch
        if kernel.metadata.tensordesc_meta:  # wrapped by a function that encodes them every time
            enqueue = inspect.getclosurevars(enqueue).nonlocals["launcher"]
        return enqueue, (*fixed, None, None, kernel.packed_metadata, None, None, None), True
    fixed += (kernel.packed_metadata, *[None] * 5)
    fixed += (kernel.run.arg_annotations, kernel.run.kernel_signature)
    return triton.runtime.driver.active.utils.launch, fixed, False


def _pointer_filler(argument: Argument) -> _Filler | None:
    """None if the argument holds no pointer."""
    if isinstance(argument, Pointer):
        slot, offset = int(argument.slot), argument.offset
        return lambda addresses: addresses[slot] + offset
    if not isinstance(argument, tuple):
        return None
    leading: list[_Filler] = []
    while len(leading) < len(argument) and (filler := _pointer_filler(argument[len(leading)])):
        leading.append(filler)
    if not leading:
        return None
    rest = bind(argument[len(leading) :], ())
    return lambda addresses: (*[fill(addresses) for fill in leading], *rest)


def _descriptor_filler(descriptor: Descriptor, layout: dict[str, Any]) -> _Filler:
    """Gives the 128 bytes that TMA reads, in the compiler's `layout`."""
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
    slot, offset = int(descriptor.slot), descriptor.offset

    def encode(address: int) -> object:
        try:
            return fill(address, *fields)
        except RuntimeError:
            bind_context()
            return fill(address, *fields)

    return lambda addresses: _remembered(encode, addresses[slot] + offset)


@functools.lru_cache(maxsize=16384)
def _remembered(function: Callable[[Any], Any], addresses: Hashable) -> Any:
    """Arguments hold addresses and no memory, and torch's allocator gives the same ones again."""
    return function(addresses)
