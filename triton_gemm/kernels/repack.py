"""Copies operands with a slow layout into padded rows or columns, before any family runs.

TMA cannot address rows that are off 16-byte boundaries, and pointers read them an element at a
time, once for every tile that needs them. The copy pays for those narrow reads only once.
It also transposes an operand whose instructions need the other layout, and aligns a heavily reused
operand to 32-byte sectors, and writes out the real embedding of a complex one.
"""

import functools
import math
from dataclasses import replace
from itertools import accumulate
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
from triton_gemm.kernels import embedding, panels
from triton_gemm.kernels.addressing import inside, pointers_to, strided
from triton_gemm.kernels.launch import ABSENT, Argument, Constant, Launch
from triton_gemm.kernels.padded import Padded, scratch_limit
from triton_gemm.kernels.scheduler import MAX_COUNT, uses_pdl, wait_for_previous_kernel

_BLOCK_ELEMENTS = tl.constexpr(4096)
_WIDE_BLOCK, _SQUARE_BLOCK, _NARROW_BLOCK = 256, 64, 32  # columns
_NUM_WARPS = 4
_PARTIAL_SUMS = 48 * 2**20  # bytes: two splits for each program, in any family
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
    _, copy, batch, blocks_down, blocks_across = argument
    block_rows: tl.constexpr = _BLOCK_ELEMENTS // block_cols
    row_block, across = block // blocks_across, block % blocks_across
    matrix, down = row_block // blocks_down, row_block % blocks_down
    rows = down * block_rows + tl.arange(0, block_rows)[:, None]
    cols = across * block_cols + tl.arange(0, block_cols)[None, :]
    values = embedding.load(argument[0], batch, matrix, rows, cols, "")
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
        return embedding.source(self.source, wide=False), target, self.padded.batch, *self.grid


class _Panel(NamedTuple):
    problem: Problem  # what is left of it after the copies
    copies: list[_Copy]  # those that the panel before did not make


@functools.lru_cache(maxsize=16)
def _panels(problem: Problem, way: int) -> list[_Panel]:
    """Empty if there is nothing to copy, or no room. Most products are one panel."""
    if not (wanted := _wanted(problem, way)):
        return []

    copies = functools.partial(_copies, wanted)

    def needs(panel: Problem) -> panels.Needs:
        sizes = {name: copy.end for name, copy in copies(panel).items()}
        return panels.Needs(sizes.pop("a", 0), sum(sizes.values()))

    if not (parts := panels.divided(problem, scratch_limit(problem) - _PARTIAL_SUMS, needs)):
        return []
    largest = copies(parts[0]).values()
    if max(parts[0].m, parts[0].n, parts[0].k, sum(copy.blocks for copy in largest)) > MAX_COUNT:
        return []
    # All panels lay scratch out as the largest does, so that a copy can outlast a panel.
    *starts, end = accumulate((copy.end for copy in largest), initial=parts[0].scratch_bytes)
    found, before = [], dict[str, _Copy]()
    for part in parts:
        pairs = zip(copies(part).items(), starts, strict=True)
        placed = {name: copy._replace(offset=start) for (name, copy), start in pairs}
        results: dict[str, Any] = {name: copy.result for name, copy in placed.items()}
        if _shares_a_copy(problem, wanted):
            results["b"] = results["a"].transposed()
        new = [copy for name, copy in placed.items() if copy != before.get(name)]
        found.append(_Panel(replace(part, scratch_bytes=end, **results), new))
        before = placed
    return found


def _copies(wanted: dict[str, bool], panel: Problem) -> dict[str, _Copy]:
    return {name: _Copy.of(getattr(panel, name), panel.batch, x) for name, x in wanted.items()}


def _wanted(problem: Problem, way: int) -> dict[str, bool]:
    """For each of a, b and up that is to be copied, whether it is transposed too."""
    transposed = _needing_a_transpose(problem)
    if way == TRANSPOSING_A:
        if not (transposed and _may_transpose_a_instead(problem)):
            return {}
        transposed = ("a",)
    if problem.flops == 0:
        return {}
    if problem.split_length and problem.a.dtype.itemsize > 2:  # it might reorder their sums
        return {}
    inputs = {name: x for name in ("a", "b", "up") if (x := getattr(problem, name))}
    names = [n for n, x in inputs.items() if n in transposed or x.alignment < VECTOR_BYTES]
    names = [n for n in names or _off_sectors(problem, inputs) if not _repeats_elements(inputs[n])]
    wanted = {name: name in transposed for name in names}
    return {"a": False} if _shares_a_copy(problem, wanted) else wanted


def _shares_a_copy(problem: Problem, wanted: dict[str, bool]) -> bool:
    return problem.symmetric and "a" in wanted and not any(wanted.values())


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
    return matrix.span < operand.rows * operand.cols and not operand.embedding


def repacked(problem: Problem, way: int) -> list[Problem]:
    """The panels that are left after the copies. Empty if there is nothing to copy, or no room."""
    return [panel.problem for panel in _panels(problem, way)]


def only_on_request(problem: Problem) -> bool:
    """Aligned K-major 8-bit operands take no memory for a copy, unless a config asks for one."""
    if problem.a.dtype.itemsize > 1 or _needing_a_transpose(problem):
        return False
    return problem.a.alignment == problem.b.alignment == VECTOR_BYTES


def traffic(problem: Problem, way: int, *, in_panels: bool = False) -> tuple[int, int]:
    """The bytes that the copies read and write, and their programs. Panels repeat some copies."""
    if in_panels:
        copies = [copy for panel in _panels(problem, way) for copy in panel.copies]
    else:
        copies = list(_copies(_wanted(problem, way), problem).values())
    return sum(2 * copy.padded.bytes for copy in copies), sum(copy.blocks for copy in copies)


def launches(problem: Problem, way: int, device: Device) -> list[list[Launch]]:
    """Each panel's copies, two to a launch."""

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

    return [
        [copying(copies[first : first + 2]) for first in range(0, len(copies), 2)]
        for _, copies in _panels(problem, way)
    ]
