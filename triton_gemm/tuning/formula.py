"""The cost model's formula: a product's time from its waves, its traffic and its launch.

Any field here may be an array, with an element for each design or for each measurement.
"""

from typing import Any, NamedTuple

import numpy as np

from triton_gemm.device import Device
from triton_gemm.kernels import repack, shares
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.costs import Demands, Lines
from triton_gemm.problem import Problem


class Weights(NamedTuple):
    """Clocks for each thing counted, unless said. The defaults serve a path that has no fit."""

    launch_us: Any = 2.0
    # One step.
    math: Any = 1.0
    feed: Any = 0.2
    issue: Any = 1.0
    stall: Any = 60.0
    load_stall: Any = 10.0
    latency: Any = 1200.0
    line: Any = 2.4
    off_line: Any = 0.5
    off_sector: Any = 0.5
    line_past_edge: Any = 2.4
    # One tile.
    tile: Any = 300.0
    tile_stall: Any = 600.0
    fill: Any = 1.0
    result: Any = 0.02
    stored_byte: Any = 0.03
    store: Any = 6.0
    last_store: Any = 0.1  # as a share of the tile's other clocks
    # Adding up a cut tile.
    cut: Any = 2500.0
    saved_sum: Any = 0.15
    part: Any = 60.0
    fetched_sum: Any = 0.2
    # The whole GPU. Its power limit and L2 slow every SM when all are busy.
    power: Any = 1.2
    fabric: Any = 0.5
    far_line: Any = 0.3
    read: Any = 1.1  # times the time at the memory's peak
    write: Any = 1.25
    short_run: Any = 0.05
    # Repacking.
    copy_us: Any = 1.8
    copy: Any = 1.15
    copy_block: Any = 300.0


class Sizes(NamedTuple):
    m: Any
    n: Any
    k: Any
    matrices: Any
    read_bytes: Any
    written_bytes: Any
    copied_bytes: Any  # if the operands are repacked
    copied_blocks: Any

    @classmethod
    def of(cls, problem: Problem) -> "Sizes":
        written = problem.matrices * problem.m * problem.n * problem.out.dtype.itemsize
        sizes = (problem.m, problem.n, max(problem.k, 1), problem.matrices)
        traffic = (problem.bytes_moved - written, written, *repack.traffic(problem))
        return cls(*map(float, sizes + traffic))


class Traits(NamedTuple):
    """All that the formula knows of a design."""

    block_batch: Any
    block_m: Any
    block_n: Any
    block_k: Any
    warps: Any
    math: Any  # a step's clocks at the SM's peak
    out_bytes: Any  # for each element
    repacks: Any
    turns: Any
    cut_cost: Any
    a_lines: Any
    b_lines: Any
    a_runs: Any
    b_runs: Any
    off_line: Any  # as shares of all lines
    off_sector: Any
    resident: Any  # from here on, as in `Demands`
    prefetched: Any
    feed: Any
    loads: Any
    stores: Any
    cut_programs: Any

    @classmethod
    def of(cls, problem: Problem, device: Device, config: Config, demands: Demands) -> "Traits":
        block = (config.block_batch, config.block_m, config.block_n, config.block_k)
        a = Lines.of(problem.a, config.block_m, config.block_k)
        b = Lines.of(problem.b, config.block_k, config.block_n)
        lines = a.count + b.count
        return cls(
            *block,
            config.num_warps,
            2 * np.prod(block) / device.flops_per_clock(problem.arithmetic),
            problem.out.dtype.itemsize,
            config.option("repack"),
            config.option("turns"),
            shares.cut_cost(config),
            a.count,
            b.count,
            a.runs / a.count,
            b.runs / b.count,
            (a.off_line + b.off_line) / lines,
            (a.off_sector + b.off_sector) / lines,
            *demands[1:],
        )


