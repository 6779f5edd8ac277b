"""Turns a launch's described arguments into the values that Triton takes."""

from collections.abc import Sequence
from typing import Any

from triton.tools.tensor_descriptor import TensorDescriptor

from triton_gemm.kernels.launch import Argument, Constant, Descriptor, Launch, Multiple, Pointer


def in_order(launch: Launch) -> list[Argument]:
    return [launch.arguments[name] for name in launch.kernel.arg_names]


def bind(argument: Argument, tensors: Sequence[Any]) -> Any:
    """The argument's value in a call on `tensors`, which are indexed by `Slot`."""
    match argument:
        case Multiple(value=value) | Constant(value=value):
            return value
        case Pointer(slot=slot):
            return tensors[slot]
        case Descriptor(slot=slot, shape=shape, strides=strides, block=block):
            return TensorDescriptor(tensors[slot], list(shape), list(strides), list(block))
        case tuple():
            return tuple(bind(item, tensors) for item in argument)
    return argument
