"""Deals tiles out to programs, and splits along K those that would leave the last wave part empty.

This is stream-K (Osama et al., 2023) with the splits at the same steps in every tile, so programs
still read the same blocks at the same time and share them in L2. A split tile has equal full
splits, one for each program, and perhaps a short tail. The programs that are left over take several
tails each. With fewer tiles than programs, it is split-K.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.scheduler import Tiling

_MAX_SPLITS = 256
_DEPTH_FOR_A_SPLIT = 32  # this many float64 multiply-adds take as long as moving one partial sum


class Splits(NamedTuple):
    """How one tile is split along K."""

    full: Any
    steps: Any  # in each full one
    count: Any  # with the tail, if there is one


def split_cost(problem: Problem, config: Config) -> float:
    """The time to save or fetch one split's partial sums, in main-loop steps.

    At float32's or float64's rate, a step's arithmetic may take longer than its loads.
    """
    step_elements = (config.block_m + config.block_n) * config.block_k
    cost = 4 * config.block_m * config.block_n / step_elements
    if problem.arithmetic in ("fp32", "fp64"):
        return min(cost / 2, _DEPTH_FOR_A_SPLIT / config.block_k)
    return cost


def plan_splits(split_tiles: Any, steps: Any, programs: Any, cost: Any, hidden: Any) -> Splits:
    """For numbers, or for the cost model's arrays of them. `split_tiles` is at least 1.

    A tile has at most one tail, and only if there are spare programs to take the tails.
    """
    # One program adds up the splits, so the time is steps / full + full * cost, which is least
    # at sqrt(steps / cost). If the next tile hides the fix-up, it may take 2/3 of a tile's steps.
    worthwhile = np.where(hidden, steps / (1.5 * cost) - 1, np.sqrt(steps / cost) + 0.5) // 1
    fit = programs // split_tiles
    full = np.maximum(1, np.minimum(np.minimum(fit, worthwhile), _MAX_SPLITS - 1))
    split_steps = np.ceil(steps / full)

    # All programs end together if a full split is tails_each * (a tail + saving its partial sums).
    spare = programs - full * split_tiles
    tails_each = np.ceil(split_tiles / np.maximum(spare, 1))
    balanced = np.ceil(tails_each * (steps + 0.75 * cost) / (1 + tails_each * full))
    has_tail = (full == fit) & (spare > 0) & (balanced + cost < split_steps)
    split_steps = np.where(has_tail, balanced, split_steps)
    count = np.ceil(steps / split_steps)
    return Splits(np.minimum(full, count), split_steps, count)


class StreamK(NamedTuple):
    """Work units are numbered: whole tiles, then each split tile's first split, its second, ..."""

    units: int
    whole_tiles: int
    split_tiles: int
    steps: int
    split_steps: int
    splits: int  # of each split tile
    first_tail: int  # the number of the first work unit that is a tail

    @classmethod
    def unsplit(cls, tiling: Tiling) -> "StreamK":
        return cls(tiling.tiles, tiling.tiles, 1, tiling.steps, tiling.steps, 1, tiling.tiles)

    @classmethod
    def of(cls, tiling: Tiling, config: Config, programs: int, cost: float) -> "StreamK":
        """Splits the last wave's tiles where that pays. If `programs` is 0, nothing is split."""
        if not (programs and tiling.tiles % programs):
            return cls.unsplit(tiling)
        waves, split_tiles = divmod(tiling.tiles, programs)
        hidden = waves > 0 and config.ping_pong
        planned = plan_splits(split_tiles, tiling.steps, programs, cost, hidden)
        full, split_steps, splits = map(int, planned)
        if splits == 1:
            return cls.unsplit(tiling)
        whole = waves * programs
        units, first_tail = whole + splits * split_tiles, whole + full * split_tiles
        return cls(units, whole, split_tiles, tiling.steps, split_steps, splits, first_tail)

    @classmethod
    def for_problem(cls, problem: Problem, config: Config, programs: int) -> "StreamK":
        """In batch-invariant mode every tile has the problem's fixed splits, all as tails."""
        tiling = Tiling.of(problem, config)
        if not (problem.has_fixed_splits and tiling.tiles):
            programs = 0 if problem.split_length else programs
            return cls.of(tiling, config, programs, split_cost(problem, config))
        split_steps = problem.split_length // config.block_k
        splits = -(-tiling.steps // split_steps)
        return cls(splits * tiling.tiles, 0, tiling.tiles, tiling.steps, split_steps, splits, 0)

    def up_to(self, tile: int) -> "StreamK":
        """For a launch chunk that ends before `tile`. The last chunk takes all the split tiles."""
        if tile == self.whole_tiles:
            return self
        return self._replace(units=tile, whole_tiles=tile, first_tail=tile)


@triton.jit
def locate_unit(unit: tl.tensor, stream_k: StreamK) -> tl.tuple:
    """The unit's tile, which split of that it is, and the range of its steps."""
    split, first_step, last_step = 0, 0, stream_k.steps
    if unit >= stream_k.whole_tiles:
        split = (unit - stream_k.whole_tiles) // stream_k.split_tiles
        first_step = split * stream_k.split_steps
        last_step = tl.minimum(first_step + stream_k.split_steps, stream_k.steps)
    return unit - split * stream_k.split_tiles, split, first_step, last_step


@triton.jit
def first_unit(stream_k: StreamK, first_tile: tl.tensor) -> tl.tensor:
    """For a persistent program. Splits come first, so that later units may hide their fix-up."""
    split_unit = stream_k.whole_tiles + tl.program_id(0)
    return tl.where(split_unit < stream_k.units, split_unit, first_tile + tl.program_id(0))


@triton.jit
def next_unit(unit: tl.tensor, stream_k: StreamK, first_tile: tl.tensor) -> tl.tensor:
    """This program's next work unit, or `stream_k.units` if it has no more."""
    programs = tl.num_programs(0)
    whole = tl.where(unit < stream_k.whole_tiles, unit + programs, first_tile + tl.program_id(0))
    whole = tl.where(whole < stream_k.whole_tiles, whole, stream_k.units)
    tail = unit + programs - (stream_k.first_tail - stream_k.whole_tiles)
    return tl.where((unit >= stream_k.first_tail) & (tail < stream_k.units), tail, whole)
