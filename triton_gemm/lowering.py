"""Turns the tensors of any `matmul` into a `Problem`, by strides alone: nothing is copied."""

import functools
from itertools import permutations
from typing import NamedTuple

import torch

from triton_gemm.problem import Operand, Problem, TensorSpec

# Many problems have the same b, and what is known of it need then be worked out only once.
_shared_operand = functools.lru_cache(maxsize=256)(Operand)


class _Axis(NamedTuple):
    """One dimension of the output, and the step that each tensor takes along it."""

    size: int
    a: int
    b: int
    out: int


def lower(a: TensorSpec, b: TensorSpec, out: TensorSpec, precision: str | None) -> Problem:
    """The problem for tensors that passed `rules.check_operands`."""
    if len(b.shape) == 1:
        b, out = b.with_unit_dim(1), out.with_unit_dim(len(out.shape))
    if len(a.shape) == 1:
        a, out = a.with_unit_dim(0), out.with_unit_dim(len(out.shape) - 1)

    rows = _Axis(a.shape[-2], a.stride(-2), 0, out.stride(-2))
    cols = _Axis(b.shape[-1], 0, b.stride(-1), out.stride(-1))
    batch = _merge_all(
        [
            _Axis(out.shape[dim], a.stride(dim), b.stride(dim), out.stride(dim))
            for dim in range(-len(out.shape), -2)
            if out.shape[dim] != 1
        ]
    )
    # A batch that shares one b is only more rows, and one that shares an a more columns.
    # One tall product fills its tiles; many short ones do not.
    for axis in batch[::-1]:
        if axis.b == 0 and (taller := _merge(axis, rows) or _merge(rows, axis)):
            rows = taller
        elif axis.a == 0 and (wider := _merge(axis, cols) or _merge(cols, axis)):
            cols = wider
        else:
            continue
        batch.remove(axis)

    k = a.shape[-1]
    sizes, a_batch, b_batch, out_batch = zip(*batch, strict=True) if batch else ((),) * 4
    return Problem(
        sizes,
        Operand(a.dtype, rows.size, k, rows.a, a.stride(-1), a_batch, a.base_aligned),
        _shared_operand(b.dtype, k, cols.size, b.stride(-2), cols.b, b_batch, b.base_aligned),
        Operand(out.dtype, rows.size, cols.size, rows.out, cols.out, out_batch, out.base_aligned),
        precision if a.dtype == torch.float32 else None,
    )


def _merge(outer: _Axis, inner: _Axis) -> _Axis | None:
    """One axis for both, if in every tensor a step of `outer` is a whole run of `inner`."""
    if inner.size == 1:
        return outer
    if all(far == inner.size * near for far, near in zip(outer[1:], inner[1:], strict=True)):
        return inner._replace(size=outer.size * inner.size)
    return None


def _merge_all(axes: list[_Axis]) -> list[_Axis]:
    for outer, inner in permutations(range(len(axes)), 2):
        if merged := _merge(axes[outer], axes[inner]):
            return _merge_all(
                [merged if i == inner else axis for i, axis in enumerate(axes) if i != outer]
            )
    return axes
