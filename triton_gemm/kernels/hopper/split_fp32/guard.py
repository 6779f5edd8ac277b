"""Chooses each tile's route on the device, and computes the tiles that no split can serve.

docs/internals/float32.md derives its tests.
"""

import triton
import triton.language as tl

from triton_gemm.kernels.addressing import Strided, inside, pointers_to, unravel
from triton_gemm.kernels.arithmetic import multiply_add
from triton_gemm.kernels.epilogue import EpilogueArguments, Place, run_epilogue, store
from triton_gemm.kernels.hopper.split_fp32.split import (
    BF16X6,
    CEILING,
    DRIFT_RISK,
    FP16X3,
    FULL_SAMPLE,
    INEXACT,
    LARGEST_INTEGER,
    NONZERO_SAMPLES,
    SAMPLES,
    SPARSE,
    UNSPLIT,
    Rows,
)
from triton_gemm.kernels.scheduler import tile_corner, wait_for_previous_kernel

_LEAST_OVERLAP = tl.constexpr(4 * FULL_SAMPLE.value**2)
_LARGEST_EXACT_PRODUCT = tl.constexpr(2.0**22)  # of two integers, in fp16x3
_LARGEST_SUM = tl.constexpr(2.0**126)
_FEW_SAMPLES = tl.constexpr(4)
_PIECE, _PIECE_DEPTH = tl.constexpr(64), tl.constexpr(16)


@triton.jit
def guard_tiles(
    a: Rows,
    b: Rows,
    out: Strided,
    epilogue_args: EpilogueArguments,
    routes: tl.tensor,
    needs_bf16: tl.tensor,
    batch: tl.tuple,
    order: tl.tuple,
    tiles: tl.tensor,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    pdl: tl.constexpr,
    epilogue: tl.constexpr,
) -> None:
    """The first loop tests for fp16x3, with no branch, so it pipelines. Refused tiles follow."""
    wait_for_previous_kernel(pdl)
    sample, refusals = tl.arange(0, SAMPLES)[None, :], 0
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        matrix, row, col = tile_corner(tile, batch, order, block_m, block_n)
        rows, cols = _rows(a, row, block_m), _rows(b, col, block_n)
        integers = _statistic(a, batch, matrix, rows, LARGEST_INTEGER)
        integers *= _statistic(b, batch, matrix, cols, LARGEST_INTEGER).T
        risk = _statistic(a, batch, matrix, rows, DRIFT_RISK)
        risk += _statistic(b, batch, matrix, cols, DRIFT_RISK).T
        a_samples = tl.load(pointers_to(a.samples, batch, matrix, rows, sample))
        b_samples = tl.load(pointers_to(b.samples, batch, matrix, cols, sample))
        # Where a row and a column are large at the same places, |a||b| dwarfs what fp16x3 loses.
        unfit = tl.dot(a_samples, b_samples.T, out_dtype=tl.int32) < _LEAST_OVERLAP
        # fp16x3 leaves out the product of the two low parts, which large integers need.
        unfit |= integers > _LARGEST_EXACT_PRODUCT
        # Tensor cores truncate the small terms beside a large one, and with one sign that adds up.
        # And few terms do not average out the ulp by which fp16x3 misses some elements.
        unfit |= risk >= SPARSE
        route = tl.min(tl.where(unfit, UNSPLIT, tl.where(integers > 0, FP16X3, FP16X3 + INEXACT)))
        tl.store(routes + tile, route)
        refusals += (route == UNSPLIT).to(tl.int32)
    if refusals == 0:
        return

    tl.debug_barrier()  # one thread stored the routes
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        if tl.load(routes + tile) == UNSPLIT:
            matrix, row, col = tile_corner(tile, batch, order, block_m, block_n)
            rows, cols = _rows(a, row, block_m), _rows(b, col, block_n)
            ceiling = tl.max(_statistic(a, batch, matrix, rows, CEILING))
            ceiling *= tl.max(_statistic(b, batch, matrix, cols, CEILING))
            fits = ceiling * a.source.sizes[1] < _LARGEST_SUM
            if fits & ~_would_drift(a, b, batch, matrix, rows, cols):
                tl.debug_barrier()  # all have read the route
                tl.store(routes + tile, BF16X6)
                tl.store(needs_bf16, 1)
            else:
                across: tl.constexpr = block_n // _PIECE
                for piece in range(block_m // _PIECE * across):
                    corner = row + piece // across * _PIECE, col + piece % across * _PIECE
                    _multiply_unsplit(
                        a.source, b.source, out, epilogue_args, epilogue, batch, matrix, corner
                    )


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


@triton.jit
def _multiply_unsplit(
    a: Strided,
    b: Strided,
    out: Strided,
    epilogue_args: EpilogueArguments,
    epilogue: tl.constexpr,
    batch: tl.tuple,
    matrix: tl.tensor,
    corner: tl.tuple,
) -> None:
    """In float64, which holds every float32 product. A split would turn infinities into NaNs."""
    rows = corner[0] + tl.arange(0, _PIECE)[:, None]
    cols = corner[1] + tl.arange(0, _PIECE)[None, :]
    sums = tl.zeros((_PIECE, _PIECE), tl.float64)
    for start in range(0, a.sizes[1], _PIECE_DEPTH):
        across = start + tl.arange(0, _PIECE_DEPTH)[None, :]
        down = start + tl.arange(0, _PIECE_DEPTH)[:, None]
        a_block = tl.load(pointers_to(a, batch, matrix, rows, across), inside(a, rows, across), 0.0)
        b_block = tl.load(pointers_to(b, batch, matrix, cols, down), inside(b, cols, down), 0.0)
        sums = multiply_add(a_block, b_block, sums, tf32="")
    place = Place(unravel(matrix, batch), rows, cols, True)
    store(out, run_epilogue((sums,), epilogue_args, epilogue, place), place)
