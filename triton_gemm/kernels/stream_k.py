"""Deals tiles out to programs, and cuts along K those that would leave the last wave part empty.

This is stream-K (Osama et al., 2023) with the cuts at the same steps in every tile, so programs
still read the same blocks at the same time and share them in L2. A cut tile has equal heads, for
a program each, and perhaps a short tail. The programs that are left over take several tails each.
With fewer tiles than programs, it is split-K.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.scheduler import Tiling

_MAX_PARTS = 256
_DEPTH_FOR_A_PART = 32  # so many float64 multiply-adds take an SM as long as moving their sum


class Cuts(NamedTuple):
    heads: Any
    head_steps: Any
    parts: Any  # the heads, and the tail if there is one


def cut_cost(problem: Problem, config: Config) -> float:
    """Saving or fetching one part's sums, in steps: it takes twice as long as loading does.

    At float32's or float64's rate, a step's arithmetic may take longer than its loads.
    """
    step_elements = (config.block_m + config.block_n) * config.block_k
    cost = 4 * config.block_m * config.block_n / step_elements
    if problem.arithmetic in ("fp32", "fp64"):
        return min(cost / 2, _DEPTH_FOR_A_PART / config.block_k)
    return cost


def plan_cuts(cut_tiles: Any, steps: Any, programs: Any, cost: Any, hidden: Any) -> Cuts:
    """For numbers, or for the cost model's arrays of them. `cut_tiles` is at least 1.

    A tile has at most one tail, and only if there are spare programs to take the tails.
    """
    # One program adds up the parts, so the time is steps / heads + heads * cost, which is least
    # at the root. If the next tile's steps hide the adding, it need only be a third shorter.
    worthwhile = np.where(hidden, steps / (1.5 * cost) - 1, np.sqrt(steps / cost) + 0.5) // 1
    fit = programs // cut_tiles
    heads = np.maximum(1, np.minimum(np.minimum(fit, worthwhile), _MAX_PARTS - 1))
    head_steps = np.ceil(steps / heads)

    # Heads and tails end together if head = tails_each * (steps - heads * head + saving a part).
    spare = programs - heads * cut_tiles
    tails_each = np.ceil(cut_tiles / np.maximum(spare, 1))
    balanced = np.ceil(tails_each * (steps + 0.75 * cost) / (1 + tails_each * heads))
    has_tail = (heads == fit) & (spare > 0) & (balanced + cost < head_steps)
    head_steps = np.where(has_tail, balanced, head_steps)
    parts = np.ceil(steps / head_steps)
    return Cuts(np.minimum(heads, parts), head_steps, parts)


class Shares(NamedTuple):
    """Jobs are numbered: whole tiles, then each cut tile's first part, its second, and so on."""

    jobs: int
    whole_tiles: int
    cut_tiles: int
    steps: int
    head_steps: int
    parts: int
    first_tail: int  # as a job number

    @classmethod
    def uncut(cls, tiling: Tiling) -> "Shares":
        return cls(tiling.tiles, tiling.tiles, 1, tiling.steps, tiling.steps, 1, tiling.tiles)

    @classmethod
    def of(cls, tiling: Tiling, config: Config, programs: int, cost: float) -> "Shares":
        """With the last wave of `programs` cut where that pays. With 0, nothing is cut."""
        if not (programs and tiling.tiles % programs):
            return cls.uncut(tiling)
        waves, cut_tiles = divmod(tiling.tiles, programs)
        hidden = waves > 0 and config.option("turns") > 0
        cuts = plan_cuts(cut_tiles, tiling.steps, programs, cost, hidden)
        heads, head_steps, parts = map(int, cuts)
        if parts == 1:
            return cls.uncut(tiling)
        whole = waves * programs
        jobs, first_tail = whole + parts * cut_tiles, whole + heads * cut_tiles
        return cls(jobs, whole, cut_tiles, tiling.steps, head_steps, parts, first_tail)

    @classmethod
    def for_problem(cls, problem: Problem, config: Config, programs: int) -> "Shares":
        """In batch-invariant mode every tile is cut into the problem's runs, all as tails."""
        tiling = Tiling.of(problem, config)
        if not (problem.has_several_runs and tiling.tiles):
            programs = 0 if problem.run_length else programs
            return cls.of(tiling, config, programs, cut_cost(problem, config))
        run_steps = problem.run_length // config.block_k
        parts = -(-tiling.steps // run_steps)
        return cls(parts * tiling.tiles, 0, tiling.tiles, tiling.steps, run_steps, parts, 0)

    def up_to(self, tile: int) -> "Shares":
        """For a launch that ends before this tile. The cut tiles go with the last whole one."""
        if tile == self.whole_tiles:
            return self
        return self._replace(jobs=tile, whole_tiles=tile, first_tail=tile)


@triton.jit
def locate_job(job: tl.tensor, shares: Shares) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The job's tile, which part of it this is, and the range of its steps."""
    part, first_step, last_step = 0, 0, shares.steps
    if job >= shares.whole_tiles:
        part = (job - shares.whole_tiles) // shares.cut_tiles
        first_step = part * shares.head_steps
        last_step = tl.minimum(first_step + shares.head_steps, shares.steps)
    return job - part * shares.cut_tiles, part, first_step, last_step


@triton.jit
def first_job(shares: Shares, first_tile: tl.tensor) -> tl.tensor:
    """For a program that takes job after job. Parts come first: later jobs may hide their sum."""
    part_job = shares.whole_tiles + tl.program_id(0)
    return tl.where(part_job < shares.jobs, part_job, first_tile + tl.program_id(0))


@triton.jit
def next_job(job: tl.tensor, shares: Shares, first_tile: tl.tensor) -> tl.tensor:
    """`shares.jobs` if the program has no more."""
    programs = tl.num_programs(0)
    whole = tl.where(job < shares.whole_tiles, job + programs, first_tile + tl.program_id(0))
    whole = tl.where(whole < shares.whole_tiles, whole, shares.jobs)
    tail = job + programs - (shares.first_tail - shares.whole_tiles)
    return tl.where((job >= shares.first_tail) & (tail < shares.jobs), tail, whole)
