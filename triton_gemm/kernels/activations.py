"""The smooth activations, each as x times a factor between 0 and 1.

With a short K an epilogue has only some tens of instructions for each result before the tensor
cores run dry, so the float32 factors use the special-function unit directly. Each is within 2^-22.
"""

import math

import triton
import triton.language as tl

from triton_gemm.kernels.arithmetic import INTERPRETED

_LOG2_E = tl.constexpr(math.log2(math.e))
_ROOT_HALF = tl.constexpr(math.sqrt(0.5))
# (1 + tanh(y)) / 2 is the sigmoid of 2y, and here y is a cubic in x.
_TANH_LINEAR = tl.constexpr(math.sqrt(8 / math.pi))
_TANH_CUBIC = tl.constexpr(0.044715 * math.sqrt(8 / math.pi))


@triton.jit
def factor(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == "gelu":
        return _normal_cdf(x)
    elif activation == "gelu_tanh":
        return _sigmoid(x * tl.fma(x * x, _as(_TANH_CUBIC, x), _as(_TANH_LINEAR, x)))
    else:
        return _sigmoid(x)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return 1 / (1 + tl.exp(-x))
    else:
        return _reciprocal(1 + tl.exp2(x * -_LOG2_E))


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    """erf takes twice as many instructions, and 1 + erf loses the lower tail."""
    if x.dtype == tl.float64:
        return 0.5 * (1 + tl.erf(x * _as(_ROOT_HALF, x)))
    else:
        # The tail's logarithm, in a minimax fit that is weighted by the tail. It falls for ever,
        # so a large x needs no clamp.
        t = tl.abs(x)
        power = tl.fma(t, -1.23947063e-06, 2.13716357e-05)
        power = tl.fma(t, power, -1.07370484e-04)
        power = tl.fma(t, power, -3.07969050e-04)
        power = tl.fma(t, power, 7.25829368e-03)
        power = tl.fma(t, power, -5.26093878e-02)
        power = tl.fma(t, power, -4.59178537e-01)
        power = tl.fma(t, power, -1.15110767)
        tail = tl.exp2(tl.fma(t, power, -1.0))
        return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """For x of 1 or more. A division would first scale it, in case it were subnormal."""
    if INTERPRETED:
        return 1 / x
    else:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1
        )


@triton.jit
def _as(number: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """A literal alone would be rounded to float32."""
    return tl.full((), number, tl.float64) if like.dtype == tl.float64 else number