def predict_us(t: Traits, s: Sizes, w: Weights, device: Device) -> Any:
    tiles_m, tiles_n = np.ceil(s.m / t.block_m), np.ceil(s.n / t.block_n)
    tiles, steps = np.ceil(s.matrices / t.block_batch) * tiles_m * tiles_n, np.ceil(s.k / t.block_k)
    rows, cols = s.m / (tiles_m * t.block_m), s.n / (tiles_n * t.block_n)  # the share inside
    depth = s.k / (steps * t.block_k)

    # `busy` clocks keep an SM's other programs waiting. `alone` ones include stalls that they fill.
    lines = (t.a_lines * rows + t.b_lines * cols) * depth
    fetch = lines * (w.line + w.off_line * t.off_line + w.off_sector * t.off_sector)
    past_edge = w.line_past_edge * (t.a_lines + t.b_lines - lines)
    math, issue = w.math * t.math + w.feed * t.feed, w.issue * t.loads * t.warps
    step_busy = _overlapped(math + issue, fetch + past_edge)
    step_alone = math + w.stall + w.load_stall * t.loads + w.latency * (t.prefetched == 0)
    step_alone = _overlapped(step_alone, w.latency / np.maximum(t.prefetched, 1))

    area = t.block_batch * t.block_m * t.block_n
    stores = w.stored_byte * area * rows * cols * t.out_bytes + w.store * t.stores * t.warps
    tile_busy = w.tile + w.result * area + stores + w.fill * t.prefetched * issue
    tile_alone = tile_busy + w.tile_stall

    def on_one_sm(jobs: Any, steps: Any) -> Any:
        """The SM with the most jobs ends last: a wave that is nearly empty costs a whole one."""
        busy, alone = steps * step_busy + tile_busy, steps * step_alone + tile_alone
        waves, left_over = np.divmod(jobs, t.resident)
        last = _overlapped(left_over * busy, alone) * (left_over > 0)
        return waves * _overlapped(t.resident * busy, alone) + last

    programs = device.sm_count * np.maximum(t.cut_programs, 1)
    waves, cut_tiles = np.divmod(tiles, programs)
    hidden = (waves > 0) & (t.turns > 0)
    cuts = shares.plan_cuts(np.maximum(cut_tiles, 1), steps, programs, t.cut_cost, hidden)
    is_cut = (t.cut_programs > 0) & (cut_tiles > 0) & (cuts.parts > 1)
    combine = w.cut + w.saved_sum * area + (cuts.parts - 1) * (w.part + w.fetched_sum * area)
    combine = np.maximum(combine - hidden * steps * step_busy, 0)
    heads = np.ceil(cut_tiles * cuts.heads / device.sm_count)
    whole = np.where(is_cut, waves * t.cut_programs, np.ceil(tiles / device.sm_count))
    sm = on_one_sm(whole, steps) + is_cut * on_one_sm(heads, cuts.head_steps)

    beyond_l2 = s.read_bytes / (s.read_bytes + s.matrices * device.l2_bytes)
    gpu = w.power * t.math * rows * cols * depth + w.fabric * fetch + w.far_line * lines * beyond_l2
    gpu = (gpu * steps + tile_busy * (1 - t.turns)) * tiles / device.sm_count

    runs = np.where(s.m > s.n, t.a_runs, t.b_runs)  # DRAM is faster on long ones
    traffic = s.read_bytes * (w.read + w.short_run * runs) + s.written_bytes * w.write
    bytes_per_clock = 1000 * device.memory_gb_per_s / device.clock_mhz
    clocks = _overlapped(_overlapped(sm, gpu), traffic / bytes_per_clock)
    clocks += is_cut * combine + w.last_store * tile_busy

    copy = w.copy * s.copied_bytes / bytes_per_clock
    copy = _overlapped(copy, w.copy_block * s.copied_blocks / device.sm_count)
    return w.launch_us + t.repacks * w.copy_us + (clocks + t.repacks * copy) / device.clock_mhz


def _overlapped(first: Any, second: Any) -> Any:
    """The time for two things that run at once: a little over the longer when they are close."""
    return (first**6 + second**6) ** (1 / 6)
