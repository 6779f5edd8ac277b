"""The cost model's formula for the cluster kernel, whose tile depends on the sizes.

A step takes as long as the slowest of the tensor cores, shared memory, the SM's port, L2 and the
loads' latency. The steps of the busiest SM overlap with DRAM. The launch, the last stores and
split-K come on top. At the power limit, the time is instead set by the energy of all the work.
"""

from typing import Any, NamedTuple

import numpy as np

from triton_gemm.core.device import Device
from triton_gemm.kernels.hopper.cluster import geometry
from triton_gemm.kernels.hopper.cluster.geometry import BOX, ROW_BYTES, SUBTILE_N
from triton_gemm.kernels.resources import WGMMA_ROWS
from triton_gemm.tuning import formula
from triton_gemm.tuning.features import Block, Features, Sizes


class Weights(NamedTuple):
    """Costs in clocks, unless marked otherwise. A line is 128 bytes."""

    launch_us: Any = 1.5
    cluster_us: Any = 0.1  # for each doubling of the cluster
    late_us: Any = 0.5  # added if the kernel before leaves it no room to start
    crowding: Any = 0.03  # as a fraction, if two of its own programs may land on one SM
    sharpness: Any = 6.0  # how fully things overlap: the exponent of a norm
    # One step.
    math: Any = 1.1
    lone_math: Any = 0.05  # added with one consumer, whose waits no other fills
    shared_line: Any = 0.9
    port_line: Any = 1.9
    l2_line: Any = 2.5  # when every SM is loading
    coalescing: Any = 0.1  # SMs that ask for one line together may be served by one read
    crowded: Any = 5.0  # L2's slices are unevenly loaded if a step has few distinct lines
    off_line: Any = 0.4  # these two are fractions of a line's cost
    off_sector: Any = 0.5
    missing_line: Any = 1.0  # likewise, for a line past the edge
    issue: Any = 150.0  # the least that the loops take
    multicast_issue: Any = 30.0
    latency: Any = 1200.0
    dram_latency: Any = 1000.0
    multicast_latency: Any = 200.0
    # One tile.
    tile: Any = 500.0
    subtile: Any = 200.0
    few_buffers: Any = 300.0  # for each subtile, over the number of buffers
    stored_line: Any = 3.0  # when every SM is storing
    off_line_store: Any = 0.3
    untransposed: Any = 0.1  # such stores write half a line at a time
    hidden: Any = 0.1  # the fraction of an epilogue that ping-pong does not hide
    # Split-K.
    fix_up: Any = 800.0
    sent_line: Any = 5.0
    added_subtile: Any = 100.0
    # DRAM, in multiples of the time at its peak.
    read: Any = 1.1
    copied_read: Any = 0.2
    reread: Any = 0.3  # for what a later wave no longer finds in L2
    write: Any = 1.0
    # Energy, as the clocks that each SM's share of the power limit needs to supply it.
    math_energy: Any = 1.1
    shared_energy: Any = 0.1
    l2_energy: Any = 0.4
    dram_energy: Any = 0.3
    store_energy: Any = 2.0
    # Repacking.
    copy_us: Any = 1.5
    copy: Any = 1.15
    copy_block: Any = 300.0


