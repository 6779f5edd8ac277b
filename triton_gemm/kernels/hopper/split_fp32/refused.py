"""Serves the tiles that the guard refused: splits operands for bf16x6, or multiplies them whole.

There are usually none, and the launch ends at once. If there are few, one SM would take far longer
over each than the whole GPU does over the rest. So they are cut into pieces, and those along K.
"""

import triton
import triton.language as tl

from triton_gemm.kernels import embedding, split_k, triangle
from triton_gemm.kernels.addressing import Strided, unravel
from triton_gemm.kernels.arithmetic import multiply_add
from triton_gemm.kernels.epilogue import EpilogueArguments, Place, run_epilogue, store, store_twice
from triton_gemm.kernels.hopper.split_fp32.guard import Verdicts
from triton_gemm.kernels.hopper.split_fp32.split import BF16X6, Rows, split_units
from triton_gemm.kernels.scheduler import tile_corner, wait_for_previous_kernel

PIECE, _DEPTH = tl.constexpr(64), tl.constexpr(16)
# One program adds up a piece's splits, in about the time of two steps for each.
MOST_SPLITS, _LEAST_STEPS = tl.constexpr(32), tl.constexpr(8)
WARPS = 8
_REGISTERS = tl.constexpr(2 * PIECE.value**2 // (32 * WARPS))  # that the sums take in a thread


@triton.jit
def serve_refused_tiles(
    a: Rows,
    b: Rows,
    out: Strided,
    epilogue_args: EpilogueArguments,
    verdicts: Verdicts,
    partial_sums: tl.tensor,
    batch: tl.tuple,
    order: tl.tuple,
    a_units: tl.tensor,
    units: tl.tensor,
    a_block: tl.constexpr,
    b_block: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    pdl: tl.constexpr,
    epilogue: tl.constexpr,
) -> None:
    wait_for_previous_kernel(pdl)
    needs_bf16, unsplit_tiles = tl.load(verdicts.counts), tl.load(verdicts.counts + 1)
    split_units(a, b, a_units, units * needs_bf16, a_block, b_block, BF16X6)
    if unsplit_tiles == 0:
        return

    across: tl.constexpr = block_n // PIECE
    per_tile: tl.constexpr = block_m // PIECE * across
    pieces, steps = unsplit_tiles * per_tile, tl.cdiv(a.source.sizes[1], _DEPTH)
    splits = tl.minimum(tl.num_programs(0) // pieces, steps // _LEAST_STEPS)
    splits = tl.maximum(tl.minimum(splits, MOST_SPLITS), 1)
    for unit in range(tl.program_id(0), pieces * splits, tl.num_programs(0)):
        piece, split, split_steps = unit % pieces, unit // pieces, tl.cdiv(steps, splits)
        tile = tl.load(verdicts.unsplit + piece // per_tile)
        matrix, row, col = tile_corner(tile, batch, order, block_m, block_n)
        rows = row + piece % per_tile // across * PIECE + tl.arange(0, PIECE)
        cols = col + piece % across * PIECE + tl.arange(0, PIECE)

        # float64 holds every product of two float32.
        sums = tl.zeros((PIECE, PIECE), tl.float64)
        for step in range(split * split_steps, tl.minimum((split + 1) * split_steps, steps)):
            depth = step * _DEPTH + tl.arange(0, _DEPTH)[None, :]
            left = embedding.load(a.source, batch, matrix, rows[:, None], depth, "")
            right = embedding.load(b.source, batch, matrix, cols[:, None], depth, "")
            sums = multiply_add(left, right.T, sums, tf32="")

        is_last = splits == 1
        if splits > 1:
            places = tl.arange(0, PIECE)[:, None] * PIECE + tl.arange(0, PIECE)[None, :]
            memory = verdicts.arrivals, partial_sums
            totals, is_last = split_k.fix_up(
                (sums,), (places,), memory, piece, split, splits, _REGISTERS
            )
            sums = totals[0]
        place = Place(unravel(matrix, batch), rows[:, None], cols[None, :], is_last)
        if len(order) == triangle.FIELDS:
            store_twice((sums,), out, epilogue_args, epilogue, place, crosses_the_diagonal=True)
        else:
            store(out, run_epilogue((sums,), epilogue_args, epilogue, place), place)
