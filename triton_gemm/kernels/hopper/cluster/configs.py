"""The cluster kernel's configs. Six binaries serve them all, for each side that may be fitted.

Quantised weights have five of their own.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from itertools import product
from typing import Any, NamedTuple

from triton_gemm.core.device import Device
from triton_gemm.core.operand import round_up
from triton_gemm.core.problem import Problem
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.epilogues.description import REDUCED_COLS
from triton_gemm.formats.packed import DEPTH, PANEL
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.hopper.descriptors import why_unstorable
from triton_gemm.kernels.resources import BARRIER_BYTES, WGMMA_ROWS
from triton_gemm.kernels.scheduler import in_each_order

NAME = "cluster"
ROW_BYTES = 128  # of a block in shared memory, and so a step along K: the widest swizzle
MOST_STAGES = 16
SUBTILE_N = 32  # the epilogue takes 64 rows by this many columns at a time, or by 8
BUFFER_BYTES = WGMMA_ROWS * SUBTILE_N * 2
PARTIAL_COLUMN_BYTES = WGMMA_ROWS * 4
SMALLEST_TILE = [Config(NAME, 8, 8, ROW_BYTES // 4, 4, MOST_STAGES)]

# A cluster's programs along (the rows, the width, K). Those along the rows share b's blocks.
_Cluster = tuple[int, int, int]
_MULTICAST = [(1, 1, 1), (2, 1, 1), (1, 2, 1)]
_WIDE_MULTICAST = [*_MULTICAST, (4, 1, 1), (2, 2, 1)]
_SPLITS = [(rows, width, splits) for rows, width, _ in _MULTICAST for splits in (2, 3, 4)]
_MANY_SPLITS = [*_SPLITS, (1, 1, 6), (1, 1, 8)]

# A small product may leave room for the next kernel, whose start then overlaps it. It takes half of
# the SMs, or half of each one's shared memory. Each option has a limit on the width.
_HALVES = {"half_sms": 128, "half_shared": 32}
_CLUSTERS_FOR_HALVES = [*_MULTICAST, (1, 1, 2), (1, 1, 3), (1, 1, 4), (1, 1, 8)]


class Work(IntEnum):
    """What a consumer needs registers for, beside its accumulators."""

    NOTHING = 0
    EPILOGUE = 1
    PROMOTION = 2  # a second set of accumulators

    @classmethod
    def of(cls, problem: Problem) -> "Work":
        is_plain = problem.epilogue is PLAIN and problem.a.scales is None and stores_by_tma(problem)
        return cls.PROMOTION if problem.promotes else cls.NOTHING if is_plain else cls.EPILOGUE


class Binary(NamedTuple):
    """What is compiled in. A launch chooses the rest."""

    rows: int
    warps: int
    ping_pong: bool
    narrowest: int
    widest: tuple[int, int, int]  # for each kind of `Work`; 0 if no width has the registers
    clusters: list[_Cluster]
    lower_limits: tuple[int, ...] = ()  # on the width; they can give more waves, but fuller ones
    resident: int = 1  # the programs that an SM has registers and shared memory for

    @property
    def may_split(self) -> bool:
        return any(splits > 1 for _, _, splits in self.clusters)

    @property
    def subtile_n(self) -> int:
        """A masked store still costs its instructions, so narrow tiles have narrow subtiles."""
        return 8 if self.resident > 1 else SUBTILE_N


_BINARIES = [
    Binary(64, 4, False, 8, (128, 128, 128), _WIDE_MULTICAST + _MANY_SPLITS),
    Binary(128, 8, False, 8, (128, 128, 128), _WIDE_MULTICAST + _MANY_SPLITS),
    Binary(128, 8, False, 136, (256, 256, 192), _WIDE_MULTICAST + _SPLITS),
    Binary(128, 8, True, 72, (208, 192, 0), _MULTICAST, (192, 168, 136)),
    Binary(256, 8, False, 72, (208, 192, 0), _MULTICAST, (192, 136)),
    Binary(192, 12, False, 72, (192, 192, 0), _MULTICAST + _SPLITS),
]


# For a quantised weight. Unpacking takes a warp longer than a narrow wgmma does, so those binaries
# have several programs on an SM. The weight is too small to be worth a multicast.
_SHARING_TOKENS = [(1, 1, 1), (2, 1, 1)]
_PACKED_SPLITS = [(rows, 1, splits) for rows in (1, 2) for splits in (2, 3, 4)]
_NARROW = [*_SHARING_TOKENS, *_PACKED_SPLITS, (1, 1, 5), (1, 1, 6), (1, 1, 7), (1, 1, 8)]
_PACKED_BINARIES = [
    Binary(64, 4, False, 8, (32, 32, 0), _NARROW, resident=4),
    Binary(128, 8, False, 8, (64, 64, 0), _NARROW, resident=2),
    Binary(128, 8, False, 8, (128, 128, 0), [*_NARROW, (4, 1, 1)]),
    Binary(128, 8, False, 136, (256, 256, 0), _SHARING_TOKENS + _PACKED_SPLITS),
    Binary(192, 12, False, 72, (192, 192, 0), _SHARING_TOKENS + _PACKED_SPLITS),
]
_FEWEST_PACKED_STAGES = 3


def space(problem: Problem, device: Device) -> list[Config]:
    """A bias waits in registers, which is cheap only if it runs along wgmma's rows."""
    if problem.packing:
        return _packed_space(problem, device)
    forms = {x.form for x in problem.inputs} - {"matrix"}
    sides = "m" * (forms <= {"row"}) + "n" * (forms <= {"column"})
    if not stores_by_tma(problem):  # the other side's lanes would each write half of a sector
        sides = sides.replace("n" if problem.out.layout == "n" else "m", "")
    if by_blocks := problem.epilogue.is_by_blocks:  # a quad of lanes then holds a block's row
        sides = "n" * (stores_by_tma(problem) and problem.out.layout == "n")
    block_k = ROW_BYTES // problem.a.dtype.itemsize
    # Under an SM limit there may be no room for a cluster.
    found = _space(sides, Work.of(problem), block_k, has_clusters=not device.limited)
    if may_split(problem):
        return found
    narrowest = REDUCED_COLS if by_blocks else 0
    return [c for c in found if c.block_n >= narrowest and not c.option("cluster_k")]


