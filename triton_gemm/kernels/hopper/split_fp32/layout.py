"""The scratch layout of an operand's parts, samples and statistics, and the grid that fills it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from triton_gemm.core.operand import LINE_BYTES, VECTOR_BYTES, Operand, round_up
from triton_gemm.kernels import embedding
from triton_gemm.kernels.addressing import Strided, strided
from triton_gemm.kernels.hopper.split_fp32.split import PARTS, SAMPLES, STATISTICS, Rows
from triton_gemm.kernels.launch import Multiple
from triton_gemm.kernels.padded import Padded

_SPANS, _MANY_SPANS, _LONG_K = 16, 64, 2**14


@dataclass(frozen=True)
class Block:
    """What a program of `split_operands` reads at a time."""

    rows: int
    depth: int
    m_major: bool = False  # whether neighbours in memory belong to different rows
    period: int = 1  # how many extremes of a row `_measure` keeps until its loop ends
    spans: int = 1  # the most that K is cut into, to fill the GPU
    warps: int = 4


_M_MAJOR = Block(64, 32, m_major=True, period=8)  # 64 rows are a cache line of a part
# By the longest K that each takes. A row is read twice, and L2 must keep it meanwhile. So long rows
# get deep blocks, which keep DRAM busy with few rows in progress.
_K_MAJOR = {
    512: Block(8, 256),
    2048: Block(2, 1024),
    8192: Block(1, 4096),
    32768: Block(1, 8192),
    math.inf: Block(1, 16384, period=2048, warps=8),
}


class Layout(NamedTuple):
    source: Operand  # with K along its columns
    part: Padded  # in the source's layout: wgmma reads 16-bit blocks either way round
    samples: Padded
    statistics: Padded
    extremes: Padded
    block: Block

    @classmethod
    def of(cls, source: Operand, batch: tuple[int, ...]) -> "Layout":
        def table(cols: int, dtype: torch.dtype, by_columns: bool) -> Padded:
            return Padded.like(replace(source, cols=cols), batch, dtype, by_columns=by_columns)

        block = next(block for longest, block in _K_MAJOR.items() if source.cols <= longest)
        if m_major := source.is_column_major:
            # Every program reads every span's extremes, so more repay that only if each is long.
            block = replace(_M_MAJOR, spans=_MANY_SPANS if source.cols >= _LONG_K else _SPANS)
        return cls(
            source,
            table(source.cols, torch.float16, m_major),
            table(SAMPLES.value, torch.int8, False),
            table(STATISTICS, torch.float32, True),
            table(2 * block.spans * m_major, torch.int32, True),
            block,
        )

    def no_deeper_than(self, depth: int) -> "Layout":
        """For a kernel that has other work too, and so no registers for a deep block."""
        return self._replace(block=Block(1, depth)) if self.block.depth > depth else self

    @property
    def units(self) -> int:
        groups, spans, _ = self._grid
        return math.prod(self.part.batch) * groups * spans

    @property
    def bytes(self) -> int:
        return sum(self._sizes)

    def stack(self, start: int) -> Operand:
        """All the parts, as one more batch dimension in front."""
        part = self.part.operand
        return replace(part, batch_strides=(self.part.elements, *part.batch_strides), offset=start)

    def argument(self, start: int) -> Rows:
        """The kernel's argument, with this operand's scratch starting at byte `start`."""

        def in_scratch(part: Padded, before: int) -> Strided:
            place = start + sum(self._sizes[:before])
            return strided(replace(part.operand, offset=place), wide=part is not self.statistics)

        return Rows(
            embedding.source(self.source),
            in_scratch(self.part, 0),
            in_scratch(self.samples, 1),
            in_scratch(self.statistics, 2),
            in_scratch(self.extremes, 3),
            Multiple(self.part.elements, VECTOR_BYTES // self.part.operand.dtype.itemsize),
            self.part.batch,
            *self._grid,
        )

    @property
    def _grid(self) -> tuple[int, int, int]:
        """A matrix's groups of rows, their spans, and the steps in each."""
        block = self.block
        steps = -(-self.source.cols // block.depth)
        span_steps = -(-steps // block.spans)
        return -(-self.source.rows // block.rows), -(-steps // span_steps), span_steps

    @property
    def _sizes(self) -> list[int]:
        tables = self.samples, self.statistics, self.extremes
        sizes = PARTS * self.part.bytes, *(table.bytes for table in tables)
        return [round_up(size, LINE_BYTES) for size in sizes]
