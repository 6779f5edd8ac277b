"""Estimates the time that torch's own kernels take, to say where ours should win.

It is a roofline with a fixed cost. cuBLAS reaches a different share of the peak on each kind of
product, so each kind has its own weights. `python -m bench.fit_baseline` fits them on an H100.
"""

import functools
import json
import math
import operator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from triton_gemm.core.device import PRESETS, Device
from triton_gemm.core.operand import VECTOR_BYTES
from triton_gemm.core.problem import Problem

WEIGHTS = Path(__file__).parent / "tables" / "baseline.json"

_SURE_WIN = 2.0
# The sizes of a batch, such as attention's, often change with every call. Under this roofline, it
# would not repay the millisecond that planning it takes.
_SMALLEST_BATCH_US = 10.0
_MANY_MATRICES = 4096  # cuBLAS's time then grows with their number, however small they are
# An adapter adds some twenty short products to a model, and each new length needs plans for all.
_HIGHEST_RANK, _NARROWEST_LAYER, _SHORT_ADAPTER_US = 64, 256, 15.0
_COPY_LAUNCH_US = 1.5
_COPIES_EVERY_ADDEND = torch.__version__ < "2.14"  # later ones pass a row-major matrix to cuBLAS


class Weights(NamedTuple):
    fixed_us: float = 4.0
    arithmetic: float = 1.5  # times the time at the GPU's peak
    memory: float = 1.2  # likewise
    matrix_us: float = 0.002  # each matrix of a batch takes a tile, however small it is
    margin: float = math.inf  # we win if the estimates' ratio is over this


class Amounts(NamedTuple):
    matrices: int
    flops: int
    bytes_moved: int


def kind_of(problem: Problem) -> str:
    """What decides which family of its kernels cuBLAS runs."""
    arithmetic = problem.arithmetic.replace("bf16", "fp16")
    if problem.groups:
        return f"{arithmetic}, grouped"
    words = [arithmetic] + ["unaligned"] * _is_unaligned(problem)
    return ", ".join(words + ["batched"] * (problem.matrices > 1))


def rooflines_us(problem: Problem, device: Device) -> tuple[float, float]:
    """The arithmetic and the traffic, each at the GPU's peak."""
    flops_per_us, bytes_per_us = _peaks(problem, device)
    return problem.flops / flops_per_us, problem.bytes_moved / bytes_per_us


def estimate(weights: Weights, arithmetic_us: Any, memory_us: Any, matrices: Any) -> Any:
    """For numbers or arrays. No limit hides another wholly where they are about equal."""
    limits = weights.arithmetic * arithmetic_us, weights.memory * memory_us
    return weights.fixed_us + sum(x**2 for x in (*limits, weights.matrix_us * matrices)) ** 0.5


def torch_us(problem: Problem, device: Device) -> float:
    return estimate(_weights_for(problem), *rooflines_us(problem, device), problem.matrices)


def addend_copy_us(problem: Problem, device: Device) -> float:
    """cuBLAS adds to its result, so torch first copies an addend there, unless it is a bias."""
    addend = next((x for x in problem.inputs if (x.tensor, x.form) == ("addend", "matrix")), None)
    if not addend or not (_COPIES_EVERY_ADDEND or problem.batch or addend.is_column_major):
        return 0
    moved = 2 * problem.matrices * problem.m * problem.n * problem.out.dtype.itemsize
    return _COPY_LAUNCH_US + _weights_for(problem).memory * moved / _peaks(problem, device)[1]


def small_batch_limits(problem: Problem, device: Device) -> Amounts:
    """A batch with the problem's dtype and precision is small if it is under all three."""
    return Amounts(_MANY_MATRICES, *(int(_SMALLEST_BATCH_US * x) for x in _peaks(problem, device)))


def is_small_batch(problem: Problem, device: Device) -> bool:
    if problem.matrices < 2 or problem.groups:
        return False
    amounts = problem.matrices, problem.flops, problem.bytes_moved
    return all(map(operator.lt, amounts, small_batch_limits(problem, device)))


def is_outer_product(problem: Problem) -> bool:
    """Every rotary embedding has one, whose length would need a binary for each alignment."""
    return problem.k == 1


def is_short_adapter(problem: Problem, device: Device) -> bool:
    """A product with a thin weight, such as LoRA's, or one that gives that weight's gradient."""
    rank, width = sorted((problem.m if problem.is_weight_gradient else problem.k, problem.n))
    is_thin = 1 < rank <= _HIGHEST_RANK and width >= _NARROWEST_LAYER and not problem.batch
    return is_thin and torch_us(problem, device) < _SHORT_ADAPTER_US


def is_measured(device: Device) -> bool:
    return device.name == PRESETS["h100"].name


def wins(problem: Problem, ratio: float) -> bool:
    """By torch's estimate over ours, on the GPU that the weights were fitted on."""
    return ratio > _weights_for(problem).margin


def surely_wins(problem: Problem, device: Device, ratio: float) -> bool:
    """On any GPU: by far, and because cuBLAS uses a slower part of the hardware than we do."""
    has_slow_loads = problem.a.dtype.itemsize == 2 and _is_unaligned(problem)
    has_cuda_cores = problem.precision == "fp32" and device.architecture.has_wgmma
    return (has_slow_loads or has_cuda_cores) and ratio > _SURE_WIN and wins(problem, ratio)


@functools.cache
def fitted_weights() -> dict[str, Weights]:
    return {kind: Weights(**values) for kind, values in json.loads(WEIGHTS.read_text()).items()}


def _peaks(problem: Problem, device: Device) -> tuple[float, float]:
    """Flops and bytes in a microsecond."""
    return device.flops_per_us(problem.arithmetic), 1000 * device.memory_gb_per_s


def _weights_for(problem: Problem) -> Weights:
    return fitted_weights().get(kind_of(problem), Weights())


def _is_unaligned(problem: Problem) -> bool:
    """cuBLAS's fast kernels for tensor cores load and store 16 bytes at a time."""
    on_cuda_cores = problem.precision in ("fp32", "ieee")
    return not on_cuda_cores and any(x.alignment < VECTOR_BYTES for x in problem.operands)
