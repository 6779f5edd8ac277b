"""Loads a block of an operand by pointers, even of the real matrix that stands for a complex one.

`core/embedding.py` defines that matrix.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_gemm.core.operand import VECTOR_BYTES, Operand
from triton_gemm.kernels.addressing import Strided, inside, pointers_to, strided
from triton_gemm.kernels.launch import Constant, Multiple, Pointer

STRIDED_FIELDS = tl.constexpr(len(Strided._fields))  # an argument with more is an `Embedded`


class EmbeddingTraits(NamedTuple):
    """Compiled in. Triton 3.6 would lose a constant that had run-time values beside it."""

    inner: Any  # the dimension that is nearer to contiguous
    is_dense: Any  # whether it is contiguous
    pairs_inner: Any  # whether two indices along it share a complex element
    pairs_outer: Any


class Embedded(NamedTuple):
    """A `Strided` whose strides lead from one complex element to the next, counted in floats."""

    pointer: Any
    sizes: Any
    strides: Any
    signs: Any  # at run time, so that conjugates need no binary of their own
    traits: Any


def source(x: Operand, *, wide: bool = True) -> Strided | Embedded:
    """The argument for `load`."""
    if x.embedding is None:
        return strided(x, wide=wide)
    inner, sizes = int(not x.is_column_major), (x.rows, x.cols)
    paired = x.embedding.pairs_rows, x.embedding.pairs_cols
    outer_strides = (*x.batch_strides, x.strides[-1 - inner])
    length = sizes[inner] * (1 if paired[inner] else 2)
    vector = math.gcd(VECTOR_BYTES // 4 if x.base_aligned else 2, length, *outer_strides)
    inner_factor = vector if paired[inner] else vector // 2
    constants = inner, x.strides[inner - 2] == 2, paired[inner], paired[1 - inner]
    return Embedded(
        Pointer(x.tensor, x.dtype, x.base_aligned, x.offset),
        tuple(
            Multiple(size, inner_factor if dim == inner else 1) for dim, size in enumerate(sizes)
        ),
        tuple(Multiple(stride, math.gcd(stride, vector)) for stride in x.strides),
        x.embedding.signs,
        EmbeddingTraits(*(Constant(tl.constexpr(int(value))) for value in constants)),
    )


@triton.jit
def load(
    x: tl.tuple, batch: tl.tuple, matrix: tl.tensor, rows: tl.tensor, cols: tl.tensor,
    eviction: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """With zeros past the edges. The indices must come in whole pairs, if the operand's do."""
    if len(x) == STRIDED_FIELDS:
        pointers = pointers_to(x, batch, matrix, rows, cols)
        return tl.load(pointers, inside(x, rows, cols), 0.0, eviction_policy=eviction)
    else:
        bits = _load_bits(x, batch, matrix, (rows, cols))
        is_negated = (x.signs >> (2 * (rows & 1) + (cols & 1)).to(tl.int32)) & 1
        return (bits ^ (is_negated << 31)).to(tl.float32, bitcast=True)


@triton.jit
def _load_bits(x: Embedded, batch: tl.tuple, matrix: tl.tensor, indices: tl.tuple) -> tl.tensor:
    """Neighbouring lanes read neighbouring memory, and then pick the parts that they want.

    An element that is wanted twice is loaded twice, and the second time L1 has it.
    """
    inner: tl.constexpr = x.traits.inner
    along, across = indices[inner].to(tl.int64), indices[1 - inner].to(tl.int64)
    stride, mask = x.strides[len(batch) + inner], inside(x, indices[0], indices[1])
    zero = tl.cast(0, tl.int32)
    lines = pointers_to(x, batch, matrix, zero, zero)
    lines += (across >> 1 if x.traits.pairs_outer else across) * x.strides[len(batch) + 1 - inner]
    if not x.traits.pairs_inner:
        offsets = along if x.traits.is_dense else along * (stride >> 1)
        whole = tl.load(lines.to(tl.pointer_type(tl.int64), bitcast=True) + offsets, mask, 0)
        return tl.where(across & 1 == 0, whole, whole >> 32).to(tl.int32)
    else:
        offsets = along if x.traits.is_dense else (along >> 1) * stride + (along & 1)
        bits = tl.load(lines + offsets, mask, 0.0).to(tl.int32, bitcast=True)
        if x.traits.pairs_outer:
            bits = tl.where(across & 1 == 0, bits, _neighbours(bits, inner))
        return bits


@triton.jit
def _neighbours(bits: tl.tensor, dim: tl.constexpr) -> tl.tensor:
    """Swaps the two elements of each pair. One thread holds both, so nothing moves."""
    if dim == 0:
        pairs = bits.reshape(bits.shape[0] // 2, 2, bits.shape[1])
    else:
        pairs = bits.reshape(bits.shape[0], bits.shape[1] // 2, 2)
    return (tl.sum(pairs, dim + 1, keep_dims=True) - pairs).reshape(bits.shape)
