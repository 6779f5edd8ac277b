"""Compiles and runs launches. The only code that knows Triton's internals and versions."""

from collections.abc import Callable, Sequence

import torch
import triton

from triton_gemm.device import INTERPRETER, Device, probe_gpu
from triton_gemm.kernels.launch import Launch
from triton_gemm.runtime import compiler, direct, public

# `@triton.jit` read this when the kernels were imported, so a later change has no effect.
INTERPRETING: bool = triton.knobs.runtime.interpret
TRITON_VERSION: str = triton.__version__

Runner = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]


def device_for(where: torch.device) -> Device | None:
    """What would run the kernels on tensors that are `where`; None if nothing can."""
    if INTERPRETING and where.type in ("cpu", "cuda"):
        return INTERPRETER
    return probe_gpu(where.index) if where.type == "cuda" else None


def launcher_name() -> str:
    if INTERPRETING:
        return "interpreter"
    return "direct" if direct.available() else "public"


def prepare(launches: Sequence[Launch], device: Device, where: torch.device) -> Runner:
    """Compile and load the launches, and return `run(a, b, out)`.

    `run` enqueues on the current stream; `where` must be the current device when it is called.
    """
    runners = [_prepare_one(launch, device, where) for launch in launches]
    if len(runners) == 1:
        return runners[0]

    def run_all(*tensors: torch.Tensor) -> None:
        for runner in runners:
            runner(*tensors)

    return run_all


def _prepare_one(launch: Launch, device: Device, where: torch.device) -> Runner:
    if device.interpreted:
        from triton_gemm.runtime import interpreter  # it imports NumPy and Triton's interpreter

        return interpreter.runner(launch)
    kernel = compiler.load(launch, device, where.index)
    if direct.supports(kernel):
        return direct.runner(launch, kernel, where.index)
    return public.runner(launch, kernel)
