"""Launches through `kernel[grid](...)`: slower on the host, but any Triton has it."""

from collections.abc import Callable
from dataclasses import replace

import torch
from triton.compiler import CompiledKernel

from triton_gemm.kernels.launch import Descriptor, Launch, Slot
from triton_gemm.runtime.arguments import bind, in_order, is_gluon
from triton_gemm.runtime.libcuda import bind_context


def runner(launch: Launch, kernel: CompiledKernel) -> Callable[..., None]:
    enqueue = kernel[launch.programs, 1, 1]
    arguments = tuple(in_order(launch))

    if gluon := is_gluon(launch):
        # Gluon's descriptors may refuse one of these. Find out while another kernel can be chosen.
        for argument in arguments:
            if isinstance(argument, Descriptor):
                trial = replace(argument, slot=Slot.A, offset=0)
                bind(trial, [torch.empty(0, dtype=argument.dtype, device="cpu")], gluon=True)

    def run(*tensors: torch.Tensor) -> None:
        bind_context()
        enqueue(*bind(arguments, tensors, gluon=gluon))

    return run
