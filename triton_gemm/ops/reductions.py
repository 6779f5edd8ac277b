"""An operand's gradient as one product: in its layout, and summed over where it was broadcast."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from triton_gemm.fusion import Fusion

# A product for each matrix may take this many times the memory that copies would.
_MOST_PARTIALS = 4


class Shape(NamedTuple):
    """All that backward needs of an operand whose values it does not."""

    sizes: tuple[int, ...]
    by_columns: bool

    @classmethod
    def of(cls, operand: Tensor) -> "Shape":
        *_, down, across = operand.stride()
        return cls(operand.shape, bool(down == 1 and across != 1))


def transposed_product(
    multiply: Callable[[Tensor, Tensor, Fusion], Tensor],
    x: Tensor,
    y: Tensor,
    shape: Shape,
    fusion: Fusion,
) -> Tensor:
    """`x.mT @ y`, which sums to `shape`. A batch that must be summed joins K where that pays."""
    dims = max(x.dim(), y.dim())
    batch = (1,) * (dims - len(shape.sizes)) + tuple(shape.sizes[:-2])
    summed = [
        dim
        for dim, size in enumerate(batch, -dims)
        if size == 1 and -dim <= min(x.dim(), y.dim()) and x.shape[dim] != 1 and y.shape[dim] != 1
    ]
    if summed and fusion.addend is not None:  # it must not be added once for each matrix
        alone = transposed_product(multiply, x, y, shape, fusion._replace(addend=None))
        return alone.sum_to_size(shape.sizes) + fusion.addend.sum_to_size(shape.sizes)
    if summed and _is_worth_folding(x, y, summed, math.prod(shape.sizes)):
        x, y = _folded(x, summed, shape), _folded(y, summed, shape)
    if shape.by_columns:  # or autograd would copy a weight's gradient into the weight's layout
        return multiply(y.mT, x, fusion.map(lambda addend: addend.mT)).mT
    return multiply(x.mT, y, fusion)


def _is_worth_folding(x: Tensor, y: Tensor, dims: list[int], elements: int) -> bool:
    copied = sum(t.numel() for t in (x, y) if not _folds_as_a_view(t, dims))
    return _MOST_PARTIALS * copied <= elements * math.prod([x.shape[dim] for dim in dims])


def _folds_as_a_view(tensor: Tensor, dims: list[int]) -> bool:
    axes = [(tensor.shape[d], tensor.stride(d)) for d in (*dims, -2) if tensor.shape[d] != 1]
    return all(far == size * near for (_, far), (size, near) in pairwise(axes))


def _folded(tensor: Tensor, dims: list[int], shape: Shape) -> Tensor:
    """With `dims` made part of its rows. They stay, with size 1, unless `shape` has no batch."""
    *batch, rows, cols = tensor.shape
    rows *= math.prod([tensor.shape[dim] for dim in dims])
    if len(shape.sizes) == 2:
        return tensor.reshape(rows, cols)
    sizes = [1 if dim in dims else size for dim, size in enumerate(batch, -tensor.dim())]
    return tensor.movedim(dims, list(range(-2 - len(dims), -2))).reshape(*sizes, rows, cols)