def estimate(t: Features, s: Sizes, w: Weights, device: Device) -> Any:
    """In microseconds."""
    x = t.usage.arrangement
    g = geometry.fit(x, s.m, s.n, s.k, device)
    height, length = np.where(x.swapped, s.n, s.m), np.where(x.swapped, s.m, s.n)
    sharing, units = x.cluster_rows * x.cluster_width, g.units_down * g.units_across
    busy = g.clusters * sharing * g.splits / device.sm_count
    tiles_each, steps = units * sharing / device.sm_count, np.ceil(g.steps / g.splits)

    def overlapped(*times: Any) -> Any:
        longest = np.maximum.reduce(np.broadcast_arrays(*times))
        return longest * sum((x / longest) ** w.sharpness for x in times) ** (1 / w.sharpness)

    # Boxes of b that do not start where a line does touch two.
    a, b = (_either(x.swapped, *pair) for pair in ((t.b, t.a), (t.a, t.b)))
    shifted = x.b_in_boxes * (g.units_across * x.cluster_width > 1)
    b_off_line = np.maximum(b.off_line, shifted * (g.width % BOX > 0))
    b_off_sector = np.maximum(b.off_sector, shifted * (g.width % 16 > 0) / 2)
    a_lines = x.rows * (1 + w.off_line * a.off_line + w.off_sector * a.off_sector)
    a_lines = a_lines + w.missing_line * np.maximum(x.rows - height, 0) * (1 - a.k_major)
    b_rows = np.where(x.b_in_boxes, g.stage_bytes / ROW_BYTES - x.rows, np.minimum(g.width, length))
    b_lines = b_rows * (1 + w.off_line * b_off_line + w.off_sector * b_off_sector)
    b_lines = b_lines + w.missing_line * np.maximum(b_rows - length, 0)

    # The rows and columns that one wave covers, if its patch is square where it can be.
    area = np.minimum(g.clusters * sharing * x.rows * g.width, height * length)
    patch_rows = np.clip(np.sqrt(area), area / length, height)
    patch_cols, distinct = area / patch_rows, patch_rows + area / patch_rows
    a_readers = np.maximum(np.ceil(patch_cols / g.width - 0.01) / x.cluster_width, 1)
    b_readers = np.maximum(np.ceil(patch_rows / x.rows - 0.01) / x.cluster_rows, 1)
    l2_lines = a_lines / x.cluster_width * a_readers**-w.coalescing
    l2_lines = l2_lines + b_lines / x.cluster_rows * b_readers**-w.coalescing
    l2 = w.l2_line * l2_lines * busy * (1 + w.crowded / np.sqrt(distinct * g.splits))

    # L2 has two halves. A line that SMs of both want is copied from one to the other.
    copied = (patch_rows * (1 - 1 / a_readers) + patch_cols * (1 - 1 / b_readers)) / distinct
    again = np.maximum(g.waves * distinct * s.k * t.element_bytes - s.read_bytes, 0)
    again = again * s.read_bytes / (s.read_bytes + device.l2_bytes)
    dram = (w.read + w.copied_read * copied) * s.read_bytes + w.reread * again
    dram = (dram + w.write * s.written_bytes) / device.memory_bytes_per_clock

    math = x.rows * g.width * 2 * t.block_k / device.flops_per_clock("fp16")
    shared_lines = x.rows / WGMMA_ROWS * (WGMMA_ROWS + g.width) + x.rows + b_rows
    is_lone = (x.consumers == 1) + t.ping_pong
    latency = w.latency + w.dram_latency / g.waves + w.multicast_latency * np.log2(sharing)
    step = overlapped(
        (w.math + w.lone_math * is_lone) * math, w.shared_line * shared_lines,
        w.port_line * (a_lines + b_lines), l2, latency / np.minimum(g.stages, steps),
        w.issue + w.multicast_issue * np.log2(sharing),
    )  # fmt: skip

    subtiles = x.rows / WGMMA_ROWS * np.ceil(g.width / SUBTILE_N)
    in_turn = subtiles / np.where(t.ping_pong, 1, x.consumers)
    out_lines = x.rows * g.width * t.out_bytes / ROW_BYTES
    slowed = 1 + w.off_line_store * t.out_off_line + w.untransposed * (x.unit > 8)
    storing = w.stored_line * out_lines * slowed * busy / g.splits
    computing = in_turn * (w.subtile + w.few_buffers / g.buffers) + t.finish * x.rows * g.width
    epilogue = overlapped(computing / g.splits, storing)
    between = np.where(
        t.ping_pong,
        overlapped(steps * step, (steps * step + w.tile + epilogue) / 2, storing)
        + w.hidden * epilogue,
        steps * step + w.tile + epilogue,
    )
    sent = 2 * out_lines * (1 - 1 / g.splits)
    added = np.ceil(in_turn / g.splits) * (g.splits + 2)
    fix_up = (g.splits > 1) * (w.fix_up + w.sent_line * sent + w.added_subtile * added)
    clocks = overlapped((g.waves - 1) * between + steps * step, dram) + epilogue + fix_up
    shares_an_sm = (x.consumers == 1) & (g.shared_bytes <= geometry.half_of_shared(device))
    clocks = clocks * (1 + w.crowding * shares_an_sm * busy)
    is_late = (busy > 0.5) & ~shares_an_sm
    launch_us = w.launch_us + w.late_us * is_late + w.cluster_us * np.log2(sharing * g.splits)

    energy = w.math_energy * math + w.shared_energy * shared_lines + w.l2_energy * l2_lines
    energy = (energy * g.steps + w.store_energy * out_lines) * tiles_each + w.dram_energy * dram
    us = overlapped(launch_us + clocks / device.clock_mhz, energy / device.clock_mhz)
    return us + formula.repacking_us(t, s, w, device)


def _either(condition: Any, first: Block, second: Block) -> Block:
    return Block._make(np.where(condition, *pair) for pair in zip(first, second, strict=True))
