"""The arguments that several kernels take, under the same names."""

from collections.abc import Callable
from typing import Any

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.arithmetic import accumulator_dtype, as_triton, tf32_rounding
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.embedding import source
from triton_gemm.kernels.epilogue import epilogue_arguments
from triton_gemm.kernels.launch import ABSENT, Argument, Constant
from triton_gemm.kernels.scheduler import Tiling, order_of


def common_arguments(problem: Problem, device: Device, config: Config) -> dict[str, Argument]:
    """A kernel gets only those that it has a parameter for. A family may override any of them."""
    tiling, tensors = Tiling.of(problem, config), ("a", "b", "up", "out")
    return {
        **{name: source(x) if (x := getattr(problem, name)) else ABSENT for name in tensors},
        **{f"block_{x}": Constant(getattr(config, f"block_{x}")) for x in ("batch", "m", "n", "k")},
        **epilogue_arguments(problem),
        "batch": problem.batch,
        "order": order_of(problem, config),
        "steps": tiling.steps,
        "tf32": Constant(tf32_rounding(problem, device)),
        "acc_type": Constant(as_triton(accumulator_dtype(problem, device))),
        "label": label(problem, config),
    }


def label(problem: Problem, config: Config, arithmetic: str = "") -> Constant:
    """What a profiler shows after the kernel's name, such as `bf16_128x256x64_bias_gelu`.

    It names only what is compiled in anyway, so it causes no extra compile.
    """
    block = f"{config.block_m}x{config.block_n}x{config.block_k}"
    return Constant("_".join([arithmetic or problem.arithmetic, block, *problem.words]))


def labelled(kernel: str) -> Callable[[Any], str]:
    """For `repr=` of a kernel that takes a `label`."""
    return lambda specialisation: f"{kernel}_{specialisation.constants['label']}"
