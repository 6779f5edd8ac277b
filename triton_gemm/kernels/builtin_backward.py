"""What the elementwise kernel does in the backward pass of a built-in epilogue."""

import functools

import torch

from triton_gemm.core.device import Device
from triton_gemm.core.operand import TensorSpec
from triton_gemm.core.problem import Problem
from triton_gemm.epilogues import backward, builtin
from triton_gemm.epilogues.description import Epilogue
from triton_gemm.kernels import elementwise
from triton_gemm.kernels.elementwise import Output
from triton_gemm.kernels.launch import Launch

_BIASES = "addend", "up_addend"  # one for each pre-activation


@functools.cache
def biases_of(epilogue: Epilogue) -> tuple[str, ...]:
    return tuple([name for name in epilogue.inputs if name in _BIASES])


@functools.lru_cache(maxsize=1024)
def describe(
    epilogue: Epilogue, shape: tuple[int, ...], dtype: torch.dtype, biases: tuple[str, ...]
) -> tuple[Epilogue, tuple[Output, ...]]:
    """The function, and its outputs: the pre-activations' gradients, and then those of `biases`."""
    whole = [Output(i, tuple(shape), dtype) for i in range(1 + len(epilogue.weights))]
    sums = [Output(_BIASES.index(name), (shape[-1],), dtype) for name in biases]
    return backward.of_builtin(epilogue.activation_name, bool(epilogue.weights)), (*whole, *sums)


def possible_launches(problem: Problem, device: Device) -> list[Launch]:
    """For compiling ahead. Its biases may be trained or frozen."""
    epilogue = problem.epilogue
    dtype = problem.a.dtype if epilogue.outputs else problem.out.dtype
    is_trained = epilogue.outputs or builtin.saves_result(epilogue)
    if not (is_trained and problem.m and problem.n and dtype in elementwise.FLOATS):
        return []
    spec = TensorSpec.contiguous((problem.m, problem.n), dtype)
    described = (describe(epilogue, spec.shape, dtype, x) for x in {(), biases_of(epilogue)})
    return [
        elementwise.launch(function, [spec] * (1 + len(function.inputs)), outputs, device)
        for function, outputs in described
    ]
