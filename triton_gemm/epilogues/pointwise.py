"""The operations that a user's epilogue is made of, each in Triton and in torch.

Every value is a float32, and a truth value is 0 or 1. The functions here use only what Triton's
interpreter also has, so the tests without a GPU check the formulas that a GPU runs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn import functional

from triton_gemm.epilogues.activations import ACTIVATIONS, logistic
from triton_gemm.internals import triton_internals

_INTERPRETED = tl.constexpr(triton_internals.INTERPRETING)
_INFINITY = tl.constexpr(math.inf)
_NEAR_ZERO = tl.constexpr(0.25)  # below it, a series replaces a formula that would cancel
# SM clocks for each result, at the rates that give the built-in activations' `clocks`.
_INSTRUCTION, _SPECIAL_FUNCTION = 0.01, 0.03


class Operation(NamedTuple):
    source: str  # a Triton expression of {0}, {1} and so on
    reference: Callable[..., torch.Tensor]
    differentiable: slice = slice(None)  # of its operands
    takes_a_number: bool = False  # as its last operand, since torch's slope differs for a tensor
    clocks: float = _INSTRUCTION  # as in `Activation`


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Within 2^-20 of its size. The hardware's own tanh has only 11 bits."""
    square = x * x
    near = x * tl.fma(square, tl.fma(square, 0.128763980, -0.333245705), 1.0)  # a minimax fit
    return tl.where(tl.abs(x) < _NEAR_ZERO, near, tl.fma(logistic(x, -2.0), -2.0, 1.0))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = tl.fma(x, tl.fma(x, tl.fma(x, 1 / 5040, 1 / 720), 1 / 120), 1 / 24)
    near = tl.fma(x * x, tl.fma(x, tl.fma(x, series, 1 / 6), 1 / 2), x)
    return tl.where(tl.abs(x) < _NEAR_ZERO, near, tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient makes up for the rounding of 1 + x (Kahan's method)."""
    total = 1 + x
    corrected = tl.log(total) * (x / (total - 1))
    return tl.where((total == 1) | (total == _INFINITY), x, corrected)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return maximum(x, 0.0) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1.0, tl.exp2(y * tl.log2(tl.abs(x))))
    is_whole, is_even = tl.floor(y) == y, tl.floor(y / 2) == y / 2
    is_undefined = (x < 0) & (x != -_INFINITY) & (is_whole == 0)
    signed = tl.where((x < 0) & is_whole & (is_even == 0), -size, size)
    return tl.where(is_undefined, _INFINITY - _INFINITY, signed)


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    if _INTERPRETED:  # whose cast would truncate
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    else:  # noqa: RET505
        return x.to(tl.bfloat16).to(tl.float32)


# What an operation's source may name.
NAMESPACE = {
    "tl": tl,
    **{x.__name__: x for x in (maximum, minimum, logistic, tanh, expm1, log1p, softplus, power)},
    "to_bfloat16": to_bfloat16,
    **{name: activation.function for name, activation in ACTIVATIONS.items()},
    **{f"{name}_backward": x.backward_function for name, x in ACTIVATIONS.items()},
}


def _test(source: str, function: Callable[..., torch.Tensor]) -> Operation:
    return Operation(f"({source}).to(tl.float32)", lambda *x: function(*x).to(x[0].dtype), slice(0))


def _rounded(dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    return x.to(dtype).to(x.dtype)


def _hardtanh(x: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    """Unlike `clamp`, it has no slope at its limits."""
    return x.where((low < x) & (x < high), x.detach().clamp(low, high))


_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_LOGIC = {"and": "&", "or": "|", "xor": "^"}
_IN_TRITON = "abs exp exp2 log log2 sqrt rsqrt sin cos erf floor ceil"

# The operation that rounds a float32 to each dtype.
ROUNDINGS = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.bool: "bool"}
# Each takes the result's gradient and then the activation's input.
BACKWARDS = {
    f"{name}_backward": Operation(f"{name}_backward({{0}}, {{1}})", x.backward)
    for name, x in ACTIVATIONS.items()
}
OPERATIONS: dict[str, Operation] = {
    "add": Operation("{0} + {1}", torch.add),
    "sub": Operation("{0} - {1}", torch.sub),
    "mul": Operation("{0} * {1}", torch.mul),
    "div": Operation("{0} / {1}", torch.div),
    "neg": Operation("{0} * -1.0", torch.neg),
    "pow": Operation("power({0}, {1})", torch.pow),
    "maximum": Operation("maximum({0}, {1})", torch.maximum),
    "minimum": Operation("minimum({0}, {1})", torch.minimum),
    "clamp_min": Operation("maximum({0}, {1})", torch.clamp_min, takes_a_number=True),
    "clamp_max": Operation("minimum({0}, {1})", torch.clamp_max, takes_a_number=True),
    "hardtanh": Operation("minimum(maximum({0}, {1}), {2})", _hardtanh),
    "where": Operation(
        "tl.where({0} != 0, {1}, {2})", lambda test, x, y: x.where(test != 0, y), slice(1, 3)
    ),
    "detach": Operation("{0}", torch.detach, slice(0)),
    "sigmoid": Operation("logistic({0}, 1.0)", torch.sigmoid),
    "tanh": Operation("tanh({0})", torch.tanh),
    "expm1": Operation("expm1({0})", torch.expm1),
    "log1p": Operation("log1p({0})", torch.log1p),
    "softplus": Operation("softplus({0})", partial(functional.softplus, threshold=40)),
    "float16": Operation("{0}.to(tl.float16).to(tl.float32)", partial(_rounded, torch.float16)),
    "bfloat16": Operation("to_bfloat16({0})", partial(_rounded, torch.bfloat16)),
    "bool": _test("{0} != 0", lambda x: x != 0),
    "not": _test("{0} == 0", lambda x: x == 0),
    **{name: Operation(f"tl.{name}({{0}})", getattr(torch, name)) for name in _IN_TRITON.split()},
    **{name: Operation(f"{name}({{0}}, None)", x.reference) for name, x in ACTIVATIONS.items()},
    **{name: _test(f"{{0}} {x} {{1}}", getattr(torch, name)) for name, x in _COMPARISONS.items()},
    **{
        name: _test(f"({{0}} != 0) {x} ({{1}} != 0)", getattr(torch, f"logical_{name}"))
        for name, x in _LOGIC.items()
    },
    **BACKWARDS,
}

# Those that take more than one instruction: (ordinary ones, those of the special-function unit).
_INSTRUCTIONS = {
    "div": (5, 1), "pow": (42, 1), "hardtanh": (2, 0), "sigmoid": (2, 2), "tanh": (8, 2),
    "exp": (4, 1), "exp2": (0, 1), "expm1": (13, 1), "log": (24, 0), "log2": (26, 0),
    "log1p": (35, 1), "softplus": (41, 2), "sqrt": (0, 1), "rsqrt": (0, 1), "sin": (24, 1),
    "cos": (24, 1), "erf": (22, 1), "floor": (0, 1), "ceil": (0, 1), "float16": (2, 0),
    "bfloat16": (2, 0),
}  # fmt: skip
_CLOCKS = {
    **{name: x * _INSTRUCTION + y * _SPECIAL_FUNCTION for name, (x, y) in _INSTRUCTIONS.items()},
    **{name: x.clocks for name, x in ACTIVATIONS.items()},
}
OPERATIONS |= {name: OPERATIONS[name]._replace(clocks=x) for name, x in _CLOCKS.items()}


def apply(name: str, operands: list[Any], like: torch.Tensor) -> Any:
    """In torch. The error rule's values know how to go through any function."""
    operation = OPERATIONS[name]
    for i, x in enumerate(operands[: len(operands) - operation.takes_a_number]):
        if isinstance(x, float):  # by way of float64, which holds any number
            operands[i] = like.new_full((), x, dtype=torch.float64).to(like.dtype)
    function = operation.reference
    uncertain = next((x for x in operands if not isinstance(x, (torch.Tensor, float))), None)
    return function(*operands) if uncertain is None else uncertain.of(function, operands)
