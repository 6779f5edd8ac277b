"""An operand's gradient as one product: in its layout, and summed over where it was broadcast."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from triton_gemm.internals.symbolic import surely
from triton_gemm.internals.torch_internals import is_watched

# A product for each matrix may take this many times the memory that copies would.
_MOST_PARTIALS = 4


class Shape(NamedTuple):
    """All that backward needs of an operand whose values it does not."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, operand: Tensor) -> "Shape":
        return tuple.__new__(cls, (operand.shape, operand.stride()))  # `cls(...)` runs Python

    @property
    def by_columns(self) -> bool:
        return not surely(self.strides[-1] == 1) and surely(self.strides[-2] == 1)


Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # the third is an addend


def of_left(
    multiply: Multiply, gradient: Tensor, weight: Tensor, shape: Shape, addend: Tensor | None = None
) -> Tensor:
    """`gradient @ weight`, which sums to `shape`."""
    if weight.dim() == 2 and not shape.by_columns:  # nothing was broadcast
        return multiply(gradient, weight, addend)
    return of_right(multiply, gradient.mT, weight, shape, addend)


def of_right(
    multiply: Multiply, x: Tensor, y: Tensor, shape: Shape, addend: Tensor | None = None
) -> Tensor:
    """`x.mT @ y`, which sums to `shape`. A batch that must be summed joins K where that pays."""
    is_layer = len(shape.sizes) == 2 and addend is None
    if is_layer and not is_watched() and x.is_contiguous() and y.is_contiguous():
        if x.dim() > 2:  # the same answer as below, sooner
            x, y = as_rows(x), as_rows(y)
    elif summed := _summed_dims(x, y, shape):
        if addend is not None:  # it must not be added once for each matrix
            alone = of_right(multiply, x, y, shape)
            return alone.sum_to_size(shape.sizes) + addend.sum_to_size(shape.sizes)
        if _is_worth_folding(x, y, summed, shape):
            x, y = _folded(x, summed, shape), _folded(y, summed, shape)
    if shape.by_columns:  # or autograd would copy a weight's gradient into the weight's layout
        return multiply(y.mT, x, None if addend is None else addend.mT).mT
    return multiply(x.mT, y, addend)


def _summed_dims(x: Tensor, y: Tensor, shape: Shape) -> list[int]:
    """The batch dimensions that x and y both have, and `shape` lacks."""
    sizes, x_sizes, y_sizes = shape.sizes, x.shape, y.shape
    dims = range(-min(len(x_sizes), len(y_sizes)), -2)
    if len(sizes) == 2 and len(x_sizes) == len(y_sizes):  # a weight: only it was broadcast
        return list(dims)
    return [
        dim
        for dim in dims
        if (-dim > len(sizes) or surely(sizes[dim] == 1))
        and not (surely(x_sizes[dim] == 1) or surely(y_sizes[dim] == 1))
    ]


def _is_worth_folding(x: Tensor, y: Tensor, dims: list[int], shape: Shape) -> bool:
    copied = sum(t.numel() for t in (x, y) if not _folds_as_a_view(t, dims))
    partials = math.prod(shape.sizes) * math.prod([x.shape[dim] for dim in dims])
    return not surely(_MOST_PARTIALS * copied > partials)


def _folds_as_a_view(tensor: Tensor, dims: list[int]) -> bool:
    axes = [(tensor.shape[d], tensor.stride(d)) for d in (*dims, -2)]
    axes = [(size, stride) for size, stride in axes if not surely(size == 1)]
    return all(surely(far == size * near) for (_, far), (size, near) in pairwise(axes))


def as_rows(tensor: Tensor) -> Tensor:
    *rows, cols = tensor.shape
    return tensor.reshape(math.prod(rows), cols)


def _folded(tensor: Tensor, dims: list[int], shape: Shape) -> Tensor:
    """With `dims` made part of its rows. They stay, with size 1, unless `shape` has no batch."""
    if len(shape.sizes) == 2:
        return as_rows(tensor)
    *batch, rows, cols = tensor.shape
    rows *= math.prod([tensor.shape[dim] for dim in dims])
    sizes = [1 if dim in dims else size for dim, size in enumerate(batch, -tensor.dim())]
    return tensor.movedim(dims, list(range(-2 - len(dims), -2))).reshape(*sizes, rows, cols)
