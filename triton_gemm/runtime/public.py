"""Launches through `kernel[grid](...)`: slower on the host, but any Triton has it."""

from collections.abc import Callable

import torch
from triton.compiler import CompiledKernel

from triton_gemm.kernels.launch import Launch
from triton_gemm.runtime.arguments import bind, in_order, is_gluon


def runner(launch: Launch, kernel: CompiledKernel) -> Callable[..., None]:
    enqueue = kernel[launch.programs, 1, 1]
    arguments = tuple(in_order(launch))

    def run(*tensors: torch.Tensor) -> None:
        bind_context()
        enqueue(*bind(arguments, tensors, gluon=is_gluon(launch)))

    return run


def bind_context() -> None:
    """Give this thread its CUDA context, without which a TMA descriptor cannot be encoded.

    A new thread has none until its first call to the CUDA runtime; this one is legal in capture.
    """
    torch.cuda.is_current_stream_capturing()
