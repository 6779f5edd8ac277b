"""TMA descriptors as the bytes that a kernel takes. Triton's private encoder makes them."""

import ctypes
import functools
import marshal
from typing import Any

import torch

from triton_gemm.core.operand import round_up
from triton_gemm.internals import triton_internals
from triton_gemm.kernels.launch import Descriptor
from triton_gemm.runtime import compiler, libcuda

BYTES = 128
# Values of CUDA's tensor-map enums: the type, the swizzle and the promotion in L2.
_FLOAT16, _SWIZZLE_128B, _PROMOTE_128B = 6, 3, 2

Fields = bytes  # bytes cache their hash, and the garbage collector does not track them


def fields_of(descriptor: Descriptor, layout: dict[str, Any]) -> Fields:
    """The encoder's arguments, except the tensor's address. `layout` is the compiler's."""
    pad_with_nan = 0
    fields = (
        layout["swizzle"],
        layout["elem_size"],
        triton_internals.tensor_map_type(layout["elem_type"]),
        list(descriptor.box or layout["block_size"]),
        descriptor.shape,
        descriptor.strides,
        pad_with_nan,
    )
    return marshal.dumps(fields, 2)  # later versions may give equal values different bytes


@functools.lru_cache(maxsize=16384)
def encode(address: int, fields: Fields) -> tuple[object, int]:
    """The object that owns the tensor map, and the map's address, valid while the owner lives.

    Caching pays because torch's allocator reuses addresses. A map keeps no GPU memory alive.
    """
    arguments = marshal.loads(fields)
    try:
        owner = triton_internals.tensor_map_encoder()(address, *arguments)
    except RuntimeError:
        libcuda.bind_context()
        owner = triton_internals.tensor_map_encoder()(address, *arguments)
    # The object is a C struct whose last member is the map.
    return owner, id(owner) + type(owner).__basicsize__ - BYTES


@functools.cache
def agree_with_the_driver(index: int) -> bool:
    """Whether `encode` finds the bytes that the driver gives for one matrix on this GPU.

    Nothing is launched, since a wrong map would end the CUDA context.
    """
    rows, cols, pitch, block = 1000, 2000, 2048, [32, 64]
    address = torch.empty(1, device=torch.device("cuda", index)).data_ptr()
    matrix = Descriptor("a", torch.float16, (rows, cols), (pitch, 1), tuple(block))
    layout = {"swizzle": _SWIZZLE_128B, "elem_size": 2, "elem_type": _FLOAT16, "block_size": block}
    try:
        with compiler.writing_the_cache():  # Triton builds its encoder on first use
            _owner, place = encode(address, fields_of(matrix, layout))
    except (AttributeError, KeyError, TypeError, RuntimeError):
        return False

    # A byte that the driver does not write keeps Triton's value, and so compares equal.
    memory = ctypes.create_string_buffer(2 * BYTES)
    aligned = round_up(ctypes.addressof(memory), BYTES)
    ctypes.memmove(aligned, place, BYTES)
    sizes, byte_strides = (ctypes.c_uint64 * 2)(cols, rows), (ctypes.c_uint64 * 1)(2 * pitch)
    box, steps = (ctypes.c_uint32 * 2)(*block[::-1]), (ctypes.c_uint32 * 2)(1, 1)
    status = libcuda.library().cuTensorMapEncodeTiled(
        ctypes.c_void_p(aligned), _FLOAT16, 2, ctypes.c_void_p(address),
        sizes, byte_strides, box, steps, 0, _SWIZZLE_128B, _PROMOTE_128B, 0,
    )  # fmt: skip
    return not status and ctypes.string_at(place, BYTES) == ctypes.string_at(aligned, BYTES)
