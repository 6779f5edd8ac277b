"""Where an operand's planes, samples and notes lie in scratch memory, and who takes which lines."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from triton_gemm.core.operand import LINE_BYTES, VECTOR_BYTES, Operand
from triton_gemm.kernels.addressing import Strided, strided
from triton_gemm.kernels.hopper.split_fp32.split import MOST_SPANS, NOTES, PLANES, SAMPLES, Lines
from triton_gemm.kernels.launch import Multiple, Slot
from triton_gemm.kernels.padded import Padded, goes_by_columns, round_up

_BLOCK_ELEMENTS = 4096
_DEPTHS = (256, 1024, 4096)
_LINES_ACROSS = 64  # a cache line of a plane


@dataclass(frozen=True)
class Block:
    """What a program of `split_planes` reads at a time."""

    lines: int
    depth: int
    across: bool  # whether neighbours in memory belong to different lines


class Layout(NamedTuple):
    source: Operand  # with a row for each line
    plane: Padded  # lies as the source does: wgmma reads 16-bit blocks either way round
    samples: Padded
    notes: Padded
    extremes: Padded

    @classmethod
    def of(cls, source: Operand, batch: tuple[int, ...]) -> "Layout":
        def table(cols: int, dtype: torch.dtype, by_columns: bool) -> Padded:
            return Padded.like(replace(source, cols=cols), batch, dtype, by_columns=by_columns)

        across = goes_by_columns(source)
        return cls(
            source,
            table(source.cols, torch.float16, across),
            table(SAMPLES.value, torch.int8, False),
            table(NOTES, torch.float32, True),
            table(2 * MOST_SPANS.value * across, torch.int32, True),
        )

    @property
    def block(self) -> Block:
        if goes_by_columns(self.source):
            return Block(_LINES_ACROSS, _BLOCK_ELEMENTS // _LINES_ACROSS, across=True)
        depth = next((depth for depth in _DEPTHS if self.source.cols <= 2 * depth), _DEPTHS[-1])
        return Block(_BLOCK_ELEMENTS // depth, depth, across=False)

    @property
    def jobs(self) -> int:
        groups, spans, _ = self._grid
        return math.prod(self.plane.batch) * groups * spans

    @property
    def bytes(self) -> int:
        return sum(self._sizes)

    @property
    def stack(self) -> Operand:
        """All the planes, as one more batch dimension in front."""
        plane = self.plane.operand
        return replace(plane, batch_strides=(self.plane.elements, *plane.batch_strides))

    def argument(self, slot: Slot, offset: int, start: int) -> Lines:
        """For a source `offset` bytes into its tensor, and scratch from byte `start`."""

        def in_scratch(part: Padded, before: int) -> Strided:
            place = start + sum(self._sizes[:before])
            return strided(Slot.SCRATCH, part.operand, offset=place, wide=part is not self.notes)

        return Lines(
            strided(slot, self.source, offset=offset),
            in_scratch(self.plane, 0),
            in_scratch(self.samples, 1),
            in_scratch(self.notes, 2),
            in_scratch(self.extremes, 3),
            Multiple(self.plane.elements, VECTOR_BYTES // self.plane.operand.dtype.itemsize),
            self.plane.batch,
            *self._grid,
        )

    @property
    def _grid(self) -> tuple[int, int, int]:
        """A matrix's groups of lines, their spans, and the steps in each."""
        block = self.block
        steps = -(-self.source.cols // block.depth)
        span_steps = -(-steps // MOST_SPANS.value) if block.across else steps
        return -(-self.source.rows // block.lines), -(-steps // span_steps), span_steps

    @property
    def _sizes(self) -> list[int]:
        sizes = PLANES * self.plane.bytes, self.samples.bytes, self.notes.bytes, self.extremes.bytes
        return [round_up(size, LINE_BYTES) for size in sizes]
