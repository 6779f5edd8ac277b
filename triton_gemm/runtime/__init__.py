"""Compiles and runs launches. Triton's internals are known here alone, Gluon's aside."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton

from triton_gemm.core.device import INTERPRETER, Device, probe_gpu, within_limit
from triton_gemm.core.operand import TensorSpec
from triton_gemm.fusion import Fusion
from triton_gemm.internals import torch_internals
from triton_gemm.kernels.launch import Launch
from triton_gemm.runtime import compiler, counters, direct, libcuda, public

# `@triton.jit` read this when the kernels were imported, so a later change has no effect.
INTERPRETING: bool = triton.knobs.runtime.interpret
TRITON_VERSION: str = triton.__version__

Runner = Callable[..., None]  # takes a, b, out, and a `Fusion` if the problem has an epilogue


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


def prepare(launches: Sequence[Launch], device: Device, where: torch.device) -> Runner:
    """Compile and load the launches, and return a function that runs them.

    It enqueues on the current stream; `where` must be the current device when it is called.
    It raises `torch.OutOfMemoryError`, with nothing written, if it cannot have its scratch.
    """
    # torch's allocator keeps each stream's and each graph's memory apart, so every call asks it.
    scratch_bytes = max((launch.scratch_bytes for launch in launches), default=0)
    spec = TensorSpec.contiguous((scratch_bytes,), torch.uint8)
    allocate = allocator(spec, where) if scratch_bytes else None
    count = max((launch.counters for launch in launches), default=0)
    if device.interpreted:
        from triton_gemm.runtime import interpreter  # it imports NumPy and Triton's interpreter

        zeros = partial(torch.zeros, count, dtype=torch.int32, device=where)
        return _in_turn(list(map(interpreter.runner, launches)), allocate, zeros)
    kernels = [compiler.load(launch, device, where.index) for launch in launches]
    counter_bytes = counters.block_bytes(count)
    if run := direct.runner(launches, kernels, allocate, counter_bytes, where.index):
        return run
    block = partial(_counter_block, counter_bytes, where.index)
    return _in_turn(list(map(public.runner, launches, kernels)), allocate, block)


def _counter_block(size: int, index: int) -> int:
    stream = torch_internals.current_stream(index)
    return size and counters.pool(index).block(size, stream, libcuda.stream_id(stream))


def _in_turn(
    runners: list[Callable[..., None]],
    allocate: direct.Allocate | None,
    find_counters: Callable[[], torch.Tensor | int],
) -> Runner:
    def run_all(
        a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, fusion: Fusion | None = None
    ) -> None:
        scratch, stream = None if allocate is None else allocate(), None
        supplies = fusion.supplies() if fusion else ()
        tensors = (a, b, out, scratch, find_counters(), stream, *supplies)
        for runner in runners:
            runner(*tensors)

    return run_all


def allocator(spec: TensorSpec, where: torch.device) -> Callable[[], torch.Tensor]:
    """`where` must be the current device when the result is called."""
    if where.type == "cuda":
        return partial(
            torch_internals.empty_on_current_device, spec.shape, spec.strides, spec.dtype
        )
    return partial(torch.empty, spec.shape, dtype=spec.dtype, device=where)
