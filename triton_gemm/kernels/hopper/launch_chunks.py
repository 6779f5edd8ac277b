"""Divides a long run of waves into chunks, a launch each, so that persistent programs stay in step.

A wave's programs share each block of a and b in L2, as long as they want it at about the same time.
One that falls behind by more than L2 holds must read from DRAM, and so falls further behind, until
the product takes up to twice as long. Each launch lines them all up again.
"""

import math
from itertools import pairwise

from triton_gemm.core.device import Device
from triton_gemm.core.operand import LINE_BYTES, Operand
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config

# A chunk's length at the peak rate. Between chunks the pipelines drain and refill, adding about 1%.
_CHUNK_CLOCKS = 700_000
_MOST_CHUNKS = 256


def of(
    problem: Problem, device: Device, config: Config, tiles: int, programs: int, cluster: int = 1
) -> list[range]:
    """The tiles of each chunk. Only the last may end on a wave that is part empty.

    With a `cluster` of several programs, `programs` and `tiles` count whole clusters.
    """
    waves = -(-tiles // programs)
    count = max(1, min(_wanted(problem, device, config, programs * cluster), waves, _MOST_CHUNKS))
    starts = [chunk * waves // count * programs for chunk in range(count)]
    return [range(*ends) for ends in pairwise([*starts, tiles])]


def _wanted(problem: Problem, device: Device, config: Config, programs: int) -> int:
    m, n = problem.sides
    if problem.groups or m <= config.block_m or n <= config.block_n:
        return 1  # groups have sizes that only the GPU knows, and one row of tiles shares little
    patch_rows = math.sqrt(programs) * (config.block_m + config.block_n)
    if patch_rows * problem.k * problem.a.dtype.itemsize <= device.l2_bytes:
        return 1
    # Tensor cores keep the same pace on every SM. Slow loads, stores or promotions do not.
    if not problem.promotes and all(map(_fills_cache_lines, problem.operands)):
        return 1
    clocks = problem.flops // (device.sm_count * device.flops_per_clock(problem.arithmetic))
    return clocks // _CHUNK_CLOCKS


def _fills_cache_lines(operand: Operand) -> bool:
    """Whether each contiguous row or column starts and ends on a cache line."""
    run = operand.rows if operand.is_column_major else operand.cols
    return operand.pitch_alignment == LINE_BYTES and run * operand.dtype.itemsize % LINE_BYTES == 0
