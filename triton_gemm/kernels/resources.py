"""What a config asks of one SM, as counts. The families state them; the cost model prices them."""

from typing import Any, NamedTuple

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.kernels.config import Config

# Shared memory beside the blocks: the pipeline's barriers, and padding.
BARRIER_BYTES = 1024
WGMMA_ROWS = 64

_SHARED_BYTES_PER_CLOCK = 128


class ResourceUsage(NamedTuple):
    """Counts that may depend on a problem's dtypes, layouts and alignment, but not on its sizes."""

    path: str  # which of the cost model's sets of weights applies
    resident: int  # programs, or ping-pong consumers, that share an SM
    prefetched: int  # the steps that are loaded ahead
    feed: float  # clocks that a step takes to read its operands from shared memory
    loads: float  # instructions for each thread and step
    stores: float  # instructions for each thread and tile
    split_programs: int = 0  # programs on each SM that may share a split K; 0 for no split-K
    split_cost: float = 1.0  # from `stream_k.split_cost`
    splits_operands: bool = False  # earlier launches split float32 into 16-bit parts
    shifts_edges: bool = False  # edge tiles move back inside the result (`hopper/edges.py`)
    mirrors: bool = False  # it computes one triangle, and stores each tile twice
    niche: float = 0  # up to 1: it wins on few sizes, so must win by enough to repay compiling it
    arrangement: Any = ()  # of a tile that each launch fits (`hopper/cluster/geometry.py`)


def stage_bytes(problem: Problem, config: Config) -> int:
    """One pipeline stage: the blocks of a and b that one step along K reads."""
    bits = config.block_m * problem.a.format.bits + config.block_n * problem.b.format.bits
    return bits * config.block_k // 8


def regrouped_bytes(problem: Problem) -> int:
    """Shared memory for each result in a layout conversion. With an epilogue it is unrounded."""
    return max(problem.out.dtype.itemsize, 0 if problem.epilogue is PLAIN else 4)


def results_per_thread(config: Config) -> float:
    return config.block_m * config.block_n / (32 * config.num_warps)


def feed_clocks(problem: Problem, config: Config, rows: int, cols: int) -> float:
    """Clocks of shared-memory reads in a step, if an MMA reads `rows` of a and `cols` of b."""
    reads = config.block_m * config.block_n / (rows * cols) * (rows + cols) * config.block_k
    return reads * problem.a.dtype.itemsize / _SHARED_BYTES_PER_CLOCK


def resident_programs(device: Device, config: Config, shared_bytes: int, registers: float) -> int:
    """How many programs fit one SM, whose driver keeps 1 KiB of shared memory for each."""
    by_shared = (device.shared_bytes + 1024) // (shared_bytes + 1024)
    by_registers = int(65536 // (min(registers, 255) * 32 * config.num_warps))
    return max(1, min(by_shared, by_registers, 64 // config.num_warps, 32))
