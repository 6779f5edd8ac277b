"""TMA descriptors as the bytes that a kernel takes. Triton's private encoder makes them."""

import functools
import marshal
from typing import Any

import triton
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

from triton_gemm.kernels.launch import Descriptor
from triton_gemm.runtime.libcuda import bind_context

BYTES = 128

Fields = bytes  # as a key, they are hashed once, and are nothing to the garbage collector


def fields_of(descriptor: Descriptor, layout: dict[str, Any]) -> Fields:
    """All that the encoder takes but the tensor's address. `layout` is the compiler's."""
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
    return marshal.dumps(fields, 2)  # later versions may give equal values different bytes


@functools.lru_cache(maxsize=16384)
def encode(address: int, fields: Fields) -> tuple[object, int]:
    """An object, and where the map lies for as long as that lives.

    A map holds an address and no memory, and torch's allocator gives the same ones again.
    """
    arguments = marshal.loads(fields)
    try:
        owner = _encoder()(address, *arguments)
    except RuntimeError:
        bind_context()
        owner = _encoder()(address, *arguments)
    # The object is a C struct whose last member is the map.
    return owner, id(owner) + type(owner).__basicsize__ - BYTES


@functools.cache
def _encoder() -> Any:
    utils = triton.runtime.driver.active.utils
    return getattr(utils, "fill_tma_descriptor_tiled", None) or utils.fill_tma_descriptor
