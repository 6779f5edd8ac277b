"""The cost model's formula for the cluster kernel, whose tile depends on the sizes.

A step takes as long as the slowest of the tensor cores, shared memory, the SM's port and L2.
The steps of the busiest SM overlap with DRAM. The launch, the last stores and
split-K come on top. At the power limit, the time is instead set by the energy of all the work.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from triton_gemm.core.device import Device
from triton_gemm.kernels.hopper.cluster import configs, geometry
from triton_gemm.kernels.hopper.cluster.geometry import BOX, ROW_BYTES, SUBTILE_N, Geometry
from triton_gemm.kernels.resources import WGMMA_ROWS
from triton_gemm.tuning import formula
from triton_gemm.tuning.features import Block, Features, Sizes

_SOME_LINES = 2000  # only a scale, for `Weights.few_lines`


class Weights(NamedTuple):
    """Costs in clocks, unless marked otherwise. A line is 128 bytes."""

    launch_us: Any = 1.4
    cluster_us: Any = 0.05  # for each doubling of the cluster
    full_cluster_us: Any = 0.1  # likewise, if the clusters must wait for nearly every SM
    consumer_us: Any = 0.05  # for each that works on one tile
    late_us: Any = 0.3  # added if the kernel before leaves it no room to start
    # How fully things overlap, as the exponent of a norm. With 1 their times add up.
    step_overlap: Any = 10.0
    store_overlap: Any = 1.5
    dram_overlap: Any = 4.0
    energy_overlap: Any = 10.0
    # One step.
    math: Any = 1.1
    shallow: Any = 0.3  # a fraction of `math`, over the stages: late loads stall a short pipeline
    ping_pong: Any = 1.0  # a factor on `math`
    shared_line: Any = 0.8
    port_line: Any = 1.2
    l2_line: Any = 2.0  # when every SM is loading
    fairness: Any = 0.7  # the exponent by which that falls with fewer SMs
    crowded: Any = 0.3
    multicast: Any = 0.5  # the exponent by which it falls with the programs that share a block
    b_line: Any = 1.3  # a factor on b's lines
    drift: Any = 0.2  # added after the first wave, when programs stop loading in step
    off_line: Any = 1.0  # these three are fractions of a line's cost
    off_sector: Any = 1.5
    missing_line: Any = 3.0  # past the edge
    issue: Any = 180.0  # the least that the loops take
    multicast_issue: Any = 20.0
    # One tile.
    tile: Any = 300.0
    subtile: Any = 180.0
    few_buffers: Any = 30.0  # for each subtile, over the number of buffers
    stored_line: Any = 7.0  # when every SM is storing
    off_line_store: Any = 0.2
    untransposed: Any = 0.05  # such stores write half a line at a time
    hidden: Any = 0.25  # the fraction of an epilogue that ping-pong does not hide
    # Split-K.
    fix_up: Any = 400.0
    sent_line: Any = 8.0
    added_subtile: Any = 150.0
    # DRAM, in multiples of the time at its peak.
    read: Any = 1.1
    idle_read: Any = 0.2  # times the fraction of the SMs that are idle
    shared_sm_read: Any = 0.05  # if two programs may land on one SM
    straddled_read: Any = 0.2
    reread: Any = 0.05  # for what a later wave no longer finds in L2
    write: Any = 0.7
    copied_read: Any = 1.7  # for what passes between L2's halves
    few_lines: Any = 0.25  # the exponent by which that rises as a step has fewer distinct lines
    copying_sms: Any = 0.5  # the exponent by which it falls with fewer SMs
    # Energy, as the clocks that each SM's share of the power limit needs to supply it.
    math_energy: Any = 1.2
    shared_energy: Any = 0.05
    l2_energy: Any = 0.1
    dram_energy: Any = 0.05
    store_energy: Any = 1.0
    # Repacking.
    copy_us: Any = 1.3
    copy: Any = 1.4
    copy_block: Any = 300.0


class _Side(NamedTuple):
    """One operand's part in a step."""

    lines: Any  # that reach an SM, weighted by how badly they lie
    asked: Any  # of L2, by each SM
    distinct: Any  # that a whole wave reads
    readers: Any  # the clusters that ask for each of those
    straddles: Any  # up to 1, if its boxes start within a line

    @classmethod
    def of(cls, lines: Any, sharing: Any, distinct: Any, tiles: Any, straddles: Any) -> "_Side":
        readers = np.maximum(np.ceil(tiles - 0.01) / sharing, 1)
        return cls(lines, lines / sharing, distinct, readers, straddles)

    def relieved(self, w: Weights) -> Any:
        """Multicast saves less than its share, since a GPC merges some equal requests anyway."""
        return self.lines * (self.asked / self.lines) ** w.multicast


