"""The public functions (docs/interface.md)."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from triton_gemm import dispatch, modes, ops
from triton_gemm.core import rules
from triton_gemm.explanation import Explanation, explain_fallback, explain_problem
from triton_gemm.fusion import Fusion
from triton_gemm.kernels.config import Config
from triton_gemm.ops import autocast, foreign, grouped, observer, scaled
from triton_gemm.tuning import cost_model

_FUSION_DEFAULTS = Fusion()[Fusion._fields.index("alpha") :]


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
        out_dtype: `torch.float32` keeps the sums of 16-bit operands unrounded. int8 operands
            need `torch.int32`, and their product is exact.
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


def addmm(
    c: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    config: Config | str | None = None,
) -> torch.Tensor:
    """`torch.addmm`: `beta * c + alpha * a @ b`, for any `c` that broadcasts to (M, N).

    With `beta=0`, `c` is not read, and with `alpha=0` neither operand is. `out=c` updates `c` in
    place, and a float32 `c` can take the sums of 16-bit operands that way. The other options are
    those of `matmul`.
    """
    out_dtype, fusion = _update("addmm", c, a, beta, alpha, out, out_dtype)
    return ops.product("addmm", a, b, out, out_dtype, precision, config, fusion)


def baddbmm(
    c: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    config: Config | str | None = None,
) -> torch.Tensor:
    """`torch.baddbmm`: `addmm` for (B, M, K) times (B, K, N)."""
    out_dtype, fusion = _update("baddbmm", c, a, beta, alpha, out, out_dtype)
    return ops.product("baddbmm", a, b, out, out_dtype, precision, config, fusion)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    residual: torch.Tensor | None = None,
    precision: str | None = None,
    config: Config | str | None = None,
) -> torch.Tensor:
    """`activation(F.linear(x, weight, bias)) + residual`, in one kernel and rounded once.

    Args:
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`.
        residual: Any shape that broadcasts to the result's. A float32 one makes the result
            float32, as adding it would.
    """
    fusion = _layer(bias, activation, residual)
    return ops.product("linear", x, weight, None, None, precision, config, fusion)


def gated_linear(
    x: torch.Tensor,
    gate_weight: torch.Tensor,
    up_weight: torch.Tensor,
    gate_bias: torch.Tensor | None = None,
    up_bias: torch.Tensor | None = None,
    *,
    activation: str | None = "silu",
    precision: str | None = None,
    config: Config | str | None = None,
) -> torch.Tensor:
    """`activation(F.linear(x, gate_weight, gate_bias)) * F.linear(x, up_weight, up_bias)`.

    The result is rounded once. The options are those of `linear`.
    """
    fusion = _gate(up_weight, gate_bias, up_bias, activation)
    return ops.product("gated_linear", x, gate_weight, None, None, precision, config, fusion)


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
    config: Config | str | None = None,
) -> torch.Tensor:
    """`(a * scale_a) @ (b * scale_b) + bias`, for FP8 or int8 matrices of any layout and size.

    Args:
        scale_a, scale_b: float32. One element scales a whole operand, (M, 1) a's rows and (1, N)
            b's columns. Together, (M, K/128) and (K/128, N/128), rounded up, scale blocks.
        bias: Of shape (N,).
        out_dtype: `torch.bfloat16`, `torch.float16` or `torch.float32`.
        fast_accum: Leaves FP8 sums in the tensor cores, which keep about 14 bits, for all of K.
    """
    return scaled.multiply(a, b, scale_a, scale_b, bias, out_dtype, fast_accum, config)


def grouped_mm(
    a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor, *, config: Config | str | None = None
) -> torch.Tensor:
    """Each group of a's rows times its own matrix: (M, K) and (G, K, N) give (M, N).

    Args:
        offs: The row at which each group ends, as int32 or int64 on a's device. Rows past the
            last come out as zeros. An offset counts as no less than those before it, and as no
            more than M.
    """
    return grouped.multiply(*grouped.checked(a, b, offs, config), offs, config)


def _update(
    op: str, c: Any, a: Any, beta: Any, alpha: Any, out: Any, out_dtype: torch.dtype | None
) -> tuple[torch.dtype | None, Fusion]:
    if c is None:
        raise rules.not_a_tensor(op, "c", c)
    if out is not None and out_dtype is None and rules.accumulates(c, a, out):
        out_dtype = torch.float32
    alpha, beta = rules.number(op, "alpha", alpha), rules.number(op, "beta", beta)
    return out_dtype, Fusion(c, None, None, None, None, alpha, beta)


def _layer(bias: Any, activation: str | None, residual: Any) -> Fusion | None:
    if activation is not None:
        rules.check_activation(activation)
    elif bias is None and residual is None:
        return None
    # Half the time of `Fusion(...)`, which runs Python.
    return tuple.__new__(Fusion, (bias, residual, None, None, activation, *_FUSION_DEFAULTS))


def _gate(up_weight: Any, gate_bias: Any, up_bias: Any, activation: str | None) -> Fusion:
    if up_weight is None:
        raise rules.not_a_tensor("gated_linear", "up_weight", up_weight)
    rules.check_activation(activation)
    return Fusion(gate_bias, None, up_weight, up_bias, activation)


_PRODUCTS = (matmul, mm, bmm, addmm, baddbmm, linear, gated_linear, scaled_mm, grouped_mm)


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
    name, out, out_dtype, fusion = op.__name__, None, None, None
    if op is scaled_mm:
        a, b, scale_a, scale_b, bias, out_dtype, fast_accum, config = bound.arguments.values()
        fusion = scaled.checked(a, b, scale_a, scale_b, bias, fast_accum, config)
        return dispatch.examine(name, a, b, None, out_dtype, None, config, fusion, modes.active)
    if op is grouped_mm:
        a, b, offs, config = bound.arguments.values()
        (a, b), fusion = grouped.checked(a, b, offs, config), Fusion(offsets=offs)
        return dispatch.examine(name, a, b, None, None, None, config, fusion, modes.active)

    *given, precision, config = bound.arguments.values()
    if op is linear:
        a, b, *rest = given
        fusion = _layer(*rest)
    elif op is gated_linear:
        a, b, *rest = given
        fusion = _gate(*rest)
    elif name in rules.UPDATES:
        c, a, b, beta, alpha, out, out_dtype = given
        out_dtype, fusion = _update(name, c, a, beta, alpha, out, out_dtype)
    else:
        a, b, out, out_dtype = given

    ops.check_options(precision, config)
    tensors = ops.check_tensors(name, a, b, out, fusion).values()
    if not all(map(rules.is_dense, tensors)):
        return "the kernels take dense tensors only"
    if reason := foreign.why_left_to_torch(tensors, None, config, precision):
        return reason
    a, b, fusion = autocast.operands(a, b, out, out_dtype, fusion)
    return dispatch.examine(name, a, b, out, out_dtype, precision, config, fusion, modes.active)
