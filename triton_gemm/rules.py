"""torch's rules for a product's shapes, dtypes and devices, with errors that name the values."""

from collections.abc import Sequence
from itertools import zip_longest

import torch

from triton_gemm.problem import PRECISIONS

_RANKS = {"mm": 2, "bmm": 3}


def result_shape(op: str, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """The shape of `torch.<op>` on operands of shapes `a` and `b`."""

    def refuse(cause: str) -> RuntimeError:
        return RuntimeError(f"{op} cannot multiply shapes {tuple(a)} and {tuple(b)}: {cause}")

    if op in _RANKS and not len(a) == len(b) == _RANKS[op]:
        raise refuse(f"both must have {_RANKS[op]} dimensions; matmul takes any number")
    if not a or not b:
        raise refuse("both need at least one dimension")
    b_rows = b[-2] if len(b) > 1 else b[0]
    if a[-1] != b_rows:
        raise refuse(f"the inner sizes {a[-1]} and {b_rows} differ")
    if op == "bmm" and a[0] != b[0]:
        raise refuse(f"the batch sizes {a[0]} and {b[0]} differ; matmul broadcasts, bmm does not")

    batch = []
    for a_size, b_size in zip_longest(a[-3::-1], b[-3::-1], fillvalue=1):
        if a_size != b_size and a_size != 1 and b_size != 1:
            raise refuse(f"the batch sizes {a_size} and {b_size} do not broadcast")
        batch.append(b_size if a_size == 1 else a_size)
    return (*reversed(batch), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def result_dtype(
    op: str, a: torch.dtype, b: torch.dtype, out_dtype: torch.dtype | None
) -> torch.dtype:
    if a != b:
        raise RuntimeError(f"{op} needs operands of one dtype, but got {a} and {b}")
    if out_dtype is None:
        return a
    allowed = (a, torch.float32) if a in (torch.float16, torch.bfloat16) else (a,)
    if out_dtype not in allowed:
        raise RuntimeError(
            f"{op} on {a} operands takes out_dtype {' or '.join(map(str, allowed))}, "
            f"but got {out_dtype!r}"
        )
    return out_dtype


def check_precision(precision: object) -> None:
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"precision must be None or one of {PRECISIONS}, but got {precision!r}")


def check_operands(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
) -> tuple[tuple[int, ...], torch.dtype]:
    """Raise where torch would; otherwise return the result's shape and dtype."""
    shape = result_shape(op, a.shape, b.shape)
    dtype = result_dtype(op, a.dtype, b.dtype, out_dtype)
    if a.device != b.device:
        raise RuntimeError(f"{op} needs operands on one device, but got {a.device} and {b.device}")
    if out is None:
        return shape, dtype
    if out.device != a.device:
        raise RuntimeError(f"{op} has operands on {a.device}, but out is on {out.device}")
    if out.dtype != dtype:
        raise RuntimeError(f"{op} gives {dtype} here, but out is {out.dtype}")
    if out.layout == torch.strided and out.shape == shape and 0 not in shape:
        strides = out.stride()
        if any(size > 1 and stride == 0 for size, stride in zip(shape, strides, strict=True)):
            raise RuntimeError(
                f"{op} cannot write to out of shape {shape} and strides {strides}: "
                "several of its elements share one memory location"
            )
    return shape, dtype
