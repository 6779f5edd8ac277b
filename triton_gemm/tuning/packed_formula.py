"""The cost model's formula for the cluster kernel with a quantised weight.

A step takes as long as the slowest of the tensor cores, the unpacking, one consumer's own chain of
instructions, and L2. The weights are prefetched, so DRAM overlaps with the whole kernel.
"""

from typing import Any, NamedTuple

import numpy as np

from triton_gemm.core.device import Device
from triton_gemm.kernels.hopper.cluster import geometry
from triton_gemm.kernels.resources import WGMMA_ROWS
from triton_gemm.tuning import formula
from triton_gemm.tuning.cluster_formula import overlapped, split_k_clocks
from triton_gemm.tuning.features import Features, Sizes


class Weights(NamedTuple):
    """Costs in clocks, unless marked otherwise."""

    launch_us: Any = 1.4
    cluster_us: Any = 0.05  # for each doubling of the cluster
    late_us: Any = 0.5  # added if the kernel before leaves it no room to start
    # How fully things overlap, as the exponent of a norm. With 1 their times add up.
    step_overlap: Any = 1.5
    dram_overlap: Any = 4.0
    energy_overlap: Any = 10.0
    # One step, of one consumer.
    math: Any = 0.7
    fragments: Any = 10.0  # the tensor cores' time to read them, whatever the width
    unpack: Any = 260.0
    chain: Any = 100.0
    chained_math: Any = 0.1
    shallow: Any = 0.2  # a fraction of `math`, over the stages
    # Corrections to the programs on the busiest SM, whose count assumes that they spread evenly.
    uneven: Any = 0.15  # fewer, by this part of what it has over the mean SM
    crowding: Any = 0.2  # more, if nearly every SM has as many
    late_crowding: Any = 0.7  # more, if the kernel before leaves no room for it
    l2_byte: Any = 0.02  # when every SM is loading
    fairness: Any = 0.6  # the exponent by which that falls with fewer SMs
    multicast: Any = 0.5  # the exponent by which it falls with the programs that share the tokens
    multicast_step: Any = 10.0  # for waiting on them
    # One tile.
    tile: Any = 400.0
    subtile: Any = 180.0
    stored_column: Any = 8.0  # from registers, for each consumer
    # Split-K.
    fix_up: Any = 600.0
    sent_column: Any = 8.0
    added_subtile: Any = 100.0
    # DRAM, in multiples of the time at its peak.
    dram_us: Any = 0.3
    read: Any = 1.08
    idle_read: Any = 0.1  # times the fraction of the SMs that are idle
    # Energy, as the clocks that each SM's share of the power limit needs to supply it.
    math_energy: Any = 1.25
    unpack_energy: Any = 40.0
    l2_energy: Any = 0.002
    # Repacking.
    copy_us: Any = 1.3
    copy: Any = 1.4
    copy_block: Any = 300.0


def estimate(t: Features, s: Sizes, w: Weights, device: Device) -> Any:
    """In microseconds."""
    x = t.usage.arrangement
    g = geometry.fit(x, s.m, s.n, s.k, device)
    cluster = x.cluster_rows * g.splits
    mean = g.clusters * cluster / device.sm_count  # programs on an SM
    busy, most = np.minimum(mean, 1), geometry.on_the_busiest_sm(g.clusters, cluster, device)
    # Without room for two kernels, programs start wherever one has ended, and so pile up.
    is_late = 2 * most > x.resident
    piled = np.where(is_late, w.late_crowding, w.crowding * (mean / most) ** 4)
    sharing = most + piled * (x.resident > most) - w.uneven * (most - np.maximum(mean, 1))
    consumers = x.consumers * sharing

    math = 2 * WGMMA_ROWS * g.width * x.block_k / device.flops_per_clock("fp16")
    fetched = x.a_bytes + np.minimum(g.width, s.m) * x.row_bytes / x.cluster_rows**w.multicast
    step = w.multicast_step * np.log2(x.cluster_rows) + overlapped(
        w.step_overlap,
        consumers * (w.math * math * (1 + w.shallow / g.stages) + w.fragments),
        consumers * w.unpack,
        w.chain + w.chained_math * math,
        w.l2_byte * fetched * sharing * busy**w.fairness,
    )

    subtiles = np.ceil(g.width / x.subtile_n)
    stores = w.subtile * subtiles + w.stored_column * g.width * x.consumers * (1 - x.stores_by_tma)
    epilogue = w.tile + (stores + t.finish * x.rows * g.width) / g.splits
    sent = w.sent_column * g.width * x.consumers * (1 - 1 / g.splits)
    fix_up = split_k_clocks(w, g.splits, subtiles, sent)
    clocks = g.waves * (np.ceil(g.steps / g.splits) * step + epilogue) + fix_up

    us = (
        w.launch_us
        + w.cluster_us * np.log2(cluster)
        + w.late_us * is_late * np.clip(2 * mean / x.resident - 0.5, 0, 1)
    )
    dram = (w.read + w.idle_read * (1 - busy)) * (s.read_bytes + s.written_bytes)
    dram_us = w.dram_us + dram / device.memory_bytes_per_clock / device.clock_mhz
    us = overlapped(w.dram_overlap, us + clocks / device.clock_mhz, dram_us)

    energy = x.consumers * (w.math_energy * math + w.unpack_energy) + w.l2_energy * fetched
    energy = energy * g.steps * g.units_down * g.units_across * x.cluster_rows / device.sm_count
    us = overlapped(w.energy_overlap, us, energy / device.clock_mhz)
    return us + formula.repacking_us(t, s, w, device)
