"""Turns a call into a `Problem`, by strides alone: nothing is copied."""

import functools
from dataclasses import replace
from itertools import permutations

from triton_gemm import modes
from triton_gemm.core import rules
from triton_gemm.core.call import GROUPED, SCALED, Call
from triton_gemm.core.operand import Operand, TensorSpec, round_up
from triton_gemm.core.problem import FLOATS, FP8, WITH_PRECISION, Groups, Problem
from triton_gemm.epilogues import builtin
from triton_gemm.formats import scaled
from triton_gemm.formats.description import Format
from triton_gemm.formats.packed import DEPTH, PackedShape

# Many problems have the same b, and what is known of it need then be worked out only once.
_shared_operand = functools.lru_cache(maxsize=256)(Operand)

# One dimension of the output: its size, and then the step that each tensor takes along it.
_Axis = tuple[int, ...]

_LEAST_SPLIT, _SPLIT_PER_COLUMN, _FEWEST_SPLITS, _MOST_SPLITS = 1024, 16, 4, 64


def lower(call: Call) -> Problem:
    """For a call of `TensorSpec`s that passed `rules.check`."""
    if call.packed:
        return _packed(call, call.packed)
    # A complex result's columns must stay contiguous, which a batch among them might not be.
    problem = _dense(call, may_widen=not call.tensors[0].dtype.is_complex)
    return replace(problem, symmetric=True) if call.aliased and _is_symmetric(problem) else problem


def _is_symmetric(problem: Problem) -> bool:
    """For operands that start at one address.

    Batch-invariant mode needs no such flag, since it sums every element in the same order.
    """
    a, b, epilogue = problem.a, problem.b.transposed(), problem.epilogue
    if a.dtype not in FLOATS or problem.groups or problem.split_length or not problem.flops:
        return False
    if epilogue.weights or epilogue.is_by_blocks or epilogue.adds_to_out:
        return False
    return a.rows == b.rows > 1 and a.lies_like(b)


def _packed(call: Call, packed: PackedShape) -> Problem:
    """The weight counts as K-major and aligned. No kernel splits K in batch-invariant mode."""
    (packing, n, k), dtype = packed, call.tensors[0].dtype
    pitch = round_up(k, DEPTH)
    problem = _dense(
        call.as_layer(lambda _: TensorSpec((n, k), (pitch, 1), dtype)), may_widen=False
    )
    format = Format(dtype, packing=packing)
    b = replace(problem.b, format=format, row_stride=1, col_stride=pitch, zero_padded=True)
    up, split_length = problem.up and replace(b, tensor="up"), problem.split_length and max(k, 1)
    return replace(problem, b=b, up=up, split_length=split_length)


