"""Turns a launch's described arguments into the values that Triton takes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from triton_gemm.kernels.launch import (
    Argument,
    Constant,
    Descriptor,
    Launch,
    Multiple,
    Pointer,
    Scalar,
    Slot,
    like,
)


def in_order(launch: Launch) -> list[Argument]:
    return [launch.arguments[name] for name in launch.kernel.arg_names]


def is_gluon(launch: Launch) -> bool:
    return type(launch.kernel).__name__.startswith("Gluon")


@functools.cache
def shared_layout(dtype: torch.dtype, block: tuple[int, ...]) -> Any:
    """Gluon leaves it to us: the widest swizzle that the block's rows allow, as wgmma reads it."""
    from triton.experimental.gluon.language import NVMMASharedLayout

    swizzle_bytes = min(128, block[-1] * dtype.itemsize)
    return NVMMASharedLayout(swizzle_bytes, 8 * dtype.itemsize, len(block))


def bind(argument: Argument, tensors: Sequence[Any], *, gluon: bool = False) -> Any:
    """The argument's value in a call on `tensors`, which are indexed by `Slot`."""
    match argument:
        case int():
            return argument
        case Multiple(value=value) | Constant(value=value):
            return value
        case Scalar(slot=slot) | Pointer(slot=Slot.COUNTERS as slot):
            return tensors[slot]
        case Pointer():
            return _tensor(argument, tensors)
        case Descriptor(dtype=dtype, shape=shape, strides=strides, block=block):
            fields = _tensor(argument, tensors), list(shape), list(strides), list(block)
            if not gluon:
                return TensorDescriptor(*fields)
            from triton.experimental.gluon.nvidia import hopper

            descriptor = hopper.TensorDescriptor(*fields, shared_layout(dtype, block))
            descriptor.round_f32_to_tf32 = argument.rounds_to_tf32  # Triton 3.6 ignores it
            return descriptor
    return like(argument, [bind(item, tensors, gluon=gluon) for item in argument])


def _tensor(argument: Pointer | Descriptor, tensors: Sequence[Any]) -> torch.Tensor:
    if argument.slot is not Slot.SCRATCH:
        tensor = tensors[argument.slot]
        if not argument.offset:
            return tensor
        start = tensor.storage_offset() + argument.offset // tensor.itemsize
        return tensor.as_strided((1,), (1,), start)
    if tensors[Slot.SCRATCH] is None:  # this launch will not touch it
        return tensors[Slot.OUT].new_empty(0, dtype=argument.dtype)
    return tensors[Slot.SCRATCH][argument.offset :].view(argument.dtype)
