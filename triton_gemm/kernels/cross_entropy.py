"""The small kernels between `linear_cross_entropy`'s products (docs/internals/loss.md).

Their matrices are contiguous. A token that is ignored, or out of range, has the target -1.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_gemm.epilogues.description import REDUCED_COLS
from triton_gemm.epilogues.softmax import LOWEST_SHIFT, logits_of
from triton_gemm.kernels.arithmetic import round_to, widen

WARPS = 8
TOKENS = tl.constexpr(8)  # whose values for one block of columns fill a sector
COLS = tl.constexpr(1024)
_BLOCKS = tl.constexpr(128)
_REDUCED_COLS = tl.constexpr(REDUCED_COLS)


class Statistics(NamedTuple):
    """A float32 for each token. Logits are in bits, and the first three leave out the target's."""

    shift: Any  # the greatest of the blocks'
    lowest_shift: Any  # of the blocks whose exponentials are not all 0
    others: Any  # the sum of 2^(logit - shift)
    target_logit: Any
    slope: Any  # the soft cap's, at the target
    total: Any  # of the logits, for label smoothing


@triton.jit(do_not_specialize=["count", "blocks"])
def reduce_blocks(
    reductions: tl.tuple, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, targets: tl.tensor,
    found: Statistics, count: tl.tensor, blocks: tl.tensor, width: tl.tensor,
    scale: tl.tensor, inverse_cap: tl.tensor,
) -> None:  # fmt: skip
    """Joins the blocks' sums as an online softmax does, and computes the target's logit anew."""
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    is_token, shape = tokens < count, tl.zeros((4 * _BLOCKS, TOKENS), tl.float32)
    shifts, lowest, sums, totals = shape + LOWEST_SHIFT, shape - LOWEST_SHIFT, shape, shape
    for first in range(0, blocks, 4 * _BLOCKS):
        block = first + tl.arange(0, 4 * _BLOCKS)[:, None]
        places, mask = block.to(tl.int64) * count + tokens, (block < blocks) & is_token
        its_shift = tl.load(reductions[0] + places, mask, LOWEST_SHIFT)
        its_sum = tl.load(reductions[1] + places, mask, 0.0)
        higher = tl.maximum(shifts, its_shift)
        sums, shifts = (
            sums * tl.exp2(shifts - higher) + its_sum * tl.exp2(its_shift - higher),
            higher,
        )
        lowest = tl.where(its_sum > 0, tl.minimum(lowest, its_shift), lowest)
        if len(reductions) > 2:
            totals += tl.load(reductions[2] + places, mask, 0.0)
    shift = tl.max(shifts, 0)
    tl.store(found.shift + tokens, shift, is_token)
    tl.store(found.lowest_shift + tokens, tl.min(lowest, 0), is_token)
    tl.store(found.others + tokens, tl.sum(sums * tl.exp2(shifts - shift), 0), is_token)
    tl.store(found.total + tokens, tl.sum(totals, 0), is_token)

    target, products = tl.load(targets + tokens, is_token, -1), tl.zeros((TOKENS, COLS), tl.float32)
    for first in range(0, width, COLS):
        cols = first + tl.arange(0, COLS)
        wanted = (target >= 0)[:, None] & (cols < width)
        left = _load_rows(x, tokens[:, None], cols, width, wanted)
        products += left * _load_rows(weight, target[:, None], cols, width, wanted)
    its_bias = None if bias is None else widen(tl.load(bias + target, target >= 0, 0.0))
    logit, slope = logits_of(tl.sum(products, 1), its_bias, scale, inverse_cap)
    tl.store(found.target_logit + tokens, logit, is_token)
    tl.store(found.slope + tokens, slope, is_token)


