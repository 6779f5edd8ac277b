"""The activations. In float32 each is within 2^-21 of |x|.

With a short K, an epilogue has only a dozen instructions for each result before the tensor cores
run dry. So these use the special-function unit directly, and not the maths library. Each also adds
the residual, if there is one, so that a last multiplication and that addition are one `fma`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional

from triton_gemm.internals import torch_internals, triton_internals

_INTERPRETED = tl.constexpr(triton_internals.INTERPRETING)
_LOG2_E = tl.constexpr(math.log2(math.e))
_ROOT_HALF = tl.constexpr(math.sqrt(0.5))
# (1 + tanh(y)) / 2 is the sigmoid of 2y, and here y is a cubic in x.
_TANH_LINEAR = tl.constexpr(math.sqrt(8 / math.pi))
_TANH_CUBIC = tl.constexpr(0.044715 * math.sqrt(8 / math.pi))
_NO_TAIL = tl.constexpr(16.0)  # from here on, the fitted tail underflows to 0


class Activation(NamedTuple):
    function: Any  # in the kernel: (x, a residual or None) -> activation(x) + residual
    reference: Callable[[Any], Any]  # in torch
    backward: Callable[..., torch.Tensor]  # (gradient, x) -> gradient * slope at x
    clocks: float = 0  # SM clocks for each result, for the cost model
    backward_takes_result: bool = False  # in place of x, which then need not be saved


@triton.jit
def _plus(x: tl.tensor, residual: tl.tensor) -> tl.tensor:
    return x if residual is None else x + residual


@triton.jit
def _relu(x: tl.tensor, residual: tl.tensor) -> tl.tensor:
    return _plus(tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL), residual)


@triton.jit
def _gelu(x: tl.tensor, residual: tl.tensor) -> tl.tensor:
    """gelu(x) = relu(x) - |x| * tail(|x|), where tail is that of the normal distribution."""
    if x.dtype == tl.float64:
        return _plus(tl.fma(0.5 * x, tl.erf(x * _as(_ROOT_HALF, x)), 0.5 * x), residual)
    # The tail's logarithm, in a minimax fit that is weighted by the tail.
    t = tl.minimum(tl.abs(x), _NO_TAIL)
    power = tl.fma(t, 2.40398858e-05, -6.86267915e-04)
    power = tl.fma(t, power, 7.80728087e-03)
    power = tl.fma(t, power, -5.30037321e-02)
    power = tl.fma(t, power, -4.59053636e-01)
    power = tl.fma(t, power, -1.15112019)
    return _plus(tl.fma(t * -1.0, tl.exp2(tl.fma(t, power, -1.0)), _relu(x, None)), residual)


@triton.jit
def _gelu_tanh(x: tl.tensor, residual: tl.tensor) -> tl.tensor:
    return _times_sigmoid(x, x * tl.fma(x * x, _as(_TANH_CUBIC, x), _as(_TANH_LINEAR, x)), residual)


@triton.jit
def _silu(x: tl.tensor, residual: tl.tensor) -> tl.tensor:
    return _times_sigmoid(x, x, residual)


@triton.jit
def _times_sigmoid(x: tl.tensor, y: tl.tensor, residual: tl.tensor) -> tl.tensor:
    sigmoid = 1 / (1 + tl.exp(-y)) if y.dtype == tl.float64 else logistic(y, 1.0)
    return x * sigmoid if residual is None else tl.fma(x, sigmoid, residual)


@triton.jit
def logistic(x: tl.tensor, rate: tl.constexpr) -> tl.tensor:
    """The sigmoid of `rate * x`, in float32. A subnormal result becomes 0."""
    divisor = 1 + tl.exp2(x * (rate * -_LOG2_E))
    if _INTERPRETED:
        return 1 / divisor
    else:  # noqa: RET505 (a division would first scale its divisor, in case that were subnormal)
        reciprocal: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
        return tl.inline_asm_elementwise(reciprocal, "=r,r", [divisor], tl.float32, True, 1)


@triton.jit
def _as(number: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """`number` in the precision of `like`. Triton would round a bare literal to float32."""
    return tl.full((), number, tl.float64) if like.dtype == tl.float64 else number


def _silu_backward(gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled() and not torch_internals.is_in_dual_level():
        return torch.ops.aten.silu_backward.default(gradient, x)  # it has no derivative of its own
    sigmoid = x.sigmoid()
    return gradient * sigmoid * (1 + x * (1 - sigmoid))


_relu_backward = partial(torch.ops.aten.threshold_backward.default, threshold=0)
_gelu_backward = torch.ops.aten.gelu_backward.default

IDENTITY = Activation(_plus, lambda x: x, lambda gradient, x: gradient)
ACTIVATIONS = {
    "relu": Activation(_relu, functional.relu, _relu_backward, backward_takes_result=True),
    "gelu": Activation(_gelu, functional.gelu, _gelu_backward, clocks=0.15),
    "gelu_tanh": Activation(
        _gelu_tanh,
        partial(functional.gelu, approximate="tanh"),
        partial(_gelu_backward, approximate="tanh"),
        clocks=0.12,
    ),
    "silu": Activation(_silu, functional.silu, _silu_backward, clocks=0.09),
}
