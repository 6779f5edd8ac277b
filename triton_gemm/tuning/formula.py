"""The cost model's formula: a product's time from its waves, its traffic and its launch.

A product takes as long as the slowest of three things: the busiest SM, what all SMs share
(L2), and DRAM. A long product also meets the power limit, which lowers the clock.
The launch, any repacking or splitting, and the adding up of cut tiles come on top.
"""

from typing import Any, NamedTuple

import numpy as np

from triton_gemm.core.device import Device
from triton_gemm.core.operand import LINE_BYTES
from triton_gemm.kernels import stream_k
from triton_gemm.kernels.hopper import edges
from triton_gemm.tuning.features import Block, Sizes, Traits

_SLICES = 32  # about as many distinct lines as L2 serves at once
# Of an epilogue, by consumers that take turns. What is left is the power that it draws.
_HIDDEN_IN_TURN = 0.7


class Weights(NamedTuple):
    """Clocks for each thing counted, unless said. The defaults serve a path that has no fit."""

    launch_us: Any = 1.3
    # One step.
    math: Any = 1.0
    feed: Any = 0.2
    issue: Any = 1.0
    stall: Any = 60.0
    load_stall: Any = 10.0
    latency: Any = 700.0
    dram_latency: Any = 600.0
    line: Any = 1.0
    full_line: Any = 1.2
    off_line: Any = 0.5
    off_sector: Any = 0.5
    clipped_line: Any = 2.0
    missing_line: Any = 1.0
    # One tile.
    tile: Any = 200.0
    tile_stall: Any = 400.0
    fill: Any = 1.0
    result: Any = 0.02
    stored_byte: Any = 0.03
    off_line_byte: Any = 0.005
    off_sector_byte: Any = 0.01
    store: Any = 6.0
    last_store: Any = 0.1  # as a share of the tile's other clocks
    # Adding up a cut tile.
    cut: Any = 2500.0
    part: Any = 60.0
    fetched_sum: Any = 0.2
    # The whole GPU, when every SM is busy.
    throttle: Any = 0.3  # how much longer a clock gets at the power limit
    throttle_clocks: Any = 1e5  # the length of a product that meets half of that
    shared_fetch: Any = 0.5  # as a share of one SM's clocks for it
    drift: Any = 0.3  # more, after the first wave: programs no longer ask for a line together
    shared_missing_line: Any = 2.0
    shared_tile: Any = 0.5  # likewise
    crowded_line: Any = 0.3
    far_line: Any = 0.3
    # DRAM, in multiples of the time at its peak.
    read: Any = 1.1
    short_read: Any = 0.05
    write: Any = 1.2
    off_sector_write: Any = 0.2
    # Repacking, or splitting into planes.
    copy_us: Any = 1.5
    copy: Any = 1.15  # as for DRAM
    copy_block: Any = 300.0
    measure_us: Any = 2.0  # the pass over operands that do not lie along K
    measure: Any = 0.8  # as for DRAM
    split_line: Any = 0.5  # for each element of K, since one program takes a whole line
    split_cut: Any = 3.0  # the same, where lines are cut


class Estimate(NamedTuple):
    """A time, and the steps toward it that `correction` reads."""

    us: Any
    sm_us: Any
    shared_us: Any
    dram_us: Any
    combine_us: Any
    copy_us: Any
    waves: Any
    parts: Any  # of a cut tile, or 1
    row_blocks: Any
    col_blocks: Any
    steps: Any
    rows_inside: Any
    cols_inside: Any
    depth_inside: Any


class _Side(NamedTuple):
    """One side of the problem, cut into blocks."""

    size: Any
    blocks: Any
    inside: Any  # the share of the blocks that the side fills
    last_inside: Any  # the same for the last block alone

    @classmethod
    def of(cls, size: Any, block: Any) -> "_Side":
        filled = size / block
        blocks = np.ceil(filled)
        return cls(size, blocks, filled / blocks, filled + 1 - blocks)

    def fetched(self, block: Any, moves: Any) -> "_Side":
        """A last tile that moves back fetches real lines in place of most of the missing ones."""
        moved = self.blocks * block - -self.size % edges.UNIT.value
        return _Side.of(np.where(moves * self.blocks > 1, moved, self.size), block)