def may_split(problem: Problem) -> bool:
    """Split-K would part a block's columns, or add an addend once for each split."""
    return not (problem.epilogue.is_by_blocks or starts_from_addend(problem))


def starts_from_addend(problem: Problem) -> bool:
    """Whether all that the epilogue does is to add float32 sums to a 16-bit result."""
    epilogue = problem.epilogue
    only_adds = epilogue.inputs == ("addend",) and not (
        epilogue.scalars or epilogue.activation_name
    )
    return (
        only_adds
        and problem.has_unstaged_input
        and problem.a.dtype.itemsize == 2
        and not problem.packing
    )


def stores_by_tma(problem: Problem) -> bool:
    """A float32 result goes straight from the registers, and leaves all shared memory to stages."""
    return problem.out.dtype.itemsize == 2


def binary_stores_by_tma(problem: Problem, binary: Binary) -> bool:
    """With a quantised weight, gates and the narrow binaries store from the registers too."""
    if not problem.packing:
        return stores_by_tma(problem)
    is_storable = stores_by_tma(problem) and not (problem.up or why_unstorable(problem.out))
    return is_storable and binary.resident == 1


def a_bytes(problem: Problem, binary: Binary) -> int:
    """Its part of a stage. b's part must start where the swizzle does, on 8 rows."""
    if not problem.packing:
        return binary.rows * ROW_BYTES
    return round_up(binary.rows // PANEL * problem.packing.block_bytes, 8 * ROW_BYTES)


def share_of_shared(device: Device, programs: Any) -> Any:
    """The most that each of so many programs on an SM can have. The driver keeps 1 KiB for each."""
    return (device.shared_bytes + 1024) // programs - 1024


def fits_m(config: Config) -> bool:
    """Whether M is the side that is fitted. The operands are then swapped."""
    return config.option("fit_m") > 0


def with_width(config: Config, width: int) -> Config:
    return replace(config, block_m=width) if fits_m(config) else replace(config, block_n=width)


def binary_of(config: Config) -> Binary:
    sides = config.block_m, config.block_n
    width, rows = sides if fits_m(config) else sides[::-1]
    binaries = _PACKED_BINARIES if config.option("packed") else _BINARIES
    alike = (x for x in binaries if x[:3] == (rows, config.num_warps, config.ping_pong))
    return next(x for x in alike if x.narrowest <= width <= max(x.widest))


def niche(config: Config) -> float:
    """`ResourceUsage.niche`. On models' shapes, those with 1 gain under 0.1% on average."""
    if config.option("packed"):
        return 0
    if config.num_warps == 12 or (not fits_m(config) and config.block_m == 256):
        return 1
    return 0 if fits_m(config) else 0.25


@functools.cache
def _space(sides: str, work: Work, block_k: int, *, has_clusters: bool) -> list[Config]:
    def each(binary: Binary, limit: int, clusters: list[_Cluster]) -> Iterator[list[Config]]:
        for side, cluster in product(sides, clusters if has_clusters else clusters[:1]):
            yield _in_each_order(side, binary, (limit, block_k), cluster)

    found = []
    for binary in _BINARIES:
        widest = binary.widest[work]
        for limit in [widest, *(x for x in binary.lower_limits if x < widest)] * (widest > 0):
            found += [c for ordered in each(binary, limit, binary.clusters) for c in ordered]
    for option, limit in _HALVES.items():
        designs = each(_BINARIES[0], limit, _CLUSTERS_FOR_HALVES)
        found += [ordered[0].with_option(option, 1) for ordered in designs]
    return found


def _packed_space(problem: Problem, device: Device) -> list[Config]:
    """A step is a whole block, so a binary may lack the shared memory for its greatest width."""
    found: list[Config] = []
    for number, binary in enumerate(_PACKED_BINARIES):
        # Programs that could share an SM would spread over those that a limit is to leave free.
        would_spread = device.limited and binary.resident > 1
        if not would_spread and (not problem.up or binary.rows == 2 * PANEL):
            buffers = binary.warps // 2 * BUFFER_BYTES * binary_stores_by_tma(problem, binary)
            room = share_of_shared(device, binary.resident) - BARRIER_BYTES - buffers
            for_b = room // _FEWEST_PACKED_STAGES - a_bytes(problem, binary)
            limit = min(binary.widest[0], for_b // (2 * DEPTH) // 8 * 8)
            found += _packed_configs(number, limit, not device.limited)
    return found


@functools.cache
def _packed_configs(number: int, limit: int, has_clusters: bool) -> list[Config]:
    binary = _PACKED_BINARIES[number]
    return [
        config.with_option("packed", 1)
        for cluster in (binary.clusters if has_clusters else binary.clusters[:1])
        for config in _in_each_order("m", binary, (limit, DEPTH), cluster)
    ]


def _in_each_order(
    side: str, binary: Binary, block: tuple[int, int], cluster: _Cluster
) -> list[Config]:
    (limit, block_k), other = block, "n" if side == "m" else "m"
    sides = (limit, binary.rows) if side == "m" else (binary.rows, limit)
    along = dict(zip((other, side, "k"), cluster, strict=True))
    options = {f"fit_{side}": 1, "turns": int(binary.ping_pong)}
    options |= {f"cluster_{x}": count for x, count in along.items() if count > 1}
    ordered = in_each_order(NAME, [(*sides, block_k, binary.warps, MOST_STAGES)])
    for name, value in options.items():
        ordered = [config.with_option(name, value) for config in ordered]
    return ordered[:1] if "cluster_k" in options else ordered  # one wave's order hardly matters
