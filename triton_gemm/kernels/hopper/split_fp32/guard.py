"""Chooses each tile's route on the device.

docs/internals/float32.md derives its tests.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_gemm.kernels.addressing import pointers_to
from triton_gemm.kernels.hopper.split_fp32.split import (
    BF16X6,
    CEILING,
    DRIFT_RISK,
    FP16X3,
    FULL_SAMPLE,
    FULL_SAMPLES,
    INEXACT,
    LARGEST_INTEGER,
    NONZERO_SAMPLES,
    SAMPLES,
    SPARSE,
    UNSPLIT,
    Rows,
)
from triton_gemm.kernels.scheduler import tile_corner, wait_for_previous_kernel

_LEAST_OVERLAP = tl.constexpr(4)  # in full samples
_LARGEST_EXACT_PRODUCT = tl.constexpr(2.0**22)  # of two integers, in fp16x3
_LARGEST_SUM = tl.constexpr(2.0**126)
_FEW_SAMPLES = tl.constexpr(4)
_TILES_AT_ONCE = tl.constexpr(16)
_UNSURE = tl.constexpr(8)  # a flag beside FP16X3: the samples have yet to be compared
MOST_ARRIVALS = tl.constexpr(512)


class Verdicts(NamedTuple):
    """What the guard leaves in scratch, all as int32."""

    counts: Any  # whether any tile takes bf16x6, and how many stay unsplit; both start at 0
    routes: Any  # of each tile
    unsplit: Any  # the numbers of those tiles, in any order
    arrivals: Any  # zeros, for split-K over them


@triton.jit
def guard_tiles(
    a: Rows,
    b: Rows,
    verdicts: Verdicts,
    batch: tl.tuple,
    order: tl.tuple,
    tiles: tl.tensor,
    k: tl.tensor,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """Statistics settle most tiles. Only the rest need their samples, or another route."""
    wait_for_previous_kernel(pdl)
    routes = verdicts.routes
    tl.store(verdicts.arrivals + tl.arange(0, MOST_ARRIVALS), 0, tl.program_id(0) == 0)
    if _screen_tiles(a, b, routes, batch, order, tiles, block_m, block_n) == 0:
        return

    tl.debug_barrier()  # other threads stored the routes
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        route = tl.load(routes + tile)
        if (route == UNSPLIT) | (route >= _UNSURE):
            matrix, row, col = tile_corner(tile, batch, order, block_m, block_n)
            rows, cols = _rows(a, row, block_m), _rows(b, col, block_n)
            if route >= _UNSURE:
                route = tl.where(
                    _overlap(a, b, batch, matrix, rows, cols), route - _UNSURE, UNSPLIT
                )
            if route == UNSPLIT:
                ceiling = tl.max(_statistic(a, batch, matrix, rows, CEILING))
                ceiling *= tl.max(_statistic(b, batch, matrix, cols, CEILING))
                fits = ceiling * k < _LARGEST_SUM
                route = tl.where(
                    fits & ~_would_drift(a, b, batch, matrix, rows, cols), BF16X6, route
                )
            tl.debug_barrier()  # all have read the route
            tl.store(routes + tile, route)
            tl.store(verdicts.counts, 1, route == BF16X6)
            if route == UNSPLIT:
                tl.store(verdicts.unsplit + tl.atomic_add(verdicts.counts + 1, 1), tile)


@triton.jit
def _screen_tiles(
    a: Rows, b: Rows, routes: tl.tensor, batch: tl.tuple, order: tl.tuple, tiles: tl.tensor,
    block_m: tl.constexpr, block_n: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores a route for each of this program's tiles. Returns nonzero if any is not final.

    A tile's test is a few short loads, so many tiles go at once and share the latency.
    """
    programs, unsettled = tl.num_programs(0), 0
    for first in range(tl.program_id(0), tiles, programs * _TILES_AT_ONCE):
        some = first + programs * tl.arange(0, _TILES_AT_ONCE)[:, None]
        matrix, row, col = tile_corner(tl.minimum(some, tiles - 1), batch, order, block_m, block_n)
        a_integer, a_risk, a_full = _worst_statistics(a, batch, matrix, row, block_m)
        b_integer, b_risk, b_full = _worst_statistics(b, batch, matrix, col, block_n)
        integers = a_integer * b_integer
        # fp16x3 leaves out the product of the two low parts, which large integers need.
        unfit = integers > _LARGEST_EXACT_PRODUCT
        # Tensor cores truncate the small terms beside a large one, and with one sign that adds up.
        # And few terms do not average out the ulp by which fp16x3 misses some elements.
        unfit |= a_risk + b_risk >= SPARSE
        # With more full samples than there are places, a row and a column must share the excess.
        unsure = a_full + b_full - SAMPLES < _LEAST_OVERLAP
        route = tl.where(integers > 0, FP16X3, FP16X3 + INEXACT) + tl.where(unsure, _UNSURE, 0)
        tl.store(routes + some, tl.where(unfit, UNSPLIT, route), some < tiles)
        unsettled += tl.sum((unfit | unsure).to(tl.int32))
    return unsettled


