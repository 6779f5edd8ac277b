"""Turns a launch's described arguments into the values that Triton takes."""

import functools
import struct
from collections.abc import Mapping
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from triton_gemm.core.operand import SCRATCH
from triton_gemm.internals import triton_internals
from triton_gemm.kernels import launch as described
from triton_gemm.kernels.launch import Argument, Descriptor, Launch, Pointer

Values = Mapping[str, Any]  # a call's tensors, scratch and counters, and its scalars' bits


def in_order(launch: Launch) -> list[Argument]:
    arguments = {"pdl": described.Constant(launch.pdl), **launch.arguments}
    return [arguments[name] for name in launch.kernel.arg_names]


def bits_of(number: float) -> int:
    """As a `Scalar` is passed."""
    return struct.unpack("q", struct.pack("d", number))[0]


@functools.cache
def shared_layout(dtype: torch.dtype, block: tuple[int, ...]) -> Any:
    """Gluon leaves it to us: the widest swizzle that the block's rows allow, as wgmma reads it."""
    swizzle_bytes = min(128, block[-1] * dtype.itemsize)
    return triton_internals.SharedLayout(swizzle_bytes, 8 * dtype.itemsize, len(block))


def bind(argument: Argument, values: Values, *, gluon: bool = False) -> Any:
    match argument:
        case int():
            return argument
        case described.Multiple(value=value) | described.Constant(value=value):
            return value
        case described.Scalar(name=name) | Pointer(tensor=described.COUNTERS as name):
            return values[name]
        case Pointer():
            return _tensor(argument, values)
        case Descriptor(dtype=dtype, shape=shape, strides=strides, block=block):
            fields = _tensor(argument, values), list(shape), list(strides), list(block)
            if not gluon:
                return TensorDescriptor(*fields)
            descriptor = triton_internals.GluonDescriptor(*fields, shared_layout(dtype, block))
            descriptor.round_f32_to_tf32 = argument.rounds_to_tf32  # Triton 3.6 ignores it
            return descriptor
    return described.like(argument, [bind(item, values, gluon=gluon) for item in argument])


def _tensor(argument: Pointer | Descriptor, values: Values) -> torch.Tensor:
    tensor, offset = values[argument.tensor], argument.offset
    if argument.tensor != SCRATCH:
        if tensor.is_complex():  # the kernels take its memory as it is
            tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
        start = tensor.storage_offset() + offset // tensor.itemsize
        return tensor.as_strided((1,), (1,), start) if offset else tensor
    if tensor is None:  # this launch will not touch it
        return values["out"].new_empty(0, dtype=argument.dtype)
    return tensor[offset:].view(argument.dtype)