def estimate(t: Features, s: Sizes, w: Weights, device: Device) -> Any:
    """In microseconds."""
    x = t.usage.arrangement
    g = geometry.fit(x, s.m, s.n, s.k, device)
    sharing, steps = x.cluster_rows * x.cluster_width, np.ceil(g.steps / g.splits)
    busy = g.clusters * sharing * g.splits / device.sm_count
    a, b = _sides(t, s, w, g)

    math = x.rows * g.width * ROW_BYTES / device.flops_per_clock("fp16")
    shared_lines = x.rows / WGMMA_ROWS * (WGMMA_ROWS + g.width) + x.rows + g.width
    l2 = w.l2_line * (a.relieved(w) + w.b_line * b.relieved(w)) * busy**w.fairness
    # Lines fall on L2's slices at random, each with all its readers. The busiest sets the pace.
    l2 = l2 + w.crowded * np.sqrt((a.asked * a.readers + b.asked * b.readers) * busy)
    mainloop = steps * overlapped(
        w.step_overlap,
        math * w.math * w.ping_pong**t.ping_pong * (1 + w.shallow / g.stages),
        w.shared_line * shared_lines,
        w.port_line * (a.lines + b.lines),
        l2 * (1 + w.drift * (1 - 1 / g.waves)),
        w.issue + w.multicast_issue * np.log2(sharing),
    )

    cooperating = np.where(t.ping_pong, 1, x.consumers)
    subtiles = x.rows / WGMMA_ROWS / cooperating * np.ceil(g.width / SUBTILE_N)
    out_lines = x.rows * g.width * t.out_bytes / ROW_BYTES
    slowed = 1 + w.off_line_store * t.out_off_line + w.untransposed * (x.unit > 8)
    storing = w.stored_line * out_lines * slowed * busy / g.splits
    computing = subtiles * (w.subtile + w.few_buffers / g.buffers) + t.finish * x.rows * g.width
    epilogue = overlapped(w.store_overlap, computing / g.splits, storing)
    tile = mainloop + w.tile + epilogue
    in_turn = overlapped(w.dram_overlap, mainloop, tile / 2, storing) + w.hidden * epilogue
    on_chip = (g.waves - 1) * np.where(t.ping_pong, in_turn, tile) + mainloop
    sent = 2 * out_lines * (1 - 1 / g.splits)
    fix_up = split_k_clocks(w, g.splits, subtiles, w.sent_line * sent)

    shares_an_sm = (x.consumers == 1) & (g.shared_bytes <= configs.share_of_shared(device, 2))
    distinct, units = a.distinct + b.distinct, g.units_down * g.units_across
    useful = busy * g.tiles / (units * sharing)  # a neighbour with no tile of its own is idle
    again = np.maximum(g.waves * distinct * s.k * t.element_bytes - s.read_bytes, 0)
    again = again * s.read_bytes / (s.read_bytes + device.l2_bytes)
    read = w.read + w.idle_read * (1 - useful) + w.shared_sm_read * shares_an_sm
    read = (
        read + w.straddled_read * sum(side.distinct * side.straddles for side in (a, b)) / distinct
    )
    dram = read * s.read_bytes + w.reread * again + w.write * s.written_bytes
    # L2 has two halves. A line that SMs of both want is copied from one to the other.
    copied = sum(side.distinct * (1 - 1 / side.readers) for side in (a, b)) / distinct
    copied = w.copied_read * copied * s.read_bytes * (_SOME_LINES / distinct) ** w.few_lines
    copied = copied * busy**w.copying_sms
    dram, copied = (count / device.memory_bytes_per_clock for count in (dram, copied))
    clocks = overlapped(w.dram_overlap, on_chip, dram, copied) + epilogue + fix_up

    launch_us = (
        w.launch_us + w.consumer_us * cooperating + w.late_us * ((busy > 0.5) & ~shares_an_sm)
    )
    launch_us = launch_us + (w.cluster_us + w.full_cluster_us * busy**8) * np.log2(
        sharing * g.splits
    )
    us = launch_us + clocks / device.clock_mhz
    step = w.math_energy * math + w.shared_energy * shared_lines + w.l2_energy * (a.asked + b.asked)
    tiles_each = units * sharing / device.sm_count
    energy = (step * g.steps + w.store_energy * out_lines) * tiles_each + w.dram_energy * dram
    us = overlapped(w.energy_overlap, us, energy / device.clock_mhz)
    return us + formula.repacking_us(t, s, w, device)


