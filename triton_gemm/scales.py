"""What the scales of 8-bit operands mean. Their shapes say how they apply."""

import math
from collections.abc import Sequence

import torch

from triton_gemm.internals.symbolic import may_equal, surely

BLOCK = 128  # elements of K, and columns of b, that share a scale


def blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def are_blockwise(m: int, n: int, k: int, of_a: Sequence[int], of_b: Sequence[int]) -> bool:
    """Raises if scales of these shapes fit in no way. If they fit in two, both mean the same."""
    of_a, of_b = tuple(of_a), tuple(of_b)
    pairs = (of_a, (m, 1)), (of_b, (1, n))
    if all(may_equal(shape, lines) or surely(math.prod(shape) == 1) for shape, lines in pairs):
        return False
    blockwise = (m, blocks(k)), (blocks(k), blocks(n))
    if may_equal(of_a, blockwise[0]) and may_equal(of_b, blockwise[1]):
        return True
    raise RuntimeError(
        f"scaled_mm on shapes {(m, k)} and {(k, n)} got scales of shapes {of_a} and {of_b}. It "
        f"takes one element for a whole tensor; {(m, 1)} for a's rows and {(1, n)} for b's "
        f"columns; or {blockwise[0]} and {blockwise[1]} for blocks of {BLOCK}"
    )


def for_each_line(scale: torch.Tensor, size: int, dim: int) -> torch.Tensor:
    """As a matrix whose `dim` has `size` elements."""
    if scale.dim() != 2:
        scale = scale.reshape(1, 1)
    if scale.shape[dim] not in (1, size):
        return scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)
    return scale.expand(size, -1) if dim == 0 else scale.expand(-1, size)


def dequantised(operand: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    rows, cols = operand.shape
    return operand.to(dtype) * for_each_line(for_each_line(scale, rows, 0), cols, 1)
