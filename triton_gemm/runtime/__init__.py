"""Compiles and runs launches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton

from triton_gemm.core.device import INTERPRETER, Device, probe_gpu, within_limit
from triton_gemm.core.operand import SCRATCH, TensorSpec
from triton_gemm.internals import torch_internals
from triton_gemm.internals.triton_internals import INTERPRETING as INTERPRETING
from triton_gemm.kernels.launch import COUNTERS, Launch
from triton_gemm.runtime import arguments, compiler, counters, direct, libcuda, public

TRITON_VERSION: str = triton.__version__

Runner = Callable[..., None]  # takes a `Call`'s tensors, out and scalars


class NoLauncher(RuntimeError):
    pass


def device_for(where: torch.device) -> Device | None:
    """What would run the kernels on tensors that are `where`; None if nothing can."""
    if INTERPRETING and where.type in ("cpu", "cuda"):
        return within_limit(INTERPRETER)
    device = probe_gpu(where.index) if where.type == "cuda" else None
    return device if device and compiler.can_target(device) else None


def launcher_name() -> str:
    if INTERPRETING:
        return "interpreter"
    return "direct" if direct.available() else "public"


def load(launches: Sequence[Launch], device: Device, index: int) -> list[Any]:
    """Their compiled kernels, on GPU `index`."""
    return [compiler.load(launch, device, index) for launch in launches]


def prepare(
    launches: Sequence[Launch], device: Device, where: torch.device, names: tuple[str, ...]
) -> Runner:
    """Compile and load the launches, and return a function that runs them.

    `names` are those of the tensors and then the scalars that it will be given.
    It enqueues on the current stream; `where` must be the current device when it is called.
    It raises `torch.OutOfMemoryError`, with nothing written, if it cannot have its scratch.
    """
    # torch's allocator keeps each stream's and each graph's memory apart, so every call asks it.
    scratch_bytes = max((launch.scratch_bytes for launch in launches), default=0)
    spec = TensorSpec.contiguous((scratch_bytes,), torch.uint8)
    allocate = allocator(spec, where) if scratch_bytes else None
    count = max((launch.counters for launch in launches), default=0)
    if device.interpreted:
        zeros = partial(torch.zeros, count, dtype=torch.int32, device=where)
        return _in_turn(list(map(public.interpreted_runner, launches)), names, allocate, zeros)
    kernels = load(launches, device, where.index)
    counter_bytes = counters.block_bytes(count)
    if run := direct.runner(launches, kernels, names, allocate, counter_bytes, where.index):
        return run
    if any(launch.needs_direct_launcher for launch in launches):
        raise NoLauncher("Triton's public launcher cannot run it")
    block = partial(_counter_block, counter_bytes, where.index)
    return _in_turn(list(map(public.runner, launches, kernels)), names, allocate, block)


def _counter_block(size: int, index: int) -> int:
    stream = torch_internals.current_stream(index)
    return size and counters.pool(index).block(size, stream, libcuda.stream_id(stream))


def _in_turn(
    runners: list[Callable[..., None]],
    names: tuple[str, ...],
    allocate: direct.Allocate | None,
    find_counters: Callable[[], torch.Tensor | int],
) -> Runner:
    def run_all(tensors: Sequence[Any], out: torch.Tensor, scalars: Sequence[float] = ()) -> None:
        values = dict(zip(names, (*tensors, *map(arguments.bits_of, scalars)), strict=True))
        values |= {"out": out, SCRATCH: allocate and allocate(), COUNTERS: find_counters()}
        for runner in runners:
            runner(values)

    return run_all


def allocator(spec: TensorSpec, where: torch.device) -> Callable[[], torch.Tensor]:
    """`where` must be the current device when the result is called."""
    if where.type == "cuda":
        return partial(
            torch_internals.empty_on_current_device, spec.shape, spec.strides, spec.dtype
        )
    return partial(torch.empty, spec.shape, dtype=spec.dtype, device=where)
