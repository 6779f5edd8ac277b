"""Products that are too thin for tensor cores, whose least tile is 16x8x16: on CUDA cores.

A program multiplies a box of (matrices, rows, columns, depth) element by element, and sums along
the depth once, at the end. With one row and a deep box that is a matrix-vector product, with
enough programs to fill the GPU and no split-K. With a small box it takes many tiny matrices.
"""

import math

import triton
import triton.language as tl

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import resources
from triton_gemm.kernels.addressing import Strided, inside, pointers_to, unravel
from triton_gemm.kernels.arguments import common_arguments, labelled
from triton_gemm.kernels.arithmetic import (
    accumulator_dtype,
    to_tf32,
    widen,
)
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.epilogue import (
    EpilogueArguments,
    Place,
    run_epilogue,
    store,
)
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.launch import Launch
from triton_gemm.kernels.resources import ResourceUsage
from triton_gemm.kernels.scheduler import MAX_COUNT, Tiling, uses_pdl, wait_for_previous_kernel


@triton.jit(repr=labelled("vector_gemm"))
def vector_gemm(
    a: Strided,
    b: Strided,
    up: Strided,
    out: Strided,
    epilogue_args: EpilogueArguments,
    batch: tl.tuple,
    matrices: tl.tensor,
    order: tl.tuple,
    steps: tl.tensor,
    block_batch: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    tf32: tl.constexpr,
    acc_type: tl.constexpr,
    pdl: tl.constexpr,
    epilogue: tl.constexpr,
    label: tl.constexpr,
) -> None:
    width: tl.constexpr = block_n if up is None else block_n // 2
    tiles_m, tiles_n, _ = order
    row_block, tile_n = tl.program_id(0) // tiles_n, tl.program_id(0) % tiles_n
    matrix = row_block // tiles_m * block_batch + tl.arange(0, block_batch)[:, None, None, None]
    rows = row_block % tiles_m * block_m + tl.arange(0, block_m)[None, :, None, None]
    cols = tile_n * width + tl.arange(0, width)[None, None, :, None]
    exists = matrix < matrices

    wait_for_previous_kernel(pdl)
    products = tl.zeros((block_batch, block_m, width, block_k), acc_type)
    up_products = products
    for step in range(steps):
        depth = step * block_k + tl.arange(0, block_k)[None, None, None, :]
        a_block = _load(a, batch, matrix, rows, depth, exists, tf32).to(acc_type)
        products += a_block * _load(b, batch, matrix, depth, cols, exists, tf32).to(acc_type)
        if up is not None:
            up_block = _load(up, batch, matrix, depth, cols, exists, tf32).to(acc_type)
            up_products += a_block * up_block

    boxes = (products,) if up is None else (products, up_products)
    sums = [tl.sum(box, 3, keep_dims=True) for box in boxes]
    place = Place(unravel(matrix, batch), rows, cols, exists)
    store(out, run_epilogue(sums, epilogue_args, epilogue, place), place)


@triton.jit
def _load(
    x: Strided,
    batch: tl.tuple,
    matrix: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    exists: tl.tensor,
    tf32: tl.constexpr,
) -> tl.tensor:
    pointers = pointers_to(x, batch, matrix, rows, cols)
    return to_tf32(widen(tl.load(pointers, exists & inside(x, rows, cols), 0.0)), tf32)


# Rows of (matrices, block_m, block_n, block_k, num_warps).
_BOXES = [
    (1, 1, 4, 1024, 4),
    (1, 1, 1, 2048, 8),
    (1, 1, 16, 128, 4),
    (1, 4, 1, 1024, 4),
    (1, 1, 32, 32, 2),
    (1, 32, 1, 32, 2),
    (1, 4, 4, 64, 2),
    (1, 128, 4, 1, 2),
    (32, 4, 4, 1, 2),
    (16, 8, 8, 1, 4),
]
_SPACE = [
    Config("vector", m, n, k, warps, 1, (("matrices", matrices),) if matrices > 1 else ())
    for matrices, m, n, k, warps in _BOXES
]
_THIN_SIDE, _TINY_SIDE = 4, 8
_DEEP = 128


class VectorFamily(Family):
    name = "vector"
    sums_alike = True

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.a.dtype.itemsize == 1 or problem.groups:
            return "takes no groups and no 8-bit operands"
        if min(problem.m, problem.n) > _THIN_SIDE and max(problem.m, problem.n) > _TINY_SIDE:
            return f"takes up to {_THIN_SIDE} rows or columns, or up to {_TINY_SIDE} of each"
        if problem.flops == 0:
            return "takes no empty operand"
        if max(problem.k, problem.matrices * math.prod(problem.sides)) > MAX_COUNT:
            return "counts in 32 bits, and this product is too large"
        return None

    def space(self, problem: Problem, device: Device) -> list[Config]:
        """A box that is long along K needs K-major operands, or its loads would not coalesce."""
        a_is_deep, b_is_deep = problem.a.col_stride == 1, problem.b.row_stride == 1

        def suits(config: Config) -> bool:
            if config.block_n < problem.products:
                return False
            if config.block_batch > 1:
                return bool(problem.batch)
            if config.block_k < _DEEP:
                return True
            return (a_is_deep or config.block_m == 1) and (b_is_deep or config.block_n == 1)

        return list(filter(suits, _SPACE))

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        """Room for Triton to convert one box from one register layout to another."""
        return _box(config) * accumulator_dtype(problem, device).itemsize + resources.BARRIER_BYTES

    def usage(self, problem: Problem, device: Device, config: Config) -> ResourceUsage:
        a, b, out = problem.operands
        share = config.block_batch / (32 * config.num_warps)
        a_vector = a.vector if a.col_stride == 1 and config.block_k > 1 else 1
        b_vector = b.vector if b.row_stride == 1 and config.block_k > 1 else 1
        loads = share * config.block_k * (config.block_m / a_vector + config.block_n / b_vector)
        products = _box(config) / (32 * config.num_warps)
        registers = products * accumulator_dtype(problem, device).itemsize / 4 + loads + 28
        return ResourceUsage(
            path=_path(config),
            resident=resources.resident_programs(device, config, 0, registers),
            prefetched=0,
            feed=products * config.num_warps / 4,
            loads=loads,
            stores=share * config.block_m * config.block_n / out.vector,
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        arguments = common_arguments(problem, device, config) | {"matrices": problem.matrices}
        programs = Tiling.of(problem, config).tiles
        return [Launch(vector_gemm, programs, arguments, config.num_warps, 1, uses_pdl(device))]


def _path(config: Config) -> str:
    if config.block_batch > 1:
        return "vector, tiny"
    return "vector, shallow" if config.block_k < _DEEP else "vector"


def _box(config: Config) -> int:
    return config.block_batch * config.block_m * config.block_n * config.block_k


FAMILY = VectorFamily()
