"""The formats of `scaled_mm`'s 8-bit operands. The shapes of the scales say which they have."""

import math
from collections.abc import Sequence

import torch

from triton_gemm.formats.description import Format
from triton_gemm.internals.symbolic import may_equal, surely

BLOCK = 128  # the elements of K that the kernels sum before they apply a block's scale

# For a and then b: the rows (of b, the columns) and the elements of K that share a scale, with 0
# for all. The kernels take 0, 1 or `BLOCK` rows, and a depth of 0 or `BLOCK` that is the same for
# both. Scales that fit two of these mean the same in both, and take the first.
SCALINGS = {
    "tensor": ((0, 0), (0, 0)),
    "row": ((1, 0), (1, 0)),
    "block": ((1, BLOCK), (BLOCK, BLOCK)),
}


def formats(scaling: str, a: torch.dtype, b: torch.dtype) -> tuple[Format, Format]:
    of_a, of_b = SCALINGS[scaling]
    return Format(a, scaling, *of_a), Format(b, scaling, *of_b)


def scale_shapes(scaling: str, m: int, n: int, k: int) -> tuple[Sequence[int], Sequence[int]]:
    """As `scaled_mm` takes them."""
    of_a, of_b = formats(scaling, torch.int8, torch.int8)
    return of_a.scale_shape(m, k), of_b.scale_shape(n, k)[::-1]


def scaling_of(m: int, n: int, k: int, of_a: Sequence[int], of_b: Sequence[int]) -> str:
    """For scales of these shapes. One element may stand in for a scale for each row."""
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
