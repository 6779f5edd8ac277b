"""The cost model's formula: a product's time from its waves, its traffic and its launch.

A product takes as long as the slowest of three things: the busiest SM, what all SMs share
(L2), and DRAM. A long product also meets the power limit, which lowers the clock.
The launch, any repacking or splitting, and split-K's fix-up come on top.
"""

from typing import Any, NamedTuple

import numpy as np

from triton_gemm.core.device import Device
from triton_gemm.core.operand import LINE_BYTES
from triton_gemm.kernels import stream_k, triangle
from triton_gemm.kernels.hopper import edges
from triton_gemm.tuning.features import Block, Features, Sizes

_SLICES = 32  # about as many distinct cache lines as L2 serves at once
# The fraction of an epilogue's time that ping-pong hides. The rest stands for the power it draws.
_HIDDEN_IN_PING_PONG = 0.7


class Weights(NamedTuple):
    """Costs in clocks, unless marked otherwise. A path that was not fitted uses the defaults."""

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
    last_store: Any = 0.1  # as a fraction of the tile's other clocks
    # Split-K's fix-up.
    fix_up: Any = 2500.0
    split: Any = 60.0
    fetched_sum: Any = 0.2
    # The whole GPU, when every SM is busy.
    throttle: Any = 0.3  # how much longer a clock gets at the power limit
    throttle_clocks: Any = 1e5  # a product this long gets half of that slowdown
    shared_fetch: Any = 0.5  # as a fraction of one SM's clocks for the fetch
    drift: Any = 0.3  # added after the first wave, when programs stop fetching in step
    shared_missing_line: Any = 2.0
    shared_tile: Any = 0.5  # as a fraction of one SM's clocks for the tile
    crowded_line: Any = 0.3
    far_line: Any = 0.3
    # DRAM, in multiples of the time at its peak.
    read: Any = 1.1
    short_read: Any = 0.05
    write: Any = 1.2
    off_sector_write: Any = 0.2
    # Repacking, or splitting float32 operands.
    copy_us: Any = 1.5
    copy: Any = 1.15  # in multiples of the time at DRAM's peak
    copy_block: Any = 300.0
    measure_us: Any = 2.0  # the pass over operands that are not K-major
    measure: Any = 0.8  # in multiples of the time at DRAM's peak
    split_row: Any = 0.5  # for each element of K, since one program takes a whole row
    split_span: Any = 3.0  # the same, where rows are taken in spans


class _Side(NamedTuple):
    """One side of the problem, divided into blocks."""

    size: Any
    blocks: Any
    inside: Any  # the fraction of the blocks that the side fills
    last_inside: Any  # the same for the last block alone

    @classmethod
    def of(cls, size: Any, block: Any) -> "_Side":
        filled = size / block
        blocks = np.ceil(filled)
        return cls(size, blocks, filled / blocks, filled + 1 - blocks)

    def fetched(self, block: Any, shifts: Any) -> "_Side":
        """A shifted edge tile fetches real cache lines in place of most of the missing ones."""
        shifted = self.blocks * block - -self.size % edges.UNIT.value
        return _Side.of(np.where(shifts * self.blocks > 1, shifted, self.size), block)


class _Fetch(NamedTuple):
    """What one step asks of L2 for one operand, on average."""

    clocks: Any
    bytes: Any
    missing: Any  # cache lines past the edge, which TMA is slow to fill with zeros
    edge_missing: Any  # more of them, in the last tile
    crowded: Any  # requests that queue because all programs want the same few cache lines

    @classmethod
    def of(cls, block: Block, side: _Side, depth: _Side, t: Features, w: Weights) -> "_Fetch":
        run = np.where(block.k_major, depth.size, side.size)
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


