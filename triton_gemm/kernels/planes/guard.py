"""Chooses each tile's route on the device, and computes the tiles that no split can serve.

docs/precision.md derives its tests.
"""

import triton
import triton.language as tl

from triton_gemm.kernels import epilogue
from triton_gemm.kernels.addressing import Strided, inside, pointers_to, unravel
from triton_gemm.kernels.arithmetic import multiply_add
from triton_gemm.kernels.planes.split import (
    CEILING,
    FULL_SAMPLE,
    HALVES,
    LARGEST_INTEGER,
    ONE_SIGNED,
    SAMPLES,
    SIGN_CLASS,
    THIRDS,
    UNSPLIT,
    Lines,
)
from triton_gemm.kernels.schedule import await_previous_kernel, tile_corner

_LEAST_OVERLAP = tl.constexpr(4 * FULL_SAMPLE.value**2)
_LARGEST_EXACT_PRODUCT = tl.constexpr(2.0**22)  # of two integers, in halves
_LARGEST_SUM = tl.constexpr(2.0**126)
_PIECE, _PIECE_DEPTH = tl.constexpr(64), tl.constexpr(16)


@triton.jit
def guard_tiles(
    a: Lines,
    b: Lines,
    out: Strided,
    terms: epilogue.Terms,
    routes: tl.tensor,
    needs_thirds: tl.tensor,
    batch: tl.tuple,
    order: tl.tuple,
    tiles: tl.tensor,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    starts_early: tl.constexpr,
    recipe: tl.constexpr,
) -> None:
    """Refusals have a loop of their own, so that the first has no branch and can be pipelined."""
    await_previous_kernel(starts_early)
    sample, refusals = tl.arange(0, SAMPLES)[None, :], 0
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        matrix, row, col = tile_corner(tile, batch, order, block_m, block_n)
        rows, cols = _lines(a, row, block_m), _lines(b, col, block_n)
        a_samples = tl.load(pointers_to(a.samples, batch, matrix, rows, sample))
        b_samples = tl.load(pointers_to(b.samples, batch, matrix, cols, sample))
        # Where a row and a column are large at the same places, |a||b| dwarfs what halves lose.
        refused = tl.min(tl.dot(a_samples, b_samples.T, out_dtype=tl.int32)) < _LEAST_OVERLAP
        # Halves leave out the product of the two low halves, which large integers need.
        integers = _product_of_largest(a, b, batch, matrix, rows, cols, LARGEST_INTEGER)
        refused |= integers > _LARGEST_EXACT_PRODUCT
        # Tensor cores shorten the small terms beside a large one, and with one sign those losses
        # add up. The products of thirds have fewer bits to lose.
        refused |= _product_of_largest(a, b, batch, matrix, rows, cols, SIGN_CLASS) > ONE_SIGNED
        tl.store(routes + tile, tl.where(refused, THIRDS, HALVES))
        refusals += refused.to(tl.int32)
    if refusals == 0:
        return

    tl.debug_barrier()  # one thread stored the routes
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        if tl.load(routes + tile) == THIRDS:
            matrix, row, col = tile_corner(tile, batch, order, block_m, block_n)
            rows, cols = _lines(a, row, block_m), _lines(b, col, block_n)
            ceiling = _product_of_largest(a, b, batch, matrix, rows, cols, CEILING)
            if ceiling * a.source.sizes[1] < _LARGEST_SUM:
                tl.store(needs_thirds, 1)
            else:
                tl.debug_barrier()  # all have read the route
                tl.store(routes + tile, UNSPLIT)
                across: tl.constexpr = block_n // _PIECE
                for piece in range(block_m // _PIECE * across):
                    corner = row + piece // across * _PIECE, col + piece % across * _PIECE
                    _multiply_unsplit(a.source, b.source, out, terms, recipe, batch, matrix, corner)


@triton.jit
def _lines(x: Lines, first: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Past the edge, the last line stands in."""
    return tl.minimum(first + tl.arange(0, count), x.notes.sizes[0] - 1)[:, None]


@triton.jit
def _product_of_largest(
    a: Lines,
    b: Lines,
    batch: tl.tuple,
    matrix: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    note: tl.constexpr,
) -> tl.tensor:
    """A note's largest value among the rows, times its largest among the columns."""
    of_rows = tl.load(pointers_to(a.notes, batch, matrix, rows, 0 * rows + note))
    of_cols = tl.load(pointers_to(b.notes, batch, matrix, cols, 0 * cols + note))
    return tl.max(of_rows) * tl.max(of_cols)


@triton.jit
def _multiply_unsplit(
    a: Strided,
    b: Strided,
    out: Strided,
    terms: epilogue.Terms,
    recipe: tl.constexpr,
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
    results = epilogue.finish((sums,), terms, recipe, (unravel(matrix, batch), rows, cols, True))
    tl.store(pointers_to(out, batch, matrix, rows, cols), results, inside(out, rows, cols))