@triton.jit
def _worst_statistics(
    x: Rows, batch: tl.tuple, matrix: tl.tensor, first: tl.tensor, count: tl.constexpr
) -> tl.tuple:
    """Over the `count` rows from each of `first`."""
    rows = tl.minimum(first + tl.arange(0, count)[None, :], x.statistics.sizes[0] - 1)
    return (
        tl.max(_statistic(x, batch, matrix, rows, LARGEST_INTEGER), 1, keep_dims=True),
        tl.max(_statistic(x, batch, matrix, rows, DRIFT_RISK), 1, keep_dims=True),
        tl.min(_statistic(x, batch, matrix, rows, FULL_SAMPLES), 1, keep_dims=True),
    )


@triton.jit
def _overlap(
    a: Rows, b: Rows, batch: tl.tuple, matrix: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """Where a row and a column are large at the same places, |a||b| dwarfs what fp16x3 loses."""
    sample = tl.arange(0, SAMPLES)[None, :]
    a_samples = tl.load(pointers_to(a.samples, batch, matrix, rows, sample))
    b_samples = tl.load(pointers_to(b.samples, batch, matrix, cols, sample))
    overlaps = tl.dot(a_samples, b_samples.T, out_dtype=tl.int32)
    return tl.min(overlaps) >= _LEAST_OVERLAP * FULL_SAMPLE * FULL_SAMPLE


@triton.jit
def _rows(x: Rows, first: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Past the edge, the last row stands in."""
    return tl.minimum(first + tl.arange(0, count), x.statistics.sizes[0] - 1)[:, None]


@triton.jit
def _statistic(
    x: Rows, batch: tl.tuple, matrix: tl.tensor, rows: tl.tensor, column: tl.constexpr
) -> tl.tensor:
    return tl.load(pointers_to(x.statistics, batch, matrix, rows, 0 * rows + column))


@triton.jit
def _would_drift(
    a: Rows, b: Rows, batch: tl.tuple, matrix: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """Whether bf16x6 would leave a bias that shows beside float32's own small error.

    Its bias correction suits the average sum, but not one of a few terms, or of one sign.
    """
    a_integer, a_sparse, a_one_signed = _tendencies(a, batch, matrix, rows)
    b_integer, b_sparse, b_one_signed = _tendencies(b, batch, matrix, cols)
    return ~(a_integer | b_integer) & (a_sparse | b_sparse | (a_one_signed & b_one_signed))


@triton.jit
def _tendencies(x: Rows, batch: tl.tuple, matrix: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Whether the rows are mostly integers, nearly all zeros, and mostly of one sign each."""
    return (
        _mean(_statistic(x, batch, matrix, rows, LARGEST_INTEGER) >= 1) > 0.75,
        _mean(_statistic(x, batch, matrix, rows, NONZERO_SAMPLES)) < _FEW_SAMPLES,
        _mean(_statistic(x, batch, matrix, rows, DRIFT_RISK).to(tl.int32) % SPARSE > 0) > 0.75,
    )


@triton.jit
def _mean(values: tl.tensor) -> tl.tensor:
    return tl.sum(values.to(tl.float32)) / values.numel
