"""The cluster kernel's configs. Six binaries serve them all, for each side that may be fitted."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.scheduler import in_each_order

NAME = "cluster"
BLOCK_K = 64
MOST_STAGES = 16
SMALLEST_TILE = [Config(NAME, 8, 8, BLOCK_K, 4, MOST_STAGES)]

# Clusters, as programs along (the rows, the width, K). Those along the rows share b's blocks.
_MULTICAST = [(1, 1, 1), (2, 1, 1), (1, 2, 1)]
_WIDE_MULTICAST = [*_MULTICAST, (4, 1, 1)]
_SPLITS = [(rows, width, splits) for rows, width, _ in _MULTICAST for splits in (2, 3, 4)]
_MANY_SPLITS = [*_SPLITS, (1, 1, 6), (1, 1, 8)]
# Small products may leave room for the next kernel, whose start then overlaps them: by taking half
# of the SMs, or half of each one's shared memory. The second suits only narrow tiles.
_ROOMY_CLUSTERS = [*_MULTICAST, (1, 1, 2), (1, 1, 3), (1, 1, 4), (1, 1, 8)]
_ROOMY_LIMITS = {"half_sms": 128, "half_shared": 32}
_WIDEST_BESIDE_AN_EPILOGUE = 192  # with 128 rows for a consumer; wider ones leave it no registers


class Binary(NamedTuple):
    """What is compiled in. A launch chooses the rest."""

    rows: int
    warps: int
    ping_pong: bool
    narrowest: int
    # The most that a config's width may be. A lower limit can give one more wave, which is fuller.
    limits: tuple[int, ...]
    clusters: list[tuple[int, int, int]]
    niche: bool = False

    @property
    def may_split(self) -> bool:
        return any(splits > 1 for _, _, splits in self.clusters)


_BINARIES = [
    Binary(64, 4, False, 8, (128,), _WIDE_MULTICAST + _MANY_SPLITS),
    Binary(128, 8, False, 8, (128,), _WIDE_MULTICAST + _MANY_SPLITS),
    Binary(128, 8, False, 136, (256,), _WIDE_MULTICAST + _SPLITS),
    Binary(128, 8, True, 72, (208, 192, 168, 136), _MULTICAST),
    Binary(256, 8, False, 72, (208, 192, 136), _MULTICAST),
    Binary(192, 12, False, 72, (192,), _MULTICAST + _SPLITS, niche=True),
]


def space(problem: Problem, device: Device) -> list[Config]:
    """A bias waits in registers, which is cheap only if it runs along wgmma's rows."""
    forms = {x.form for x in problem.inputs}
    sides = "m" * (forms <= {"row"}) + "n" * (forms <= {"column"})
    # Under an SM limit there may be no room for a cluster.
    return _space(sides, problem.epilogue is PLAIN, has_clusters=not device.limited)


def fits_m(config: Config) -> bool:
    """Whether M is the side that is fitted. The operands are then swapped."""
    return config.option("fit_m") > 0


def with_width(config: Config, width: int) -> Config:
    return replace(config, block_m=width) if fits_m(config) else replace(config, block_n=width)


def binary_of(config: Config) -> Binary:
    sides = config.block_m, config.block_n
    width, rows = sides if fits_m(config) else sides[::-1]
    alike = (x for x in _BINARIES if x[:3] == (rows, config.num_warps, config.ping_pong))
    return next(x for x in alike if x.narrowest <= width <= x.limits[0])


def widest(binary: Binary, *, is_plain: bool) -> int:
    is_tight = binary.rows * (2 if binary.ping_pong else 1) > 192 and not is_plain
    return _WIDEST_BESIDE_AN_EPILOGUE if is_tight else binary.limits[0]


def is_niche(config: Config) -> bool:
    return binary_of(config).niche or not fits_m(config)


@functools.cache
def _space(sides: str, is_plain: bool, *, has_clusters: bool) -> list[Config]:
    def allowed(clusters: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
        return clusters if has_clusters else clusters[:1]

    full = [
        config
        for side, binary in product(sides, _BINARIES)
        for limit, cluster in product(binary.limits, allowed(binary.clusters))
        if limit <= widest(binary, is_plain=is_plain)
        for config in _in_each_order(side, binary, limit, cluster)
    ]
    roomy = [
        next(_in_each_order(side, _BINARIES[0], limit, cluster)).with_option(option, 1)
        for side, (option, limit) in product(sides, _ROOMY_LIMITS.items())
        for cluster in allowed(_ROOMY_CLUSTERS)
    ]
    return full + roomy


def _in_each_order(
    side: str, binary: Binary, limit: int, cluster: tuple[int, int, int]
) -> Iterator[Config]:
    other, splits = "n" if side == "m" else "m", cluster[2]
    block = (limit, binary.rows) if side == "m" else (binary.rows, limit)
    ordered = in_each_order(NAME, [(*block, BLOCK_K, binary.warps, MOST_STAGES)])
    # Split tiles make one wave, whose order hardly matters.
    for config in ordered[:1] if splits > 1 else ordered:
        config = config.with_option(f"fit_{side}", 1).with_option("turns", binary.ping_pong)
        for name, count in zip((other, side, "k"), cluster, strict=True):
            config = config.with_option(f"cluster_{name}", count if count > 1 else 0)
        yield config
