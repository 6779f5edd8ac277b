"""Copies operands with a slow layout into padded rows or columns, before any family runs.

TMA cannot address rows that are off 16-byte boundaries, and pointers read them an element at a
time, once for every tile that needs them. The copy pays for those narrow reads only once.
It also transposes an operand whose instructions need the other layout, and aligns a heavily reused
operand to 32-byte sectors.
"""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_gemm.core.device import Device
from triton_gemm.core.operand import (
    LINE_BYTES,
    SECTOR_BYTES,
    VECTOR_BYTES,
    Operand,
    TensorSpec,
    round_up,
)
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.addressing import inside, pointers_to, strided
from triton_gemm.kernels.launch import ABSENT, Argument, Constant, Launch
from triton_gemm.kernels.padded import Padded, float32_room
from triton_gemm.kernels.scheduler import MAX_COUNT, uses_pdl, wait_for_previous_kernel

_BLOCK_ELEMENTS = tl.constexpr(4096)
_WIDE_BLOCK, _SQUARE_BLOCK, _NARROW_BLOCK = 256, 64, 32  # columns
_NUM_WARPS = 4
USES_FOR_A_COPY = 2048  # results that each element must feed to repay aligning it to sectors

# The values of a config's option "repack". They differ where transposing either operand would do.
USUAL, TRANSPOSING_A = WAYS = 1, 2


