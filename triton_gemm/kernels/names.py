"""What a profiler calls a binary, such as `gluon_gemm_bf16_128x256x64_bias_gelu`."""

from collections.abc import Callable
from typing import Any

from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.launch import Constant


def label(problem: Problem, config: Config, arithmetic: str = "") -> Constant:
    """A kernel's `label`. It tells only of what is compiled in anyway, so it costs no binary."""
    block = f"{config.block_m}x{config.block_n}x{config.block_k}"
    return Constant("_".join([arithmetic or problem.arithmetic, block, *problem.words]))


def labelled(kernel: str) -> Callable[[Any], str]:
    """For `repr=` of a kernel that takes a `label`."""
    return lambda specialisation: f"{kernel}_{specialisation.constants['label']}"
