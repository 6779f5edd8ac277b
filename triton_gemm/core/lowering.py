"""Turns the tensors of any `matmul` into a `Problem`, by strides alone: nothing is copied."""

import functools
from itertools import permutations

import torch

from triton_gemm import scales
from triton_gemm.core.operand import Operand, TensorSpec
from triton_gemm.core.problem import FP8, PLAIN, Epilogue, Groups, Problem, Scale, Scales
from triton_gemm.fusion import Fusion

# Many problems have the same b, and what is known of it need then be worked out only once.
_shared_operand = functools.lru_cache(maxsize=256)(Operand)

# One dimension of the output: its size, and then the step that each tensor takes along it.
_Axis = tuple[int, ...]

_LEAST_RUN, _RUN_PER_COLUMN, _FEWEST_RUNS, _MOST_RUNS = 1024, 16, 4, 64


def lower(
    a: TensorSpec,
    b: TensorSpec,
    out: TensorSpec,
    precision: str | None,
    fusion: Fusion | None = None,
    *,
    invariant: bool = False,
) -> Problem:
    """The problem for tensors that passed `rules.check_operands`. `fusion` holds specs too."""
    if fusion is not None and fusion.offsets is not None:
        return _grouped(a, b, out, fusion.offsets, invariant)
    if fusion is not None and fusion.beta == 0:
        fusion = fusion._replace(addend=None)  # a NaN in it must not reach the result
    addend, residual, up, up_addend = (None,) * 4 if fusion is None else fusion.terms
    rights = [x for x in (b, up) if x is not None]
    results = [x for x in (out, addend, residual, up_addend) if x is not None]
    if len(b.shape) == 1:
        rights = [x.with_unit_dim(1) for x in rights]
        results = [x.with_unit_dim(len(x.shape)) for x in results]
    if len(a.shape) == 1:
        a, results = a.with_unit_dim(0), [x.with_unit_dim(-1) for x in results]
    tensors, shape = (a, *rights, *results), results[0].shape

    rows = (shape[-2], a.stride(-2), *[0] * len(rights), *[x.stride(-2) for x in results])
    cols = (shape[-1], 0, *[x.stride(-1) for x in tensors[1:]])
    batch = _merge_all(
        [
            (shape[dim], *[x.stride(dim) for x in tensors])
            for dim in range(-len(shape), -2)
            if shape[dim] != 1
        ]
    )
    # A batch that shares one b is only more rows, and one that shares an a more columns.
    # One tall product fills its tiles; many short ones do not.
    for axis in batch[::-1]:
        shares_a, shares_b = axis[1] == 0, not any(axis[2 : 2 + len(rights)])
        if shares_b and (taller := _merge(axis, rows) or _merge(rows, axis)):
            rows = taller
        elif shares_a and (wider := _merge(axis, cols) or _merge(cols, axis)):
            cols = wider
        else:
            continue
        batch.remove(axis)

    (m, *down), (n, *across), k = rows, cols, a.shape[-1]
    sizes, *steps = zip(*batch, strict=True) if batch else ((),) * len(rows)
    left = Operand(a.dtype, m, k, down[0], a.stride(-1), steps[0], a.base_aligned)
    right, *ups = [
        _shared_operand(x.dtype, k, n, x.stride(-2), across[i], steps[i], x.base_aligned)
        for i, x in enumerate(rights, 1)
    ]
    result, *terms = [
        Operand(x.dtype, m, n, down[i], across[i], steps[i], x.base_aligned)
        for i, x in enumerate(results, 1 + len(rights))
    ]
    return Problem(
        sizes,
        left,
        right,
        result,
        precision if a.dtype == torch.float32 else None,
        PLAIN if fusion is None else _epilogue(fusion, ups, terms),
        _run_length(shape[-1], k) if invariant else 0,
        _scales(fusion, m, n, k, a.dtype) if fusion and fusion.scales and k else None,
    )


def _scales(fusion: Fusion, m: int, n: int, k: int, dtype: torch.dtype) -> Scales:
    of_a, of_b = fusion.scales
    blockwise = scales.are_blockwise(m, n, k, of_a.shape, of_b.shape)
    if blockwise:
        a = Scale(1, of_a.stride(-2), of_a.stride(-1))
        b = Scale(scales.BLOCK, of_b.stride(-1), of_b.stride(-2))
    else:
        down, across = of_a.stride(-2), of_b.stride(-1)
        lines = 1 if down or across else scales.BLOCK  # so that one row needs no binary of its own
        a, b = Scale(lines, down, 0), Scale(lines, across, 0)
    return Scales(a, b, blockwise, fusion.fast_accum and dtype in FP8 and not blockwise)


def _grouped(
    a: TensorSpec, b: TensorSpec, out: TensorSpec, offsets: TensorSpec, invariant: bool
) -> Problem:
    (m, k), n = a.shape, b.shape[-1]
    k = k if offsets.shape[0] else 0  # with no group there is no b to read
    left, right, result = (
        Operand(x.dtype, rows, cols, x.stride(-2), x.stride(-1), (x.stride(-3),), x.base_aligned)
        for x, rows, cols in ((a, m, k), (b, k, n), (out, m, n))
    )
    groups = Groups("m" if len(b.shape) == 3 else "k", offsets.dtype, offsets.stride(-1))
    run_length = max(k, 1) if invariant else 0
    return Problem(offsets.shape, left, right, result, None, PLAIN, run_length, None, groups)


def _epilogue(fusion: Fusion, ups: list[Operand], terms: list[Operand]) -> Epilogue:
    addend, residual, up, up_addend = (
        None if spec is None else lowered.pop(0)
        for spec, lowered in zip(fusion.terms, (terms, terms, ups, terms), strict=True)
    )
    scaled = fusion.alpha != 1 or (addend is not None and fusion.beta != 1)
    return Epilogue(addend, residual, up, up_addend, fusion.activation, scaled, bool(fusion.kept))


def _run_length(n: int, k: int) -> int:
    """`Problem.run_length`. Few rows and few columns would leave most SMs idle if K stayed whole.

    Runs are long enough that their float32 sums take an eighth of a 16-bit a's bytes.
    """
    least = max(_LEAST_RUN, _RUN_PER_COLUMN * n, -(-k // _MOST_RUNS))
    length = -(-least // _LEAST_RUN) * _LEAST_RUN
    return length if k >= _FEWEST_RUNS * length else max(k, 1)


def _merge(outer: _Axis, inner: _Axis) -> _Axis | None:
    """One axis for both, if in every tensor a step of `outer` is a whole run of `inner`."""
    size, *steps = inner
    if size == 1:
        return outer
    if all(far == size * near for far, near in zip(outer[1:], steps, strict=True)):
        return (outer[0] * size, *steps)
    return None


def _merge_all(axes: list[_Axis]) -> list[_Axis]:
    for outer, inner in permutations(range(len(axes)), 2):
        if merged := _merge(axes[outer], axes[inner]):
            return _merge_all(
                [merged if i == inner else axis for i, axis in enumerate(axes) if i != outer]
            )
    return axes
