"""What a config costs one SM, in clocks. The families state it, and the cost model adds it up.

The constants here and in the families were fitted to timings of random shapes on an H100.
"""

from typing import NamedTuple

from triton_gemm.device import Device
from triton_gemm.kernels.config import Config
from triton_gemm.problem import Operand, Problem

# Shared memory beside the blocks: the pipeline's barriers, and padding.
BARRIER_BYTES = 1024

LOAD_LATENCY = 1300.0
_STORE_BYTES_PER_CLOCK = 23.0
_OFF_SECTOR_COST = 0.41
_LINE_BYTES = 128
_SECTOR_BYTES = 32


class Pace(NamedTuple):
    """`busy` clocks keep the SM's other programs waiting; `alone` clocks include stalls, which
    those programs can fill."""

    resident: int  # programs that share an SM
    step_busy: float  # for each step along K
    step_alone: float
    tile_busy: float  # for each tile, outside its steps
    tile_alone: float


def overlapped(first: float, second: float) -> float:
    """The time for two things that run at once: a little over the longer when they are close."""
    return (first**6 + second**6) ** (1 / 6)


def stage_bytes(problem: Problem, config: Config) -> int:
    """The blocks of a and b that one step reads."""
    return (config.block_m + config.block_n) * config.block_k * problem.a.dtype.itemsize


def results_per_thread(config: Config) -> float:
    return config.block_m * config.block_n / (32 * config.num_warps)


def resident_programs(device: Device, config: Config, shared_bytes: int, registers: float) -> int:
    """How many programs fit one SM, whose driver keeps 1 KiB of shared memory for each."""
    by_shared = (device.shared_bytes + 1024) // (shared_bytes + 1024)
    by_registers = int(65536 // (min(registers, 255) * 32 * config.num_warps))
    return max(1, min(by_shared, by_registers))


def math_clocks(problem: Problem, device: Device, config: Config) -> float:
    """One step's arithmetic at the SM's peak."""
    flops = 2 * config.block_m * config.block_n * config.block_k
    return flops / device.flops_per_clock(problem.arithmetic)


def step_lines(problem: Problem, config: Config) -> float:
    """The cache lines that one step asks L2 for."""
    a_lines = _lines(problem.a, config.block_m, config.block_k)
    return a_lines + _lines(problem.b, config.block_k, config.block_n)


def store_clocks(problem: Problem, config: Config) -> float:
    results = min(config.block_m, problem.m) * min(config.block_n, problem.n)
    return results * problem.out.dtype.itemsize / _STORE_BYTES_PER_CLOCK


def _lines(operand: Operand, rows: int, cols: int) -> float:
    runs, length, pitch = rows, cols, operand.row_stride
    if operand.row_stride == 1:
        runs, length, pitch = cols, rows, operand.col_stride
    size = operand.dtype.itemsize
    lines = runs * max(1, length * size / _LINE_BYTES)
    return lines * (1 + _OFF_SECTOR_COST) if pitch * size % _SECTOR_BYTES else lines
