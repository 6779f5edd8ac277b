"""Quantises each row of a matrix to 8 bits, with a scale for each, in one kernel."""

import triton
import triton.language as tl

from triton_gemm.kernels.arithmetic import widen

LONGEST_BLOCK = 2**14  # a longer row is read twice, the second time from L2
# Adding this to a float32 rounds it to a whole number, with ties to even.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def quantize_rows(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, k: tl.tensor,
    largest: tl.constexpr, smallest_scale: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    """Both matrices are contiguous. A NaN makes its row's scale NaN, and so its results."""
    start, cols = tl.program_id(0).to(tl.int64) * k, tl.arange(0, block)
    first = widen(tl.load(x + start + cols, cols < k, 0.0))
    most = _most(tl.abs(first))
    for done in range(block, k, block):
        later = widen(tl.load(x + start + done + cols, cols < k - done, 0.0))
        most = _larger(most, _most(tl.abs(later)))
    scale = _larger(tl.div_rn(most, largest), smallest_scale)
    tl.store(scales + tl.program_id(0), scale)

    inverse = tl.div_rn(1.0, scale)
    _store(codes + start + cols, first * inverse, cols < k)
    for done in range(block, k, block):
        later = widen(tl.load(x + start + done + cols, cols < k - done, 0.0))
        _store(codes + start + done + cols, later * inverse, cols < k - done)


@triton.jit
def _store(codes: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if codes.dtype.element_ty == tl.int8:  # the low byte of the sum is the code
        values = (values + _ROUNDER).to(tl.int32, bitcast=True)
    tl.store(codes, values.to(codes.dtype.element_ty), mask)


@triton.jit
def _most(x: tl.tensor) -> tl.tensor:
    return tl.reduce(x, 0, _larger)


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, tl.PropagateNan.ALL)