def _sides(t: Features, s: Sizes, w: Weights, g: Geometry) -> tuple[_Side, _Side]:
    """wgmma's a and b."""
    x = t.usage.arrangement
    a, b = (_either(x.swapped, *pair) for pair in ((t.b, t.a), (t.a, t.b)))
    height, length = np.where(x.swapped, s.n, s.m), np.where(x.swapped, s.m, s.n)
    a_lines = x.rows * (1 + w.off_line * a.off_line + w.off_sector * a.off_sector)
    a_lines = a_lines + w.missing_line * np.maximum(x.rows - height, 0) * (1 - a.k_major)

    # Boxes of b start where their tile does, which may be within a line. A narrow last one counts
    # as whole, since it takes as many requests.
    is_shifted = x.b_in_boxes * (length > g.width)
    off_line = np.maximum(b.off_line, is_shifted * (g.width % BOX > 0))
    off_sector = np.maximum(b.off_sector, is_shifted * (g.width % 16 > 0) / 2)
    rows = np.where(x.b_in_boxes, g.stage_bytes / ROW_BYTES - x.rows, np.minimum(g.width, length))
    b_lines = rows * (1 + w.off_line * off_line + w.off_sector * off_sector)
    b_lines = b_lines + w.missing_line * np.maximum(rows - length, 0)

    # The rows and columns that one wave covers, if its patch is square where it can be.
    tiles = g.clusters * x.cluster_rows * x.cluster_width
    area = np.minimum(tiles * x.rows * g.width, height * length)
    patch_rows = np.clip(np.sqrt(area), area / length, height)
    patch_cols = area / patch_rows
    return (
        _Side.of(a_lines, x.cluster_width, patch_rows, patch_cols / g.width, a.off_line),
        _Side.of(b_lines, x.cluster_rows, patch_cols, patch_rows / x.rows, off_line),
    )


def split_k_clocks(w: Any, splits: Any, subtiles: Any, sending: Any) -> Any:
    """Each program sends the other splits their part of its sums, and adds up its own part."""
    added = np.ceil(subtiles / splits) * (splits + 2)
    return (splits > 1) * (w.fix_up + sending + w.added_subtile * added)


def overlapped(exponent: Any, *times: Any) -> Any:
    longest = functools.reduce(np.maximum, times)
    return longest * sum((time / longest) ** exponent for time in times) ** (1 / exponent)


def _either(condition: Any, first: Block, second: Block) -> Block:
    return Block._make(np.where(condition, *pair) for pair in zip(first, second, strict=True))