def _dense(call: Call, *, may_widen: bool) -> Problem:
    result, invariant = rules.result_of(call), bool((call.mode or 0) & modes.INVARIANT)
    out = call.out if call.out is not None and call.out.shape == result.shape else result
    call = call.as_matmul()
    named, epilogue, (a, b) = call.named, call.epilogue, call.tensors[:2]
    if call.op == GROUPED:
        return _grouped(a, b, out, named["offs"], invariant)
    rights = [named[name] for name in call.b_like]
    if epilogue.scalars == builtin.ALPHA_BETA:
        epilogue = builtin.simplified(epilogue, *call.scalars)
        if call.scalars[0] == 0:  # as in BLAS, a NaN in an operand must not reach the result
            a = a._replace(shape=(*a.shape[:-1], 0))
    results = [out, *(named[name] for name in epilogue.inputs)]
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
        if shares_b and (taller := merge(axis, rows) or merge(rows, axis)):
            rows = taller
        elif may_widen and shares_a and (wider := merge(axis, cols) or merge(cols, axis)):
            cols = wider
        else:
            continue
        batch.remove(axis)

    (m, *down), (n, *across), k = rows, cols, a.shape[-1]
    sizes, *steps = zip(*batch, strict=True) if batch else ((),) * len(rows)

    def lowered(name: str, i: int) -> Operand:
        x, is_right = tensors[i], 0 < i <= len(rights)
        make, height = (_shared_operand, k) if is_right else (Operand, m)
        strides = x.stride(-2) if is_right else down[i], across[i] if i else x.stride(-1)
        width, format = n if i else k, Format(x.dtype, conjugated=x.conjugated)
        return make(name, format, height, width, *strides, steps[i], x.base_aligned)

    names = ("a", *call.b_like, "out", *epilogue.inputs)
    left, right, *others = map(lowered, names, range(len(names)))
    up = others.pop(0) if epilogue.weights else None
    if call.op == SCALED and k:
        of_a, of_b = call.formats()
        if not (of_a.scale_depth or named["scale_a"].stride(-2) or named["scale_b"].stride(-1)):
            of_a, of_b = scaled.formats("tensor", a.dtype, b.dtype)  # each repeats one number
        left = _with_scales(left, of_a, "scale_a", named["scale_a"])
        right = _with_scales(right.transposed(), of_b, "scale_b", named["scale_b"].t()).transposed()
    return Problem(
        sizes, left, right, others[0],
        modes.allowed_precision(call.precision) if a.dtype in WITH_PRECISION else None,
        epilogue, tuple(others[1:]), up,
        split_length=split_length(shape[-1], k) if invariant else 0,
        fast_accum=call.fast_accum and a.dtype in FP8 and not left.format.scale_depth,
    )  # fmt: skip


def _with_scales(operand: Operand, format: Format, name: str, spec: TensorSpec) -> Operand:
    """Both have K along their columns."""
    shape = format.scale_shape(operand.rows, operand.cols)
    scales = Operand(name, Format(spec.dtype), *shape, spec.stride(-2), spec.stride(-1), (), True)
    return replace(operand, format=format, scales=scales)


def _grouped(
    a: TensorSpec, b: TensorSpec, out: TensorSpec, offsets: TensorSpec, invariant: bool
) -> Problem:
    def lowered(name: str, x: TensorSpec, rows: int, cols: int) -> Operand:
        strides = x.stride(-2), x.stride(-1), (x.stride(-3),)
        return Operand(name, Format(x.dtype), rows, cols, *strides, x.base_aligned)

    (m, k), n = a.shape, b.shape[-1]
    k = k if offsets.shape[0] else 0  # with no group there is no b to read
    operands = lowered("a", a, m, k), lowered("b", b, k, n), lowered("out", out, m, n)
    groups = Groups("m" if len(b.shape) == 3 else "k", offsets.dtype, offsets.stride(-1))
    split_length = max(k, 1) if invariant else 0
    return Problem(offsets.shape, *operands, None, split_length=split_length, groups=groups)


def split_length(n: int, k: int) -> int:
    """`Problem.split_length`. With few rows and columns, an unsplit K leaves most SMs idle.

    Splits are long enough that their float32 partial sums take an eighth of a 16-bit a's bytes.
    """
    least = max(_LEAST_SPLIT, _SPLIT_PER_COLUMN * n, -(-k // _MOST_SPLITS))
    length = -(-least // _LEAST_SPLIT) * _LEAST_SPLIT
    return length if k >= _FEWEST_SPLITS * length else max(k, 1)


def merge(outer: _Axis, inner: _Axis) -> _Axis | None:
    """One axis for both, if in every tensor a step of `outer` is a whole run of `inner`."""
    size, *steps = inner
    if size == 1:
        return outer
    if all(far == size * near for far, near in zip(outer[1:], steps, strict=True)):
        return (outer[0] * size, *steps)
    return None


def _merge_all(axes: list[_Axis]) -> list[_Axis]:
    for outer, inner in permutations(range(len(axes)), 2):
        if merged := merge(axes[outer], axes[inner]):
            return _merge_all(
                [merged if i == inner else axis for i, axis in enumerate(axes) if i != outer]
            )
    return axes
