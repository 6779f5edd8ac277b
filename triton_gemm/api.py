"""The public functions (docs/interface.md)."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from triton_gemm import modes
from triton_gemm.core import rules
from triton_gemm.core.call import LAYERS, SCALED, Call
from triton_gemm.dispatch import counting, planning
from triton_gemm.epilogues import program
from triton_gemm.epilogues.builtin import PLAIN, select
from triton_gemm.explanation import Explanation, explain_fallback, explain_problem
from triton_gemm.fused.function import Fused
from triton_gemm.kernels.config import Config
from triton_gemm.ops import autocast, foreign
from triton_gemm.ops.routing import check_options, multiply
from triton_gemm.quantized import products
from triton_gemm.quantized import tensor as quantized
from triton_gemm.quantized.tensor import QuantizedTensor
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
        out_dtype: `torch.float32` keeps the sums of 16-bit operands unrounded. int8 operands
            need `torch.int32`, and their product is exact.
        precision: For float32 operands: `"fp32"` (the fastest route that is as accurate as
            float32), `"ieee"` (CUDA-core multiply-adds only) or `"tf32"`. None follows
            `torch.backends.cuda.matmul.fp32_precision`.
        config: One of `configs(...)`, or its string form, in place of the automatic choice.
    """
    return multiply(_plain("matmul", a, b, out, out_dtype, precision, config))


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
    return multiply(_plain("mm", a, b, out, out_dtype, precision, config))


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
    return multiply(_plain("bmm", a, b, out, out_dtype, precision, config))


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
    return multiply(_update("addmm", c, a, b, beta, alpha, out, out_dtype, precision, config))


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
    return multiply(_update("baddbmm", c, a, b, beta, alpha, out, out_dtype, precision, config))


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
        weight: Dense, or a `QuantizedTensor`.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`.
        residual: Any shape that broadcasts to the result's. A float32 one makes the result
            float32, as adding it would.
    """
    call = _linear("linear", x, weight, bias, activation, residual, precision, config)
    return quantized.multiply(call) if type(weight) is QuantizedTensor else multiply(call)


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
    tensors = x, gate_weight, up_weight, gate_bias, up_bias
    call = _gated("gated_linear", *tensors, activation, precision, config)
    is_quantized = type(gate_weight) is QuantizedTensor or type(up_weight) is QuantizedTensor
    return quantized.multiply(call) if is_quantized else multiply(call)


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
    return multiply(_scaled(SCALED, a, b, scale_a, scale_b, bias, out_dtype, fast_accum, config))


def grouped_mm(
    a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor, *, config: Config | str | None = None
) -> torch.Tensor:
    """Each group of a's rows times its own matrix: (M, K) and (G, K, N) give (M, N).

    Args:
        offs: The row at which each group ends, as int32 or int64 on a's device. Rows past the
            last come out as zeros. An offset counts as no less than those before it, and as no
            more than M.
    """
    return multiply(_grouped("grouped_mm", a, b, offs, config))


# Each of these makes a `Call` from a public function's name and its arguments, in their order.
# `tuple.__new__` takes half the time of `Call(...)`, which runs Python.


def _plain(op: str, a: Any, b: Any, out: Any, dtype: Any, precision: Any, config: Any) -> Call:
    fields = (a, b), out, (), op, PLAIN, modes.active, dtype, precision, config, False, None, False
    return tuple.__new__(Call, fields)


def _linear(op: str, x: Any, weight: Any, bias: Any, *options: Any) -> Call:
    activation, residual, precision, config = options
    tensors = (x, weight) if bias is None else (x, weight, bias)
    epilogue = select(bias, residual, None, None, activation, False)
    return tuple.__new__(
        Call,
        (
            tensors if residual is None else (*tensors, residual),
            None, (), op, epilogue, modes.active, None, precision, config, False, None, False,
        ),
    )  # fmt: skip


def _gated(op: str, *arguments: Any) -> Call:
    x, gate, up, gate_bias, up_bias, activation, precision, config = arguments
    if up is None:
        raise rules.not_a_tensor(op, "up_weight", up)
    settings = {"op": op, "mode": modes.active, "precision": precision, "config": config}
    return Call.fused(x, gate, gate_bias, None, up, up_bias, activation, **settings)


def _update(op: str, c: Any, *arguments: Any) -> Call:
    a, b, beta, alpha, out, out_dtype, precision, config = arguments
    if c is None:
        raise rules.not_a_tensor(op, "c", c)
    if out is not None and out_dtype is None and rules.accumulates(c, a, out):
        out_dtype = torch.float32
    return Call.fused(
        a, b, c, alpha=rules.number(op, "alpha", alpha), beta=rules.number(op, "beta", beta),
        out=out, op=op, mode=modes.active, out_dtype=out_dtype, precision=precision, config=config,
    )  # fmt: skip


def _scaled(op: str, *arguments: Any) -> Call:
    *tensors, dtype, fast, config = arguments
    settings = {
        "mode": modes.active,
        "out_dtype": dtype,
        "fast_accum": bool(fast),
        "config": config,
    }
    return Call.scaled(*tensors, **settings)


def _grouped(op: str, a: Any, b: Any, offs: Any, config: Any) -> Call:
    call = Call((a, b, offs), op=op, epilogue=PLAIN, mode=modes.active, config=config)
    if getattr(a, "ndim", None) != 2 or getattr(b, "ndim", None) != 3:
        rules.check_types(call)
        rules.check_grouped_ranks(a, b)
    return call


_CALLS: dict[Callable[..., torch.Tensor], Callable[..., Call]] = {
    matmul: _plain, mm: _plain, bmm: _plain, addmm: _update, baddbmm: _update,
    linear: _linear, gated_linear: _gated, scaled_mm: _scaled, grouped_mm: _grouped,
}  # fmt: skip


def explain(op: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> Explanation:
    """How `op(*args, **kwargs)` would run, and why. Nothing is compiled, run or timed."""
    call = _examine(op, args, kwargs)
    if isinstance(call, str):
        return explain_fallback(call)
    return explain_problem(call.problem, call.device, planning.current_records(), call.config)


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
    with counting.paused():  # the tuner's checks are products too
        return planning.tune(call.problem, call.device, call.where)


def _examine(op: Callable[..., torch.Tensor], args: Any, kwargs: Any) -> planning.Lowered | str:
    """The call as the kernels would see it, or the reason why torch would get it."""
    call = op.examine(*args, **kwargs) if isinstance(op, Fused) else _call_of(op, args, kwargs)
    check_options(call)
    rules.check_types(call)
    if call.op in LAYERS and any(type(call.named[x]) is QuantizedTensor for x in call.b_like):
        call = products.as_the_kernels_see_it(quantized.with_storages(call))
    if not all(map(rules.is_dense, call.all_tensors)):
        return "the kernels take dense tensors only"
    call = foreign.materialised(call)
    if call.tensors[0].is_complex():
        call = planning.with_real_rows(call)
    is_cast = program.is_traced(call.epilogue)
    return foreign.why_left_to_torch(call) or planning.examine(
        call if is_cast else autocast.cast(call)
    )


def _call_of(op: Callable[..., torch.Tensor], args: Any, kwargs: Any) -> Call:
    if op not in tuple(_CALLS):
        names = ", ".join(f"triton_gemm.{product.__name__}" for product in _CALLS)
        got = getattr(op, "__qualname__", type(op).__name__)
        raise TypeError(f"the first argument must be fused, or one of {names}, but got {got}")
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    return _CALLS[op](op.__name__, *bound.arguments.values())
