"""Unpacks a quantised weight's blocks (`formats/packed.py`), on any GPU."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from triton_gemm.formats import packed
from triton_gemm.formats.packed import Packing
from triton_gemm.kernels.arithmetic import as_triton, round_to, widen

PANEL, DEPTH = tl.constexpr(packed.PANEL), tl.constexpr(packed.DEPTH)
_WORDS = tl.constexpr(packed.PIECE_BYTES // 4)  # of one row in a piece
_INT8_ZERO_POINT = tl.constexpr(packed.INT8_ZERO_POINT)
# The bits of the float32 2^23, whose mantissa counts in ones. Converting is four times slower.
_UNITS = tl.constexpr(0x4B000000)


@dataclass(frozen=True)
class PackingTraits:
    """A `Packing`, and the dtype that it is unpacked to, as constants."""

    codes: str
    bits: int
    pieces: int
    groups: int
    scales_at: int
    zeros_at: int
    block_bytes: int
    scale_dtype: tl.dtype
    dtype: tl.dtype

    @classmethod
    def of(cls, packing: Packing, dtype: torch.dtype) -> "PackingTraits":
        sizes = packing.pieces, packing.groups, packing.scales_at, packing.zeros_at
        dtypes = as_triton(packing.scale_dtype), as_triton(dtype)
        return cls(packing.codes, packing.bits, *sizes, packing.block_bytes, *dtypes)


@triton.jit
def load_weights(
    blocks: tl.tensor, rows: tl.tensor, step: tl.tensor, n: tl.tensor, k: tl.tensor,
    packing: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One step of these rows of an (n, k) weight. Rows past the edge repeat the last."""
    count: tl.constexpr = rows.shape[0]
    rows = tl.minimum(rows, n - 1)[:, None]
    block = blocks + (rows // PANEL * tl.cdiv(k, DEPTH) + step).to(tl.int64) * packing.block_bytes
    row = (rows % PANEL).to(tl.int32)

    word = tl.arange(0, packing.pieces * _WORDS)[None, :]
    places = (word // _WORDS * PANEL + row) * _WORDS + word % _WORDS
    first_word = tl.multiple_of(block.to(tl.pointer_type(tl.int32)), (16, 16))
    words = tl.load(first_word + places, k > 0, 0)  # an empty K has a step, but no blocks
    # A join adds a dimension within each thread, so nothing moves until the values are final.
    codes = tl.join(words, words >> 8)
    if packing.bits == 4:
        codes = tl.join(codes, codes >> 4)
    codes = tl.join(codes, codes >> 16) & ((1 << packing.bits) - 1)
    lanes: tl.constexpr = 4 * packing.pieces
    codes = codes.reshape(count, lanes, packing.groups, DEPTH // lanes // packing.groups)

    of_groups = tl.arange(0, packing.groups)[None, :] * PANEL + row
    if packing.codes == "int4":
        zeros = tl.load(block + packing.zeros_at + of_groups, k > 0, 0).to(tl.int32)
        values = _as_float(codes) - _as_float(zeros)[:, None, :, None]
    elif packing.codes == "int8":
        values = _as_float(codes) - (2.0**23 + _INT8_ZERO_POINT)
    else:
        halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32)
    first_scale = (block + packing.scales_at).to(tl.pointer_type(packing.scale_dtype))
    scales = widen(round_to(widen(tl.load(first_scale + of_groups, k > 0, 0.0)), packing.dtype))
    weights = round_to(values * scales[:, None, :, None], packing.dtype)
    # From piece, lane, pair and half to the order of K.
    weights = weights.reshape(count, packing.pieces, 4, DEPTH // lanes // 2, 2)
    return weights.permute(0, 1, 3, 2, 4).reshape(count, DEPTH)


@triton.jit
def _as_float(x: tl.tensor) -> tl.tensor:
    """2^23 + x."""
    return (x | _UNITS).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["n"])
def unpack_weight(
    blocks: tl.tensor, out: tl.tensor, n: tl.tensor, k: tl.tensor, packing: tl.constexpr
) -> None:
    """Each program writes one block of a contiguous weight."""
    steps = tl.cdiv(k, DEPTH)
    panel, step = tl.program_id(0) // steps, tl.program_id(0) % steps
    rows = panel.to(tl.int64) * PANEL + tl.arange(0, PANEL)
    cols = step.to(tl.int64) * DEPTH + tl.arange(0, DEPTH)[None, :]
    weights = load_weights(blocks, rows, step, n, k, packing)
    tl.store(out + rows[:, None] * k + cols, weights, (rows[:, None] < n) & (cols < k))