class _Fetch(NamedTuple):
    """What one step asks of L2 for one operand, on average."""

    clocks: Any
    bytes: Any
    missing: Any  # lines past the edge, which TMA is slow to fill with zeros
    edge_missing: Any  # more of them, in the last tile
    crowded: Any  # requests that queue because all programs want the same few lines

    @classmethod
    def of(cls, block: Block, side: _Side, depth: _Side, t: Traits, w: Weights) -> "_Fetch":
        run = np.where(block.along_k, depth.size, side.size)
        run_lines = run / block.line
        whole_lines = np.ceil(run_lines)
        full = block.lines * side.inside * depth.inside
        lines = full * whole_lines / run_lines
        clipped = lines * (whole_lines > run_lines) / whole_lines
        size = full * block.line * t.element_bytes
        each = w.line + w.off_line * block.off_line + w.off_sector * block.off_sector
        clocks = lines * each + w.full_line / LINE_BYTES * size + w.clipped_line * clipped
        at_edge = block.lines * (side.inside - side.last_inside)
        crowded = lines * np.maximum(1 / (1 + side.blocks * size / LINE_BYTES) - 1 / _SLICES, 0)
        return cls(clocks, size, block.lines - lines, at_edge, crowded)


def estimate(t: Traits, s: Sizes, w: Weights, device: Device) -> Estimate:
    rows, cols, depth = _Side.of(s.m, t.block_m), _Side.of(s.n, t.block_n), _Side.of(s.k, t.block_k)
    tiles, steps = np.ceil(s.matrices / t.block_batch) * rows.blocks * cols.blocks, depth.blocks
    waves, demands = tiles / device.sm_count, t.demands
    of_a = _Fetch.of(t.a, rows.fetched(t.block_m, demands.moves), depth, t, w)
    of_b = _Fetch.of(t.b, cols.fetched(t.block_n, demands.moves), depth, t, w)
    fetch = _Fetch(*(a + b for a, b in zip(of_a, of_b, strict=True)))

    # `busy` clocks keep an SM's other programs waiting. `alone` ones include stalls that they fill.
    missing = fetch.missing + fetch.edge_missing / np.ceil(waves)
    math, issue = w.math * t.math + w.feed * demands.feed, w.issue * demands.loads * t.warps
    step_busy = _overlapped(math + issue, fetch.clocks + w.missing_line * missing)
    from_dram = np.minimum(1, s.read_bytes / (fetch.bytes * steps * tiles))
    latency = w.latency + w.dram_latency * from_dram
    step_alone = math + w.stall + w.load_stall * demands.loads + latency * (demands.prefetched == 0)
    step_alone = _overlapped(step_alone, latency / np.maximum(demands.prefetched, 1))

    area, inside = t.block_batch * t.block_m * t.block_n, rows.inside * cols.inside
    byte = w.stored_byte + w.off_line_byte * t.out_off_line + w.off_sector_byte * t.out_off_sector
    stores = byte * area * inside * t.out_bytes + w.store * demands.stores * t.warps
    tile_busy = w.tile + w.result * area + stores + w.fill * demands.prefetched * issue
    finish = t.finish * area

    def on_one_sm(jobs: Any, steps: Any) -> Any:
        """The SM with the most jobs ends last: a wave that is nearly empty costs a whole one."""
        busy = steps * step_busy + tile_busy + finish * (1 - _HIDDEN_IN_TURN * t.turns)
        alone = steps * step_alone + tile_busy + finish + w.tile_stall
        rounds = np.floor(jobs / demands.resident)
        left_over = jobs - rounds * demands.resident
        last = _overlapped(left_over * busy, alone) * (left_over > 0)
        return rounds * _overlapped(demands.resident * busy, alone) + last

    programs = device.sm_count * np.maximum(demands.cut_programs, 1)
    full_waves, cut_tiles = np.divmod(tiles, programs)
    hidden = full_waves * t.turns > 0
    cuts = stream_k.plan_cuts(np.maximum(cut_tiles, 1), steps, programs, demands.cut_cost, hidden)
    is_cut = demands.cut_programs * cut_tiles * (cuts.parts - 1) > 0
    combine = w.cut + cuts.parts * (w.part + w.fetched_sum * area)
    combine = is_cut * np.maximum(combine - hidden * steps * step_busy, 0)
    whole = np.where(is_cut, full_waves * demands.cut_programs, np.ceil(waves))
    heads = is_cut * np.ceil(cut_tiles * cuts.heads / device.sm_count)
    sm = on_one_sm(whole, steps) + on_one_sm(heads, cuts.head_steps)

    beyond_l2 = s.read_bytes / (s.read_bytes + s.matrices * device.l2_bytes)
    shared = (w.shared_fetch + w.drift * (1 - 1 / np.ceil(waves))) * fetch.clocks
    far = w.far_line / LINE_BYTES * fetch.bytes * beyond_l2 + w.shared_missing_line * fetch.missing
    crowded = w.crowded_line * device.sm_count * fetch.crowded / s.matrices
    shared = ((shared + far + crowded) * steps + w.shared_tile * tile_busy) * waves

    # DRAM is faster on long runs. The larger operand's count.
    run = np.where(s.m > s.n, _run(t.a, t.block_m, t), _run(t.b, t.block_n, t)) * t.element_bytes
    dram = s.read_bytes * (w.read + w.short_read * LINE_BYTES / run)
    dram = dram + s.written_bytes * (w.write + w.off_sector_write * t.out_off_sector)
    bytes_per_clock = 1000 * device.memory_gb_per_s / device.clock_mhz

    on_chip = _overlapped(sm, shared)
    on_chip *= 1 + w.throttle * np.minimum(waves, 1) * on_chip / (on_chip + w.throttle_clocks)
    dram /= bytes_per_clock
    clocks = _overlapped(on_chip, dram) + combine + w.last_store * tile_busy
    copy = w.copy * np.where(t.turns_a, s.turned_bytes, s.copied_bytes) / bytes_per_clock
    copied_blocks = np.where(t.turns_a, s.turned_blocks, s.copied_blocks)
    copy = _overlapped(copy, w.copy_block * copied_blocks / device.sm_count)
    copy_us = t.repacks * (w.copy_us + copy / device.clock_mhz)
    if np.any(demands.splits):
        copy_us = copy_us + demands.splits * _split_us(t, s, w, bytes_per_clock, device)
    return Estimate(
        us=w.launch_us + clocks / device.clock_mhz + copy_us,
        sm_us=sm / device.clock_mhz,
        shared_us=shared / device.clock_mhz,
        dram_us=dram / device.clock_mhz,
        combine_us=combine / device.clock_mhz,
        copy_us=copy_us,
        waves=waves,
        parts=np.where(is_cut, cuts.parts, 1),
        row_blocks=rows.blocks,
        col_blocks=cols.blocks,
        steps=steps,
        rows_inside=rows.inside,
        cols_inside=cols.inside,
        depth_inside=depth.inside,
    )


def _split_us(t: Traits, s: Sizes, w: Weights, bytes_per_clock: float, device: Device) -> Any:
    measured = ((1 - t.a.along_k) * s.m + (1 - t.b.along_k) * s.n) / (s.m + s.n)
    traffic = (2 * w.copy + w.measure * measured) * s.read_bytes / bytes_per_clock
    clocks = _overlapped(traffic, s.k * np.where(measured > 0, w.split_cut, w.split_line))
    return w.copy_us + w.measure_us * (measured > 0) + clocks / device.clock_mhz


def _run(block: Block, side: Any, t: Traits) -> Any:
    return np.where(block.along_k, t.block_k, side)


def _overlapped(first: Any, second: Any) -> Any:
    """The time for two things that run at once: a little over the longer when they are close."""
    longer = np.maximum(first, second)
    return longer * (1 + (np.minimum(first, second) / (longer + 1e-9)) ** 8) ** (1 / 8)