def estimate(t: Features, s: Sizes, w: Weights, device: Device) -> Any:
    """In microseconds."""
    rows, cols, depth = _Side.of(s.m, t.block_m), _Side.of(s.n, t.block_n), _Side.of(s.k, t.block_k)
    tiles, steps = np.ceil(s.matrices / t.block_batch) * _tiles(t, rows, cols), depth.blocks
    waves, usage = tiles / device.sm_count, t.usage
    of_a = _Fetch.of(t.a, rows.fetched(t.block_m, usage.shifts_edges), depth, t, w)
    of_b = _Fetch.of(t.b, cols.fetched(t.block_n, usage.shifts_edges), depth, t, w)
    fetch = _Fetch(*(a + b for a, b in zip(of_a, of_b, strict=True)))

    # `busy` clocks block the SM's other programs. `alone` clocks add stalls that others could fill.
    missing = fetch.missing + fetch.edge_missing / np.ceil(waves)
    math, issue = w.math * t.math + w.feed * usage.feed, w.issue * usage.loads * t.warps
    step_busy = _overlapped(math + issue, fetch.clocks + w.missing_line * missing)
    from_dram = np.minimum(1, s.read_bytes / (fetch.bytes * steps * tiles))
    latency = w.latency + w.dram_latency * from_dram
    step_alone = math + w.stall + w.load_stall * usage.loads + latency * (usage.prefetched == 0)
    step_alone = _overlapped(step_alone, latency / np.maximum(usage.prefetched, 1))

    area, inside = t.block_batch * t.block_m * t.block_n, rows.inside * cols.inside
    byte = w.stored_byte + w.off_line_byte * t.out_off_line + w.off_sector_byte * t.out_off_sector
    stores = byte * area * inside * t.out_bytes + w.store * usage.stores * t.warps
    tile_busy = w.tile + w.result * area + stores + w.fill * usage.prefetched * issue
    finish = t.finish * area

    def on_one_sm(units: Any, steps: Any) -> Any:
        """The SM with the most work units ends last, so a nearly empty wave costs a full one."""
        busy = steps * step_busy + tile_busy + finish * (1 - _HIDDEN_IN_PING_PONG * t.ping_pong)
        alone = steps * step_alone + tile_busy + finish + w.tile_stall
        rounds = np.floor(units / usage.resident)
        left_over = units - rounds * usage.resident
        last = _overlapped(left_over * busy, alone) * (left_over > 0)
        return rounds * _overlapped(usage.resident * busy, alone) + last

    programs = device.sm_count * np.maximum(usage.split_programs, 1)
    full_waves, split_tiles = np.divmod(tiles, programs)
    hidden = full_waves * t.ping_pong > 0
    splits = stream_k.plan_splits(
        np.maximum(split_tiles, 1), steps, programs, usage.split_cost, hidden
    )
    is_split = usage.split_programs * split_tiles * (splits.count - 1) > 0
    fix_up = w.fix_up + splits.count * (w.split + w.fetched_sum * area)
    fix_up = is_split * np.maximum(fix_up - hidden * steps * step_busy, 0)
    whole = np.where(is_split, full_waves * usage.split_programs, np.ceil(waves))
    full_splits = is_split * np.ceil(split_tiles * splits.full / device.sm_count)
    sm = on_one_sm(whole, steps) + on_one_sm(full_splits, splits.steps)

    beyond_l2 = s.read_bytes / (s.read_bytes + s.matrices * device.l2_bytes)
    shared = (w.shared_fetch + w.drift * (1 - 1 / np.ceil(waves))) * fetch.clocks
    far = w.far_line / LINE_BYTES * fetch.bytes * beyond_l2 + w.shared_missing_line * fetch.missing
    crowded = w.crowded_line * device.sm_count * fetch.crowded / s.matrices
    shared = ((shared + far + crowded) * steps + w.shared_tile * tile_busy) * waves

    # DRAM is faster on long contiguous runs. Only the larger operand's runs are counted.
    run = np.where(s.m > s.n, t.a.run, t.b.run) * t.element_bytes
    dram = s.read_bytes * (w.read + w.short_read * LINE_BYTES / run)
    dram = dram + s.written_bytes * (w.write + w.off_sector_write * t.out_off_sector)

    on_chip = _overlapped(sm, shared)
    on_chip *= 1 + w.throttle * np.minimum(waves, 1) * on_chip / (on_chip + w.throttle_clocks)
    dram /= device.memory_bytes_per_clock
    clocks = _overlapped(on_chip, dram) + fix_up + w.last_store * tile_busy
    copy_us = repacking_us(t, s, w, device)
    if np.any(usage.splits_operands):
        copy_us = copy_us + usage.splits_operands * _split_us(t, s, w, device)
    return w.launch_us + clocks / device.clock_mhz + copy_us


def _tiles(t: Features, rows: _Side, cols: _Side) -> Any:
    """Of one matrix."""
    if not np.any(t.usage.mirrors):
        return rows.blocks * cols.blocks
    count = np.vectorize(lambda *sides: triangle.count_tiles(*map(int, sides)))
    in_triangle = count(rows.size * t.usage.mirrors, t.block_m, t.block_n)
    return np.where(t.usage.mirrors, in_triangle, rows.blocks * cols.blocks)


def repacking_us(t: Features, s: Sizes, w: Any, device: Device) -> Any:
    copied_bytes = np.where(t.transposes_a, s.transposed_bytes, s.copied_bytes)
    copied_blocks = np.where(t.transposes_a, s.transposed_blocks, s.copied_blocks)
    return t.repacks * copying_us(copied_bytes, copied_blocks, w, device)


def copying_us(copied_bytes: Any, copied_blocks: Any, w: Any, device: Device) -> Any:
    dram = w.copy * copied_bytes / device.memory_bytes_per_clock
    clocks = _overlapped(dram, w.copy_block * copied_blocks / device.sm_count)
    return w.copy_us + clocks / device.clock_mhz


def _split_us(t: Features, s: Sizes, w: Weights, device: Device) -> Any:
    measured = ((1 - t.a.k_major) * s.m + (1 - t.b.k_major) * s.n) / (s.m + s.n)
    traffic = (2 * w.copy + w.measure * measured) * s.read_bytes / device.memory_bytes_per_clock
    clocks = _overlapped(traffic, s.k * np.where(measured > 0, w.split_span, w.split_row))
    return w.copy_us + w.measure_us * (measured > 0) + clocks / device.clock_mhz


def _overlapped(first: Any, second: Any) -> Any:
    """The time for two things that run at once: a little over the longer when they are close."""
    longer = np.maximum(first, second)
    return longer * (1 + (np.minimum(first, second) / (longer + 1e-9)) ** 8) ** (1 / 8)
