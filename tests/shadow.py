"""Sends calls through the direct launcher with no GPU, and holds it to the public launcher."""

import threading
from unittest import mock

import torch

from tests.driver import Driver, Kernel, tensor_map
from triton_gemm import runtime
from triton_gemm.kernels.launch import Constant, Descriptor, Multiple, Pointer, Scalar
from triton_gemm.runtime import counters, direct, libcuda
from triton_gemm.runtime.arguments import bind, bits_of, in_order

TRITONS_SCRATCH = [0, 0]  # every kernel's last two parameters


class Shadow:
    """Takes the place of `runtime.prepare`. What that runs in the interpreter still runs."""

    def __init__(self, monkeypatch):
        self.driver, self._prepare, self._lock = Driver(), runtime.prepare, threading.Lock()
        self.driver.install(monkeypatch)
        monkeypatch.setattr(runtime, "prepare", self.prepare)

    def prepare(self, launches, device, where, names):
        interpret = self._prepare(launches, device, where, names) if device.interpreted else None
        scratch_bytes = max((launch.scratch_bytes for launch in launches), default=0)
        scratch = torch.empty(scratch_bytes, dtype=torch.uint8) if scratch_bytes else None
        kernels = [Kernel([*formats(tuple(in_order(x))), "Q", "Q"]) for x in launches]
        size = counters.block_bytes(max((launch.counters for launch in launches), default=0))
        allocate = (lambda: scratch) if scratch_bytes else None
        enqueue = direct.runner(launches, kernels, names, allocate, size, 0)

        def run(tensors, out, scalars=()):
            block = size and counters.pool(0).block(size, 0, libcuda.stream_id(0))
            supplies = dict(zip(names, (*tensors, *map(bits_of, scalars)), strict=True))
            supplies |= {"out": out, "scratch": scratch, "counters": block}
            with self._lock:
                self.driver.launched = []
                enqueue(tensors, out, scalars)
                seen = self.driver.launched
            assert [(grid[0], parameters) for _, grid, _, _, parameters in seen] == [
                (x.programs, values(tuple(in_order(x)), supplies) + TRITONS_SCRATCH)
                for x in launches
                if x.programs
            ]
            if interpret:
                interpret(tensors, out, scalars)

        return run


def formats(argument):
    match argument:
        case Constant():
            return []
        case Multiple(value=value) | (int() as value):
            return ["i" if value < 2**31 else "q"]
        case Scalar():
            return ["q"]
        case Pointer():
            return ["Q"]
        case Descriptor(shape=shape):
            return ["128s", *"i" * len(shape), *"q" * len(shape)]
    return [x for item in argument for x in formats(item)]


def values(argument, supplies):
    """What Triton would make of the argument that the public launcher gives it."""
    match argument:
        case Constant():
            return []
        case tuple():
            return [x for item in argument for x in values(item, supplies)]
    bound = bind(argument, supplies)
    match argument:
        case Pointer(tensor="counters"):
            return [bound]
        case Pointer():  # no kernel follows a pointer to nothing
            return [bound.data_ptr() if bound.numel() else mock.ANY]
        case Descriptor():
            return [tensor_map(bound.base.data_ptr()), *bound.shape, *bound.strides]
    return [bound]
