"""The activations. In float32 each is within 2^-21 of |x|.

With a short K, an epilogue has only a dozen instructions for each result before the tensor cores
run dry. So these use the special-function unit directly, and not the maths library.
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
_NO_TAIL = tl.constexpr(16.0)  # from here on, the fitted tail underflows to 0


@triton.jit
def activated(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation == "":
        return x
    if activation == "relu":
        return _relu(x)
    if activation == "gelu":
        return _gelu(x)
    return x * _gate(x, activation)


@triton.jit
def activated_plus(x: tl.tensor, activation: tl.constexpr, residual: tl.tensor) -> tl.tensor:
    if activation == "silu" or activation == "gelu_tanh":
        return tl.fma(x, _gate(x, activation), residual)
    return activated(x, activation) + residual


@triton.jit
def _relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """ReLU, less |x| times the normal distribution's tail beyond |x|."""
    if x.dtype == tl.float64:
        return tl.fma(0.5 * x, tl.erf(x * _as(_ROOT_HALF, x)), 0.5 * x)
    # The tail's logarithm, in a minimax fit that is weighted by the tail.
    t = tl.minimum(tl.abs(x), _NO_TAIL)
    power = tl.fma(t, 2.40398858e-05, -6.86267915e-04)
    power = tl.fma(t, power, 7.80728087e-03)
    power = tl.fma(t, power, -5.30037321e-02)
    power = tl.fma(t, power, -4.59053636e-01)
    power = tl.fma(t, power, -1.15112019)
    return tl.fma(t * -1.0, tl.exp2(tl.fma(t, power, -1.0)), _relu(x))


@triton.jit
def _gate(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """The sigmoid by which `silu` or `gelu_tanh` multiplies x."""
    if activation == "gelu_tanh":
        x *= tl.fma(x * x, _as(_TANH_CUBIC, x), _as(_TANH_LINEAR, x))
    if x.dtype == tl.float64:
        return 1 / (1 + tl.exp(-x))
    return _reciprocal(1 + tl.exp2(x * -_LOG2_E))


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """For x of 1 or more. A division would first scale it, in case it were subnormal."""
    if INTERPRETED:
        return 1 / x
    instruction: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
    return tl.inline_asm_elementwise(instruction, "=r,r", [x], tl.float32, True, 1)


@triton.jit
def _as(number: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """A literal alone would be rounded to float32."""
    return tl.full((), number, tl.float64) if like.dtype == tl.float64 else number