@triton.jit
def repack(
    first: tl.tuple,
    second: tl.tuple,
    first_blocks: tl.tensor,
    first_block_cols: tl.constexpr,
    second_block_cols: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """One launch for both operands, since a launch costs the host more than a small copy."""
    wait_for_previous_kernel(pdl)
    if tl.program_id(0) < first_blocks:
        _copy_block(tl.program_id(0), first, first_block_cols)
    elif second is not None:
        _copy_block(tl.program_id(0) - first_blocks, second, second_block_cols)


@triton.jit
def _copy_block(block: tl.tensor, argument: tl.tuple, block_cols: tl.constexpr) -> None:
    source, copy, batch, blocks_down, blocks_across = argument
    block_rows: tl.constexpr = _BLOCK_ELEMENTS // block_cols
    row_block, across = block // blocks_across, block % blocks_across
    matrix, down = row_block // blocks_down, row_block % blocks_down
    rows = down * block_rows + tl.arange(0, block_rows)[:, None]
    cols = across * block_cols + tl.arange(0, block_cols)[None, :]
    pointers = pointers_to(source, batch, matrix, rows, cols)
    values = tl.load(pointers, inside(source, rows, cols), 0.0)
    tl.store(pointers_to(copy, batch, matrix, rows, cols), values, inside(copy, rows, cols))


class _Copy(NamedTuple):
    """The copy of one operand. A column-major copy is viewed transposed, so it stores rows."""

    source: Operand
    padded: Padded
    transposed: bool
    block: tuple[int, int]
    offset: int = 0  # of the copy, in scratch

    @classmethod
    @functools.lru_cache(maxsize=64)  # planning a call asks several times
    def of(cls, operand: Operand, batch: tuple[int, ...], transposes: bool) -> "_Copy":
        by_columns = operand.is_column_major != transposes
        source = operand.transposed() if by_columns else operand
        block_cols = _WIDE_BLOCK if source.cols > 4 * _NARROW_BLOCK else _NARROW_BLOCK
        block_cols = _SQUARE_BLOCK if transposes else block_cols
        padded = Padded.like(source, batch, source.dtype, by_columns=False)
        return cls(source, padded, by_columns, (_BLOCK_ELEMENTS.value // block_cols, block_cols))

    @property
    def result(self) -> Operand:
        source, copy = self.source, self.padded.operand
        copy = replace(copy, format=source.format, offset=self.offset, scales=source.scales)
        return copy.transposed() if self.transposed else copy

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.source.rows // self.block[0]), -(-self.source.cols // self.block[1])

    @property
    def blocks(self) -> int:
        return math.prod(self.padded.batch + self.grid)

    @property
    def end(self) -> int:
        return round_up(self.offset + self.padded.bytes, LINE_BYTES)

    def argument(self) -> Argument:
        target = strided(replace(self.padded.operand, offset=self.offset))
        return strided(self.source, wide=False), target, self.padded.batch, *self.grid


@functools.lru_cache(maxsize=16)
def _copies(problem: Problem, way: int) -> dict[str, _Copy]:
    """The copies to make, keyed by the operand's name: a, b or up."""
    transposed = _needing_a_transpose(problem)
    if way == TRANSPOSING_A:
        if not (transposed and _may_transpose_a_instead(problem)):
            return {}
        transposed = ("a",)
    if problem.flops == 0:
        return {}
    inputs = {name: x for name in ("a", "b", "up") if (x := getattr(problem, name))}
    wanted = [n for n, x in inputs.items() if n in transposed or x.alignment < VECTOR_BYTES]
    if not (wanted := wanted or _off_sectors(problem, inputs)):
        return {}
    if problem.split_length and problem.a.dtype.itemsize > 2:  # it might reorder their sums
        return {}
    copies, end = {}, 0
    for name in wanted:
        if not _repeats_elements(inputs[name]):
            copy = _Copy.of(inputs[name], problem.batch, name in transposed)
            copies[name] = copy._replace(offset=end)
            end = copies[name].end
    if problem.precision and end > float32_room(problem):
        return {}
    counts = (problem.m, problem.n, problem.k, sum(copy.blocks for copy in copies.values()))
    return copies if max(counts) <= MAX_COUNT else {}


def _off_sectors(problem: Problem, inputs: dict[str, Operand]) -> list[str]:
    """Rows that start in mid-sector take TMA 1.5 times as long, so a much-used operand repays a
    copy. Copying one is enough: the arithmetic then hides the other's loads."""
    if problem.groups or problem.arithmetic in ("fp32", "fp64"):  # arithmetic hides their loads
        return []
    m, n = problem.sides
    uses = {
        name: n if name == "a" else m
        for name, operand in inputs.items()
        if operand.pitch_alignment < SECTOR_BYTES
        and _Copy.of(operand, problem.batch, False).result.pitch_alignment >= SECTOR_BYTES
    }
    if (most := max(uses.values(), default=0)) < USES_FOR_A_COPY:
        return []
    return ["a"] if uses.get("a") == most else [name for name in uses if name != "a"]


def _needing_a_transpose(problem: Problem) -> tuple[str, ...]:
    a_is_k_major, b_is_k_major = not problem.a.is_column_major, problem.b.is_column_major
    # Tensor cores read bytes only K-major. TMA can end a group at any row, but not within one.
    if problem.a.dtype.itemsize == 1:
        return ("a",) * (not a_is_k_major) + ("b",) * (not b_is_k_major)
    if problem.packing or (problem.groups and problem.groups.side == "m"):
        return ("a",) * (not a_is_k_major)
    if problem.groups:
        return ("a",) * a_is_k_major + ("b",) * b_is_k_major
    if problem.precision == "tf32":  # wgmma needs one K-major operand
        wrong = not (a_is_k_major or b_is_k_major) and problem.k > 1
    else:  # on CUDA cores a warp's lanes take neighbouring columns, which would share a bank
        wrong = problem.precision is not None and b_is_k_major and problem.n > 1
    return ("b", "up") * wrong


def _may_transpose_a_instead(problem: Problem) -> bool:
    """Not if b is copied anyway, or is a gate's, which must be K-major."""
    if problem.precision != "tf32" or problem.groups or _repeats_elements(problem.a):
        return False
    return problem.b.alignment == VECTOR_BYTES and not problem.up


def _repeats_elements(operand: Operand) -> bool:
    """True of an expanded or unfolded matrix, whose copy could be far larger than its storage."""
    matrix = TensorSpec((operand.rows, operand.cols), operand.strides[-2:], operand.dtype)
    return matrix.span < operand.rows * operand.cols


@functools.lru_cache(maxsize=16)
def repacked(problem: Problem, way: int) -> Problem | None:
    """The problem that is left after the copy; None if there is nothing to copy."""
    if not (copies := _copies(problem, way)):
        return None
    results: dict[str, Any] = {name: copy.result for name, copy in copies.items()}
    return replace(problem, scratch_bytes=max(copy.end for copy in copies.values()), **results)


def only_on_request(problem: Problem) -> bool:
    """Aligned K-major 8-bit operands take no memory for a copy, unless a config asks for one."""
    if problem.a.dtype.itemsize > 1 or _needing_a_transpose(problem):
        return False
    return problem.a.alignment == problem.b.alignment == VECTOR_BYTES


def traffic(problem: Problem, way: int) -> tuple[int, int]:
    """The bytes that the copy reads and writes, and its programs."""
    copies = _copies(problem, way).values()
    return sum(2 * copy.padded.bytes for copy in copies), sum(copy.blocks for copy in copies)


def launches(problem: Problem, way: int, device: Device) -> list[Launch]:
    """The copies, two to a launch."""

    def copying(pair: list[_Copy]) -> Launch:
        arguments: dict[str, Argument] = {
            "first": pair[0].argument(),
            "second": pair[1].argument() if len(pair) > 1 else ABSENT,
            "first_blocks": pair[0].blocks,
            "first_block_cols": Constant(pair[0].block[1]),
            "second_block_cols": Constant(pair[-1].block[1]),
        }
        blocks = sum(copy.blocks for copy in pair)
        return Launch(repack, blocks, arguments, _NUM_WARPS, 1, uses_pdl(device), pair[-1].end)

    copies = list(_copies(problem, way).values())
    return [copying(copies[first : first + 2]) for first in range(0, len(copies), 2)]
