"""Fits a config to a product: the tile's width, the clusters, and the use of shared memory.

Sides are wgmma's, after any swap of the operands: a has the rows, and b the width. The arithmetic
works on numbers for a launch, and on arrays of them for the cost model.

For example, 1164x8192 in tiles of 128 rows and up to 208 wide, with M fitted, on 132 SMs:
64 x 6 tiles make three waves. Those have room for 396 tiles, which is still six across, and so the
width shrinks to 200. With a fixed 256 the same three waves would take 28% longer.
"""

from typing import Any, NamedTuple

import numpy as np

from triton_gemm.core.device import Device
from triton_gemm.core.operand import round_up
from triton_gemm.core.problem import Problem
from triton_gemm.epilogues.description import REDUCED_COLS
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.hopper.cluster import configs
from triton_gemm.kernels.hopper.gluon.traits import WARPGROUP
from triton_gemm.kernels.resources import BARRIER_BYTES, WGMMA_ROWS

ROW_BYTES = configs.ROW_BYTES
BOX = 64  # an operand that is not K-major comes in square boxes of this side
SUBTILE_N, BUFFER_BYTES = configs.SUBTILE_N, configs.BUFFER_BYTES

_SHORT_K_STEPS = 16
# A cluster lies within one group of SMs (GPC), and leaves some of each group idle. These sizes
# reproduce cuOccupancyMaxActiveClusters on an H100 SXM. Its other 8 SMs take at most pairs.
_H100_SMS, _H100_GPCS = 132, np.array([18, 18, 16, 16, 16, 16, 16, 8])
_MOST_RESIDENT, _LARGEST_CLUSTER = 4, 8
_H100_CLUSTERS = np.array(
    [
        [
            np.sum(resident * (_H100_GPCS if size > 2 else _H100_SMS) // size)
            for size in range(1, _LARGEST_CLUSTER + 1)
        ]
        for resident in range(1, _MOST_RESIDENT + 1)
    ]
)


class Arrangement(NamedTuple):
    """All of a config that its geometry depends on."""

    swapped: Any
    rows: Any
    block_k: Any
    narrowest: Any
    widest: Any
    unit: Any  # the width is a multiple of it
    consumers: Any
    cluster_rows: Any
    cluster_width: Any
    splits: Any
    b_in_boxes: Any
    half_sms: Any
    half_shared: Any
    stores_by_tma: Any
    resident: Any
    subtile_n: Any
    a_bytes: Any  # of a stage
    row_bytes: Any  # that each of b's rows has in a stage

    @classmethod
    def of(cls, problem: Problem, config: Config) -> "Arrangement":
        binary, swapped = configs.binary_of(config), configs.fits_m(config)
        m, n, splits = (config.option(f"cluster_{side}") or 1 for side in "mnk")
        down, across = (n, m) if swapped else (m, n)
        b_in_boxes = problem.a.layout == "t" if swapped else problem.b.layout == "n"
        # Along the result's contiguous side, tiles must start on a 32-byte sector.
        unit = 8 if swapped == (problem.out.layout == "n") else 16
        unit = REDUCED_COLS if problem.epilogue.is_by_blocks else unit
        narrowest = round_up(binary.narrowest, unit)
        widest = (config.block_m if swapped else config.block_n) // unit * unit
        return cls(
            swapped, binary.rows, config.block_k, narrowest, widest, unit,
            binary.warps // WARPGROUP, down, across, splits, b_in_boxes,
            config.option("half_sms"), config.option("half_shared"),
            configs.binary_stores_by_tma(problem, binary), binary.resident, binary.subtile_n,
            configs.a_bytes(problem, binary), config.block_k * problem.a.dtype.itemsize,
        )  # fmt: skip


class Geometry(NamedTuple):
    width: Any
    tiles: Any
    units_down: Any  # a work unit is a cluster's tiles
    units_across: Any
    splits: Any
    clusters: Any  # that run at once
    waves: Any
    steps: Any
    stage_bytes: Any
    stages: Any
    buffers: Any  # through which each consumer stores its subtiles
    shared_bytes: Any

    @classmethod
    def of(cls, t: Arrangement, problem: Problem, device: Device) -> "Geometry":
        return cls._make(map(int, fit(t, *problem.sides, problem.k, device)))


def fit(t: Arrangement, m: Any, n: Any, k: Any, device: Device) -> Geometry:
    height, length = np.where(t.swapped, n, m), np.where(t.swapped, m, n)
    down, steps = _count(height, t.rows * t.cluster_rows), _count(k, t.block_k)
    fewest = down * _count(length, t.widest * t.cluster_width)

    # K is split only if all the tiles then run at once, and each split has a step.
    sharing, sms = t.cluster_rows * t.cluster_width, device.sm_count // (1 + t.half_sms)
    sms = sms * t.resident
    may_split = (fewest <= _clusters_at_once(sharing * t.splits, sms)) & (steps >= t.splits)
    splits: Any = np.where(may_split, t.splits, 1)
    at_once = _clusters_at_once(sharing * splits, sms)

    # The narrowest tiles that take no more waves than the widest would.
    most_across = _count(fewest, at_once) * at_once // down * t.cluster_width
    # They do not help programs that share an SM: each extra tile would unpack the weight again.
    most_across = np.where(t.resident > 1, _count(length, t.widest), most_across)
    width = np.maximum(round_up(_count(length, most_across), t.unit), t.narrowest)
    across = _count(length, width * t.cluster_width)
    waves = _count(down * across, at_once)
    clusters = _count(down * across, waves)  # equal work keeps them in step in L2

    # With a short K the stores take much of the time, and so get more buffers.
    stage_bytes = t.a_bytes + np.where(t.b_in_boxes, round_up(width, BOX), width) * t.row_bytes
    room = configs.share_of_shared(device, t.resident + t.half_shared) - BARRIER_BYTES
    each_buffer = t.consumers * BUFFER_BYTES * t.stores_by_tma
    is_short = (steps <= _SHORT_K_STEPS) & (t.row_bytes == ROW_BYTES)  # longer steps leave no room
    stages = (room - np.where(is_short, 4, 2) * each_buffer) // stage_bytes
    # Stages that are never used could keep the next kernel from starting on the same SM.
    stages = np.minimum(np.minimum(stages, configs.MOST_STAGES), waves * _count(steps, splits))
    spare = (room - stages * stage_bytes) // (t.consumers * BUFFER_BYTES)
    buffers = np.where((spare >= 8) & (t.consumers > 1), 8, np.where(spare >= 4, 4, 2))

    partials = round_up(t.rows // WGMMA_ROWS * _count(width, t.subtile_n), splits) * (splits > 1)
    inbox_bytes = partials * t.subtile_n * configs.PARTIAL_COLUMN_BYTES
    data_bytes = np.maximum(stages * stage_bytes + buffers * each_buffer, inbox_bytes)
    return Geometry(
        width, _count(height, t.rows) * _count(length, width), down, across, splits, clusters,
        waves, steps, stage_bytes, stages, buffers, BARRIER_BYTES + data_bytes,
    )  # fmt: skip


def on_the_busiest_sm(clusters: Any, size: Any, device: Device) -> Any:
    """The programs that it has, if so many clusters of that size run at once."""
    fewer = range(1, _MOST_RESIDENT)
    return 1 + sum(clusters > _clusters_at_once(size, device.sm_count, x) for x in fewer)


def _clusters_at_once(size: Any, sms: Any, resident: int = 1) -> Any:
    """For other GPUs it is an estimate. If it is too high, some clusters run after the others."""
    on_an_h100 = _H100_CLUSTERS[resident - 1][np.asarray(size, dtype=int) - 1]
    return np.maximum(on_an_h100 * sms // _H100_SMS, 1)


def _count(size: Any, block: Any) -> Any:
    return -(-size // block)
