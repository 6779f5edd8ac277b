"""The formats of `scaled_mm`'s 8-bit operands. The shapes of the scales say which they have."""

import math
from collections.abc import Sequence

import torch

from triton_gemm.formats.description import Format
from triton_gemm.internals.symbolic import may_equal, surely

BLOCK = 128  # the elements of K that the kernels sum before they apply a block's scale

# The (rows, elements of K) that share one scale, for a and for b transposed; 0 means all of them.
# The kernels take 0, 1 or `BLOCK` rows. The depth is 0 or `BLOCK`, and the same for a and b.
# If the scales' shapes fit two entries, both decode alike, and the first is used.
SCALINGS = {
    "tensor": ((0, 0), (0, 0)),
    "row": ((1, 0), (1, 0)),
    "block": ((1, BLOCK), (BLOCK, BLOCK)),
}


def formats(scaling: str, a: torch.dtype, b: torch.dtype) -> tuple[Format, Format]:
    of_a, of_b = SCALINGS[scaling]
    return Format(a, scaling, *of_a), Format(b, scaling, *of_b)


def scale_shapes(scaling: str, m: int, n: int, k: int) -> tuple[Sequence[int], Sequence[int]]:
    """The shapes of `scaled_mm`'s `scale_a` and `scale_b`."""
    of_a, of_b = formats(scaling, torch.int8, torch.int8)
    return of_a.scale_shape(m, k), of_b.scale_shape(n, k)[::-1]


def scaling_of(m: int, n: int, k: int, of_a: Sequence[int], of_b: Sequence[int]) -> str:
    """The key of `SCALINGS` that scales of these shapes have. One scale may serve for all rows."""
    for scaling, blocks in SCALINGS.items():
        shapes = zip((of_a, of_b), scale_shapes(scaling, m, n, k), blocks, strict=True)
        if all(
            may_equal(given, wanted) or (not depth and surely(math.prod(given) == 1))
            for given, wanted, (_, depth) in shapes
        ):
            return scaling
    options = {name: scale_shapes(name, m, n, k) for name in SCALINGS}
    taken = (f"{a} and {b}, a scale for each {name}" for name, (a, b) in options.items())
    raise RuntimeError(
        f"scaled_mm on shapes {(m, k)} and {(k, n)} got scales of shapes {tuple(of_a)} and "
        f"{tuple(of_b)}. It takes {'; '.join(taken)}"
    )
