"""Copies operands whose rows are off 16-byte boundaries into padded rows, ahead of any family.

TMA cannot address such rows, and pointers read them two bytes at a time, once for every tile that
needs them. A copy at memory speed reads them so only once.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from triton_gemm.device import Device
from triton_gemm.kernels.addressing import Strided, inside, pointers_to, strided
from triton_gemm.kernels.launch import Argument, Constant, Descriptor, Launch, Pointer, Slot
from triton_gemm.kernels.schedule import await_previous_kernel, can_start_early
from triton_gemm.problem import LINE_BYTES, VECTOR_BYTES, Operand, Problem, TensorSpec

_BLOCK_ELEMENTS = tl.constexpr(4096)
_WIDE_BLOCK, _NARROW_BLOCK = 256, 32  # columns
_NUM_WARPS = 4
_MAX_COUNT = 2**30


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
    """One operand's. It is transposed, if need be, so that it goes along rows."""

    source: Operand
    copy: Operand
    transposed: bool
    batch: tuple[int, ...]  # with 1 where the operand is broadcast
    block: tuple[int, int]

    @classmethod
    @functools.lru_cache(maxsize=64)  # planning a call asks several times
    def of(cls, operand: Operand, batch: tuple[int, ...]) -> "_Copy":
        by_columns = operand.cols == 1 or 0 < operand.row_stride < operand.col_stride
        source = operand.transposed() if by_columns else operand
        rows, cols, size = source.rows, source.cols, source.dtype.itemsize
        # Rows that start on a cache line are the fastest to read; short ones would grow too much.
        unit = LINE_BYTES if cols * size >= 4 * LINE_BYTES else VECTOR_BYTES
        pitch = _round_up(cols, unit // size)
        batch = tuple(n if step else 1 for n, step in zip(batch, source.batch_strides, strict=True))
        strides = TensorSpec.contiguous((*batch, rows, pitch), source.dtype)
        steps = tuple(strides.stride(dim) for dim in range(-len(batch) - 2, -2))
        copy = Operand(source.dtype, rows, cols, pitch, 1, steps, True, zero_padded=True)
        block_cols = _WIDE_BLOCK if cols > 4 * _NARROW_BLOCK else _NARROW_BLOCK
        return cls(
            source, copy, by_columns, batch, (_BLOCK_ELEMENTS.value // block_cols, block_cols)
        )

    @property
    def result(self) -> Operand:
        return self.copy.transposed() if self.transposed else self.copy

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.copy.rows // self.block[0]), -(-self.copy.cols // self.block[1])

    @property
    def blocks(self) -> int:
        return math.prod(self.batch + self.grid)

    @property
    def bytes(self) -> int:
        copy = self.copy
        return math.prod(self.batch) * copy.rows * copy.row_stride * copy.dtype.itemsize


def _copies(problem: Problem) -> dict[Slot, _Copy]:
    aligned = min(problem.a.alignment, problem.b.alignment) == VECTOR_BYTES
    if aligned or problem.a.dtype.itemsize != 2 or problem.flops == 0:
        return {}
    copies = {
        slot: _Copy.of(operand, problem.batch)
        for slot, operand in ((Slot.A, problem.a), (Slot.B, problem.b))
        if operand.alignment < VECTOR_BYTES and not _repeats_elements(operand)
    }
    counts = (problem.m, problem.n, problem.k, sum(copy.blocks for copy in copies.values()))
    return copies if max(counts) <= _MAX_COUNT else {}


def _repeats_elements(operand: Operand) -> bool:
    """As an expanded or unfolded matrix does, whose copy would be far larger than it is."""
    span = 1 + (operand.rows - 1) * operand.row_stride + (operand.cols - 1) * operand.col_stride
    return span < operand.rows * operand.cols


def repacked(problem: Problem) -> Problem | None:
    """The problem that is left after the copy; None if there is nothing to copy."""
    if not (copies := _copies(problem)):
        return None
    a, b = (copies[s].result if s in copies else problem.operands[s] for s in (Slot.A, Slot.B))
    return Problem(problem.batch, a, b, problem.out, problem.precision)


def traffic(problem: Problem) -> tuple[int, int]:
    """The bytes that the copy reads and writes, and its programs."""
    copies = _copies(problem).values()
    return sum(2 * copy.bytes for copy in copies), sum(copy.blocks for copy in copies)


def ahead_of(launches: Sequence[Launch], problem: Problem, device: Device) -> list[Launch]:
    """The copy, and then `launches`, which are for `repacked(problem)`, reading from it."""
    copies, end = _copies(problem), max(launch.scratch_bytes for launch in launches)
    starts: dict[Slot, int] = {}
    jobs: list[Argument] = []
    for slot, copy in copies.items():
        starts[slot] = _round_up(end, LINE_BYTES)
        end = starts[slot] + copy.bytes
        tensors = strided(slot, copy.source, wide=False), _moved(strided(slot, copy.copy), starts)
        jobs.append((*tensors, copy.batch, *copy.grid))

    starts_early, blocks = can_start_early(device), [copy.blocks for copy in copies.values()]
    block_cols = [Constant(copy.block[1]) for copy in copies.values()]
    arguments: dict[str, Argument] = {
        "first": jobs[0],
        "second": jobs[1] if len(jobs) > 1 else Constant(None),
        "first_blocks": blocks[0],
        "first_block_cols": block_cols[0],
        "second_block_cols": block_cols[-1],
        "starts_early": Constant(starts_early),
    }
    return [
        Launch(repack, sum(blocks), arguments, _NUM_WARPS, 1, starts_early, end),
        *(
            replace(launch, arguments={k: _moved(x, starts) for k, x in launch.arguments.items()})
            for launch in launches
        ),
    ]


def _moved(argument: Argument, starts: dict[Slot, int]) -> Argument:
    """The argument, pointing at the copies."""
    if isinstance(argument, (Pointer, Descriptor)) and argument.slot in starts:
        return replace(argument, slot=Slot.SCRATCH, offset=starts[argument.slot])
    if isinstance(argument, Strided):
        return argument._replace(pointer=_moved(argument.pointer, starts))
    return argument


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