@triton.jit(do_not_specialize=["count", "blocks"])
def normalise(
    found: Statistics, weights: tl.tensor, factors: tl.tensor, target_factors: tl.tensor,
    x: tl.tensor, scaled_x: tl.tensor, exponentials: tl.tensor, shifts: tl.tensor,
    count: tl.tensor, blocks: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    """A token's gradient is `factor * exponentials`, but `-target_factor` at its target.

    The factor goes into the token's row of x, which is far shorter than its row of exponentials.
    """
    token = tl.program_id(0)
    shift, others = tl.load(found.shift + token), tl.load(found.others + token)
    margin = shift - tl.load(found.target_logit + token) + tl.log2(others)
    share = tl.load(weights + token) / (1 + tl.exp2(-margin))  # times 1 - the target's probability
    factor = share / tl.where(others == 0, 1.0, others)
    tl.store(factors + token, factor)
    tl.store(target_factors + token, share * tl.load(found.slope + token))
    if scaled_x is not None:
        for first in range(0, width, COLS):
            cols = first + tl.arange(0, COLS)
            row = _load_rows(x, token, cols, width, cols < width)
            _store_rows(scaled_x, token, cols, width, row * factor, cols < width)

    if tl.load(found.lowest_shift + token) < shift:  # a power of two rounds nothing
        for first in range(0, blocks, _BLOCKS):
            block = first + tl.arange(0, _BLOCKS)[:, None]
            its_shift = tl.load(shifts + block.to(tl.int64) * count + token, block < blocks, shift)
            places, is_lower = (
                block * _REDUCED_COLS + tl.arange(0, _REDUCED_COLS),
                its_shift < shift,
            )
            values = _load_rows(exponentials, token, places, blocks * _REDUCED_COLS, is_lower)
            half = tl.exp2((its_shift - shift) * 0.5)  # float32 has no 2^-128
            values = values * half * half
            _store_rows(exponentials, token, places, blocks * _REDUCED_COLS, values, is_lower)


@triton.jit
def finish_input_gradient(
    products: tl.tensor, weight: tl.tensor, targets: tl.tensor, factors: tl.tensor,
    target_factors: tl.tensor, gradient: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    token, cols = tl.program_id(0), tl.program_id(1) * COLS + tl.arange(0, COLS)
    target, mask = tl.load(targets + token), cols < width
    values = _load_rows(products, token, cols, width, mask) * tl.load(factors + token)
    of_target = _load_rows(weight, target, cols, width, mask & (target >= 0))
    values -= of_target * tl.load(target_factors + token)
    _store_rows(gradient, token, cols, width, values, mask)


@triton.jit(do_not_specialize=["count", "split"])
def subtract_targets(
    sorted_targets: tl.tensor, order: tl.tensor, target_factors: tl.tensor, x: tl.tensor,
    first_sums: tl.tensor, later_sums: tl.tensor,
    count: tl.tensor, split: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    """The first of the tokens that share a target takes them all, so no atomics are needed.

    `later_sums` has the rows from `split` on. With no x, each row of it counts as a lone 1.
    """
    place, cols = tl.program_id(0), tl.program_id(1) * COLS + tl.arange(0, COLS)
    target = tl.load(sorted_targets + place)
    if target > tl.load(sorted_targets + place - 1, place > 0, -1):
        terms = tl.zeros((TOKENS, COLS), tl.float32)
        while tl.load(sorted_targets + place, place < count, -1) == target:
            places = place + tl.arange(0, TOKENS)[:, None]
            shares = tl.load(sorted_targets + places, places < count, -1) == target
            tokens = tl.load(order + places, shares, 0)
            rows = 1.0 if x is None else _load_rows(x, tokens, cols, width, shares & (cols < width))
            terms += rows * tl.load(target_factors + tokens, shares, 0.0)
            place += TOKENS
        if target < split:
            _subtract(first_sums, target, cols, width, tl.sum(terms, 0))
        else:
            _subtract(later_sums, target - split, cols, width, tl.sum(terms, 0))


@triton.jit
def scale_in_place(x: tl.tensor, factors: tl.tensor, count: tl.tensor) -> None:
    """The factor is usually 1, which the host could not find out without waiting for the GPU."""
    factor, block = tl.load(factors), tl.arange(0, TOKENS * COLS)
    if factor != 1:
        first = tl.program_id(0).to(tl.int64) * (TOKENS * COLS)
        for start in range(first, count, tl.num_programs(0) * (TOKENS * COLS)):
            values = widen(tl.load(x + start + block, start + block < count)) * factor
            tl.store(x + start + block, round_to(values, x.dtype.element_ty), start + block < count)


@triton.jit
def _subtract(
    sums: tl.tensor, row: tl.tensor, cols: tl.tensor, width: tl.tensor, terms: tl.tensor
) -> None:
    values = _load_rows(sums, row, cols, width, cols < width) - terms
    _store_rows(sums, row, cols, width, values, cols < width)


@triton.jit
def _load_rows(
    matrix: tl.tensor, rows: tl.tensor, cols: tl.tensor, pitch: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return widen(tl.load(matrix + rows.to(tl.int64) * pitch + cols, mask, 0.0))


@triton.jit
def _store_rows(
    matrix: tl.tensor, rows: tl.tensor, cols: tl.tensor, pitch: tl.tensor,
    values: tl.tensor, mask: tl.tensor,
) -> None:  # fmt: skip
    rounded = round_to(values, matrix.dtype.element_ty)
    tl.store(matrix + rows.to(tl.int64) * pitch + cols, rounded, mask)
