"""A config and a problem as the numbers that the cost model's formula reads.

Any field here may be an array, with an element for each design or for each measurement.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from triton_gemm.core.device import Device
from triton_gemm.core.embedding import as_real
from triton_gemm.core.operand import LINE_BYTES, SECTOR_BYTES, Operand
from triton_gemm.core.problem import Problem
from triton_gemm.epilogues import program
from triton_gemm.kernels import repack
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.resources import ResourceUsage

_LARGEST_UNIT = 64
_READING_CLOCKS = 0.08  # SM clocks per output element, for each matrix that the epilogue reads
_WAITING_CLOCKS = 0.45  # more, if the epilogue loads one itself, a few elements at a time


class Sizes(NamedTuple):
    m: Any
    n: Any
    k: Any
    matrices: Any
    read_bytes: Any
    written_bytes: Any
    copied_bytes: Any  # if the operands are repacked
    copied_blocks: Any
    transposed_bytes: Any  # if repacking also transposes a
    transposed_blocks: Any

    @classmethod
    def of(cls, problem: Problem) -> "Sizes":
        if not problem.symmetric and (short := rounded_rows(problem.m) - problem.m):
            problem = problem.with_rows(problem.m + short)
            if (a := problem.a).row_stride == 1 and a.col_stride:
                # Longer columns must not seem to overlap.
                problem = replace(problem, a=replace(a, col_stride=a.col_stride + _LARGEST_UNIT))
        problem = as_real(problem)
        written = problem.matrices * problem.m * problem.n * problem.out.dtype.itemsize
        sizes = (*problem.sides, max(problem.k, 1), problem.matrices)
        if problem.groups:
            written, sizes = _as_a_batch(problem, written)
        copied = (count for way in repack.WAYS for count in repack.traffic(problem, way))
        traffic = (max(problem.bytes_moved - written, 1), written, *copied)
        return cls(*map(float, sizes + traffic))


def rounded_rows(m: int) -> int:
    """M rounded up to five significant bits or a multiple of 64, so most new M hit the cache."""
    return m + -m % min(_LARGEST_UNIT, 1 << max(0, m.bit_length() - 5))


def _as_a_batch(problem: Problem, written: int) -> tuple[int, tuple[int, int, int, int]]:
    """Group sizes are on the GPU, so use the mean, plus 1 since few groups end on a full block."""
    (m, n), k, count = problem.sides, max(problem.k, 1), max(problem.matrices, 1)
    if problem.groups and problem.groups.side == "k":
        return written, (m, n, k // count + 1, count)
    return written // count, (m // count + 1, n, k, count)


class Block(NamedTuple):
    """The memory layout of one K step's block of an operand, as runs of contiguous elements."""

    k_major: Any  # whether the runs go along K
    run: Any  # the elements in one run
    line: Any  # how many elements one cache-line request fetches
    lines: Any  # how many such requests the block takes
    off_line: Any  # 0 if the runs start on a cache line, and up to 1 the further they are from it
    off_sector: Any

    @classmethod
    def of(cls, operand: Operand, side: int, config: Config) -> "Block":
        """`operand` has K as its columns."""
        k_major = operand.row_stride != 1
        run = config.block_k if k_major else side
        line = min(run, LINE_BYTES // operand.dtype.itemsize)
        lines = config.block_batch * side * config.block_k / line
        return cls(k_major, run, line, lines, *_misalignment(operand))


class Features(NamedTuple):
    """All that the formula knows of a config."""

    a: Block
    b: Block
    usage: ResourceUsage
    block_batch: Any
    block_m: Any
    block_n: Any
    block_k: Any
    warps: Any
    math: Any  # a step's clocks at the SM's peak
    element_bytes: Any
    finish: Any  # the epilogue's clocks for each accumulator element
    out_bytes: Any  # bytes stored for each accumulator element
    out_off_line: Any
    out_off_sector: Any
    repacks: Any
    transposes_a: Any
    ping_pong: Any

    @classmethod
    def of(
        cls, problem: Problem, device: Device, config: Config, usage: ResourceUsage
    ) -> "Features":
        block = (config.block_batch, config.block_m, config.block_n, config.block_k)
        rate = device.flops_per_clock(problem.arithmetic)
        if usage.splits_operands:
            rate = device.flops_per_clock("fp16") // 3
        results = (1 + usage.mirrors) / problem.products  # for each accumulator element
        return cls(
            Block.of(problem.a, config.block_m, config),
            Block.of(problem.b.transposed(), config.block_n, config),
            usage,
            *block,
            config.num_warps,
            2 * math.prod(block) / rate,
            problem.a.dtype.itemsize,
            _epilogue_clocks(problem, usage) * results,
            problem.out.dtype.itemsize * results,
            *_misalignment(problem.out),
            config.option("repack") > 0,
            config.option("repack") == repack.TRANSPOSING_A,
            config.ping_pong,
        )


def _epilogue_clocks(problem: Problem, usage: ResourceUsage) -> float:
    """For each result. A user's further outputs count as the matrices that are read do."""
    epilogue = problem.epilogue
    matrices = problem.matrices_read + len(epilogue.outputs) * program.is_traced(epilogue)
    waits = problem.has_unstaged_input and not usage.arrangement  # the cluster kernel loads early
    reading = _READING_CLOCKS * matrices + _WAITING_CLOCKS * waits
    return epilogue.clocks + epilogue.activation.clocks + reading


def stacked(rows: list[Any]) -> Any:
    """One named tuple of arrays, from a list of named tuples, which may nest."""
    if isinstance(rows[0], tuple):
        return type(rows[0])(*(stacked(list(column)) for column in zip(*rows, strict=True)))
    return np.array(rows, dtype=object if isinstance(rows[0], str) else np.float64)


def _misalignment(operand: Operand) -> tuple[float, float]:
    aligned = operand.pitch_alignment
    return 1 - aligned / LINE_BYTES, max(0, 1 - aligned / SECTOR_BYTES)
