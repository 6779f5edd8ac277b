"""The public functions (docs/interface.md)."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from triton_gemm import dispatch, observer, ops
from triton_gemm.explanation import Explanation, explain_fallback, explain_problem
from triton_gemm.kernels.config import Config
from triton_gemm.tuning import cost_model


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    config: Config | str | None = None,
) -> torch.Tensor:
    """`torch.matmul`: the product of vectors, matrices or batches of them, with broadcasting.

    Args:
        out: Where to write the result. It may have any strides, and may overlap an operand.
        out_dtype: `torch.float32` keeps the sums of 16-bit operands unrounded.
        precision: For float32 operands: `"fp32"` (the fastest route that is as accurate as
            float32), `"ieee"` (CUDA-core multiply-adds only) or `"tf32"`. None follows
            `torch.backends.cuda.matmul.fp32_precision`.
        config: One of `configs(...)`, or its string form, in place of the automatic choice.
    """
    return ops.product("matmul", a, b, out, out_dtype, precision, config)


def mm(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    config: Config | str | None = None,
) -> torch.Tensor:
    """`torch.mm`: (M, K) times (K, N). The options are those of `matmul`."""
    return ops.product("mm", a, b, out, out_dtype, precision, config)


def bmm(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    config: Config | str | None = None,
) -> torch.Tensor:
    """`torch.bmm`: (B, M, K) times (B, K, N). The options are those of `matmul`."""
    return ops.product("bmm", a, b, out, out_dtype, precision, config)


_PRODUCTS = (matmul, mm, bmm)


def explain(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Explanation:
    """How `op(*args, **kwargs)` would run, and why. Nothing is compiled, run or timed."""
    call = _examine(op, args, kwargs)
    if isinstance(call, str):
        return explain_fallback(call)
    return explain_problem(call.problem, call.device, dispatch.current_records(), call.config)


def configs(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> list[Config]:
    """Every legal config for `op(*args, **kwargs)`, the best predicted first.

    The list is empty for a product that torch computes.
    """
    call = _examine(op, args, kwargs)
    return [] if isinstance(call, str) else cost_model.rank(call.problem, call.device)


def tune(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Config:
    """Measure the configs for `op(*args, **kwargs)`, save the fastest right one, and return it.

    It works on random tensors of the same layout; yours are neither read nor written.
    """
    call = _examine(op, args, kwargs)
    if isinstance(call, str):
        raise RuntimeError(f"there is nothing to tune: torch computes this product, because {call}")
    if call.config is not None:
        raise ValueError(f"tune chooses the config, so it cannot take config={call.config}")
    if call.device.interpreted:
        raise RuntimeError("tuning needs a GPU: under TRITON_INTERPRET=1 nothing can be timed")
    with observer.paused():  # the tuner's checks are products too
        return dispatch.tune(call.problem, call.device, call.where)


def _examine(op: Callable[..., torch.Tensor], args: Any, kwargs: Any) -> dispatch.Call | str:
    """The call as the kernels would see it, or the reason why torch would get it."""
    if op not in _PRODUCTS:
        names = ", ".join(f"triton_gemm.{product.__name__}" for product in _PRODUCTS)
        got = getattr(op, "__qualname__", type(op).__name__)
        raise TypeError(f"the first argument must be one of {names}, but got {got}")
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    a, b, out, out_dtype, precision, config = bound.arguments.values()

    ops.check_options(precision, config)
    if not all(map(ops.is_dense, ops.check_tensors(op.__name__, a, b, out).values())):
        return "the kernels take dense tensors only"
    a, b = ops.autocast(a, b, out, out_dtype)
    return dispatch.examine(op.__name__, a, b, out, out_dtype, precision, config)
