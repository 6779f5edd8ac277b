"""Copies operands into padded rows or columns ahead of any family, where they lie badly for it.

TMA cannot address rows that are off 16-byte boundaries, and pointers read them an element at a
time, once for every tile that needs them. A copy at memory speed reads them so only once.
An operand is also turned, where the instructions that read it want it the other way round, or moved
onto sectors, where it is read often enough.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from triton_gemm.core.device import Device
from triton_gemm.core.operand import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, Operand, TensorSpec
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.addressing import inside, pointers_to, strided
from triton_gemm.kernels.launch import Argument, Constant, Descriptor, Launch, Pointer, Slot
from triton_gemm.kernels.padded import Padded, float32_room, goes_by_columns, round_up
from triton_gemm.kernels.scheduler import MAX_COUNT, await_previous_kernel, can_start_early

_BLOCK_ELEMENTS = tl.constexpr(4096)
_WIDE_BLOCK, _SQUARE_BLOCK, _NARROW_BLOCK = 256, 64, 32  # columns
_NUM_WARPS = 4
USES_FOR_A_COPY = 2048  # of each element of an operand that is only off sectors

# The values of a config's option "repack". They differ where turning either operand would do.
USUAL, TURNING_A = WAYS = 1, 2


@triton.jit
def repack(
    first: tl.tuple,
    second: tl.tuple,
    first_blocks: tl.tensor,
    first_block_cols: tl.constexpr,
    second_block_cols: tl.constexpr,
    starts_early: tl.constexpr,
) -> None:
    """One launch for both operands, since a launch costs the host more than a small copy."""
    await_previous_kernel(starts_early)
    if tl.program_id(0) < first_blocks:
        _copy_block(tl.program_id(0), first, first_block_cols)
    elif second is not None:
        _copy_block(tl.program_id(0) - first_blocks, second, second_block_cols)


@triton.jit
def _copy_block(block: tl.tensor, job: tl.tuple, block_cols: tl.constexpr) -> None:
    source, copy, batch, blocks_down, blocks_across = job
    block_rows: tl.constexpr = _BLOCK_ELEMENTS // block_cols
    line, across = block // blocks_across, block % blocks_across
    matrix, down = line // blocks_down, line % blocks_down
    rows = down * block_rows + tl.arange(0, block_rows)[:, None]
    cols = across * block_cols + tl.arange(0, block_cols)[None, :]
    values = tl.load(
        pointers_to(source, batch, matrix, rows, cols), inside(source, rows, cols), 0.0
    )
    tl.store(pointers_to(copy, batch, matrix, rows, cols), values, inside(copy, rows, cols))


class _Copy(NamedTuple):
    """One operand's. It is transposed, if need be, so that it is written along rows."""

    source: Operand
    padded: Padded
    transposed: bool
    block: tuple[int, int]

    @classmethod
    @functools.lru_cache(maxsize=64)  # planning a call asks several times
    def of(cls, operand: Operand, batch: tuple[int, ...], turned: bool) -> "_Copy":
        by_columns = goes_by_columns(operand) != turned
        source = operand.transposed() if by_columns else operand
        block_cols = _WIDE_BLOCK if source.cols > 4 * _NARROW_BLOCK else _NARROW_BLOCK
        block_cols = _SQUARE_BLOCK if turned else block_cols
        padded = Padded.like(source, batch, source.dtype, by_columns=False)
        return cls(source, padded, by_columns, (_BLOCK_ELEMENTS.value // block_cols, block_cols))

    @property
    def result(self) -> Operand:
        return self.padded.operand.transposed() if self.transposed else self.padded.operand

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.source.rows // self.block[0]), -(-self.source.cols // self.block[1])

    @property
    def blocks(self) -> int:
        return math.prod(self.padded.batch + self.grid)

    def job(self, slot: Slot, start: int) -> Argument:
        target = strided(Slot.SCRATCH, self.padded.operand, offset=start)
        return strided(slot, self.source, wide=False), target, self.padded.batch, *self.grid


@functools.lru_cache(maxsize=16)
def _copies(problem: Problem, way: int) -> dict[Slot, _Copy]:
    to_turn = _lying_the_wrong_way(problem)
    if way == TURNING_A:
        if not (to_turn and _may_turn_a_instead(problem)):
            return {}
        to_turn = (Slot.A,)
    inputs = {Slot.A: problem.a, Slot.B: problem.b}
    if problem.epilogue.up is not None:
        inputs[Slot.UP] = problem.epilogue.up
    if problem.flops == 0:
        return {}
    wanted = [slot for slot, x in inputs.items() if slot in to_turn or x.alignment < VECTOR_BYTES]
    if not (wanted := wanted or _off_sectors(problem, inputs)):
        return {}
    if problem.run_length and problem.a.dtype.itemsize > 2:  # it might reorder their sums
        return {}
    copies = {
        slot: _Copy.of(inputs[slot], problem.batch, slot in to_turn)
        for slot in wanted
        if not _repeats_elements(inputs[slot])
    }
    if problem.precision and sum(c.padded.bytes for c in copies.values()) > float32_room(problem):
        return {}
    counts = (problem.m, problem.n, problem.k, sum(copy.blocks for copy in copies.values()))
    return copies if max(counts) <= MAX_COUNT else {}


def _off_sectors(problem: Problem, inputs: dict[Slot, Operand]) -> list[Slot]:
    """Rows that start in mid-sector take TMA 1.5 times as long, so a much-used operand repays a
    copy. One is enough: the products then hide the other's loads."""
    if problem.groups or problem.arithmetic in ("fp32", "fp64"):  # their products hide all loads
        return []
    m, n = problem.sides
    uses = {
        slot: n if slot is Slot.A else m
        for slot, operand in inputs.items()
        if operand.pitch_alignment < SECTOR_BYTES
        and _Copy.of(operand, problem.batch, False).result.pitch_alignment >= SECTOR_BYTES
    }
    if (most := max(uses.values(), default=0)) < USES_FOR_A_COPY:
        return []
    return [Slot.A] if uses.get(Slot.A) == most else [slot for slot in uses if slot is not Slot.A]


def _lying_the_wrong_way(problem: Problem) -> tuple[Slot, ...]:
    a_along_k, b_along_k = not goes_by_columns(problem.a), goes_by_columns(problem.b)
    if problem.a.dtype.itemsize == 1:  # tensor cores read bytes only along K
        return (Slot.A,) * (not a_along_k) + (Slot.B,) * (not b_along_k)
    if problem.groups:  # a copy by TMA starts and ends on any line, but not anywhere within one
        if problem.groups.side == "m":
            return (Slot.A,) * (not a_along_k)
        return (Slot.A,) * a_along_k + (Slot.B,) * b_along_k
    if problem.precision == "tf32":  # wgmma needs one operand along K
        wrong = not (a_along_k or b_along_k) and problem.k > 1
    else:  # on CUDA cores a warp's lanes take neighbouring columns, which would share a bank
        wrong = problem.precision is not None and b_along_k and problem.n > 1
    return (Slot.B, Slot.UP) * wrong


def _may_turn_a_instead(problem: Problem) -> bool:
    """Not if b is copied anyway, or is a gate's, which must lie along K."""
    if problem.precision != "tf32" or problem.groups or _repeats_elements(problem.a):
        return False
    return problem.b.alignment == VECTOR_BYTES and not problem.epilogue.up


def _repeats_elements(operand: Operand) -> bool:
    """As an expanded or unfolded matrix does, whose copy would be far larger than it is."""
    matrix = TensorSpec((operand.rows, operand.cols), operand.strides[-2:], operand.dtype)
    return matrix.span < operand.rows * operand.cols


@functools.lru_cache(maxsize=16)
def repacked(problem: Problem, way: int) -> Problem | None:
    """The problem that is left after the copy; None if there is nothing to copy."""
    if not (copies := _copies(problem, way)):
        return None
    a, b = (copies[s].result if s in copies else problem.operands[s] for s in (Slot.A, Slot.B))
    epilogue = problem.epilogue
    if Slot.UP in copies:
        epilogue = epilogue._replace(up=copies[Slot.UP].result)
    return replace(problem, a=a, b=b, epilogue=epilogue)


def only_on_request(problem: Problem) -> bool:
    """Aligned 8-bit operands that lie along K are promised to take no memory for a copy."""
    if problem.a.dtype.itemsize > 1 or _lying_the_wrong_way(problem):
        return False
    return problem.a.alignment == problem.b.alignment == VECTOR_BYTES


def traffic(problem: Problem, way: int) -> tuple[int, int]:
    """The bytes that the copy reads and writes, and its programs."""
    copies = _copies(problem, way).values()
    return sum(2 * copy.padded.bytes for copy in copies), sum(copy.blocks for copy in copies)


def ahead_of(
    launches: Sequence[Launch], problem: Problem, way: int, device: Device
) -> list[Launch]:
    """The copy, and then `launches`, which are for the `repacked` problem, reading from it."""
    copies, end = _copies(problem, way), max(launch.scratch_bytes for launch in launches)
    starts: dict[Slot, int] = {}
    for slot, copy in copies.items():
        starts[slot] = round_up(end, LINE_BYTES)
        end = starts[slot] + copy.padded.bytes

    def copying(slots: list[Slot]) -> Launch:
        jobs = [copies[slot].job(slot, starts[slot]) for slot in slots]
        first, last = copies[slots[0]], copies[slots[-1]]
        arguments: dict[str, Argument] = {
            "first": jobs[0],
            "second": jobs[1] if len(jobs) > 1 else Constant(None),
            "first_blocks": first.blocks,
            "first_block_cols": Constant(first.block[1]),
            "second_block_cols": Constant(last.block[1]),
            "starts_early": Constant(can_start_early(device)),
        }
        blocks = sum(copies[slot].blocks for slot in slots)
        return Launch(repack, blocks, arguments, _NUM_WARPS, 1, can_start_early(device), end)

    def moved(argument: Pointer | Descriptor) -> Argument:
        if argument.slot not in starts:
            return argument
        return replace(argument, slot=Slot.SCRATCH, offset=starts[argument.slot])

    pairs = (list(copies)[first : first + 2] for first in range(0, len(copies), 2))
    return [*map(copying, pairs), *(launch.redirected(moved) for launch in launches)]
