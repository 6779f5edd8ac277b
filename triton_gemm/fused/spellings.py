"""torch's pointwise functions, by their names, as steps of `epilogues/pointwise.py`.

Each takes the function that adds a step, and then torch's own parameters.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

Step = Callable[..., Any]
Spelling = Callable[..., Any]

_LEAST_NORMAL = torch.finfo(torch.float32).smallest_normal


def _is_number(x: Any) -> bool:
    return isinstance(x, (int, float))


def _unary(name: str, step: Step, input: Any, inplace: bool = False) -> Any:
    return step(name, _unchanged(input, inplace))


def _binary(name: str, step: Step, input: Any, other: Any) -> Any:
    return step(name, input, other)


def _sum(name: str, step: Step, input: Any, other: Any, *, alpha: float = 1) -> Any:
    return step(name, input, other if alpha == 1 else step("mul", other, alpha))


def _extreme(name: str, step: Step, input: Any, other: Any) -> Any:
    if _is_number(other):  # it is then a dimension
        raise TypeError("a reduction")
    return step(name, input, other)


def _divide(step: Step, input: Any, other: Any, *, rounding_mode: None = None) -> Any:
    """As torch does on a GPU, it multiplies by a number's reciprocal, which is one instruction."""
    if rounding_mode:
        raise TypeError("a rounding_mode")
    if _is_number(other) and _LEAST_NORMAL <= abs(other) <= 1 / _LEAST_NORMAL:
        return step("mul", input, 1 / other)
    return step("div", input, other)


def _power(step: Step, input: Any, exponent: Any) -> Any:
    """The usual exponents are quicker, and more exact, without a logarithm."""
    match exponent if _is_number(exponent) else None:
        case 2:
            return step("mul", input, input)
        case 3:
            return step("mul", step("mul", input, input), input)
        case 0.5:
            return step("sqrt", input)
        case -0.5:
            return step("rsqrt", input)
    return step("pow", input, exponent)


def _clamp(step: Step, input: Any, min: Any = None, max: Any = None) -> Any:
    input = input if min is None else step("clamp_min", input, min)
    return input if max is None else step("clamp_max", input, max)


def _hardtanh(step: Step, input: Any, min_val: float = -1, max_val: float = 1, **flags: Any) -> Any:
    return step("hardtanh", _unchanged(input, **flags), min_val, max_val)


def _leaky_relu(step: Step, input: Any, negative_slope: float = 0.01, **flags: Any) -> Any:
    x = _unchanged(input, **flags)
    return step("where", step("gt", x, 0), x, step("mul", x, negative_slope))


def _elu(step: Step, input: Any, alpha: float = 1, **flags: Any) -> Any:
    x = _unchanged(input, **flags)
    below = step("mul", step("expm1", step("where", step("gt", x, 0), 0, x)), alpha)
    return step("where", step("gt", x, 0), x, below)


def _softplus(step: Step, input: Any, beta: float = 1, threshold: float = 20) -> Any:
    scaled = input if beta == 1 else step("mul", input, beta)
    smooth = (
        step("softplus", scaled) if beta == 1 else _divide(step, step("softplus", scaled), beta)
    )
    return step("where", step("gt", scaled, threshold), input, smooth)


def _hardsigmoid(step: Step, input: Any, **flags: Any) -> Any:
    return _divide(step, step("hardtanh", step("add", _unchanged(input, **flags), 3), 0, 6), 6)


def _mish(step: Step, input: Any, **flags: Any) -> Any:
    return step("mul", _unchanged(input, **flags), step("tanh", step("softplus", input)))


def _filled(step: Step, input: Any, fill_value: Any) -> Any:
    """It still depends on `input`, and so has its shape."""
    return step("where", step("eq", input, input), fill_value, fill_value)


def _unchanged(input: Any, inplace: bool = False) -> Any:
    if inplace:
        raise TypeError("inplace=True")
    return input


def _reflected(spelling: Spelling) -> Spelling:
    return lambda step, input, other: spelling(step, other, input)


_UNARY = """abs neg exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos erf floor ceil sigmoid tanh
    relu silu detach"""
_LONG_COMPARISONS = {
    "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne",
}  # fmt: skip
COMPARISONS = {"eq", *_LONG_COMPARISONS, *_LONG_COMPARISONS.values()}
_BINARY = "mul maximum minimum lt le gt ge eq ne"

SPELLINGS: dict[str, Spelling] = {
    **{name: partial(_unary, name) for name in _UNARY.split()},
    **{name: partial(_binary, name) for name in _BINARY.split()},
    **{name: partial(_sum, name) for name in ("add", "sub")},
    **{name: partial(_extreme, f"{name}imum") for name in ("max", "min")},
    **{f"logical_{name}": partial(_binary, name) for name in ("and", "or", "xor")},
    "logical_not": partial(_unary, "not"),
    "positive": lambda step, input: input,
    "div": _divide,
    "pow": _power,
    "clamp": _clamp,
    "clamp_min": lambda step, input, min: step("clamp_min", input, min),
    "clamp_max": lambda step, input, max: step("clamp_max", input, max),
    "square": partial(_power, exponent=2),
    "reciprocal": lambda step, input: step("div", 1, input),
    "log10": lambda step, input: step("mul", step("log", input), 1 / math.log(10)),
    "sign": lambda step, input: step("sub", step("gt", input, 0), step("lt", input, 0)),
    "isnan": lambda step, input: step("ne", input, input),
    "isfinite": lambda step, input: step("lt", step("abs", input), math.inf),
    "where": lambda step, condition, input, other: step("where", condition, input, other),
    "masked_fill": lambda step, input, mask, value: step("where", mask, value, input),
    "full_like": _filled,
    "zeros_like": partial(_filled, fill_value=0),
    "ones_like": partial(_filled, fill_value=1),
    "gelu": lambda step, input, approximate="none": step(
        "gelu_tanh" if approximate == "tanh" else "gelu", input
    ),
    "hardtanh": _hardtanh,
    "relu6": partial(_hardtanh, min_val=0, max_val=6),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "softplus": _softplus,
    "log_sigmoid": lambda step, input: step("neg", step("softplus", step("neg", input))),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda step, input, **flags: step(
        "mul", input, _hardsigmoid(step, input, **flags)
    ),
    "mish": _mish,
}
_ALIASES = {
    "multiply": "mul", "subtract": "sub", "divide": "div", "true_divide": "div", "truediv": "div",
    "negative": "neg", "absolute": "abs", "clip": "clamp", "special_expit": "sigmoid",
    **{f"special_{name}": name for name in ("erf", "exp2", "expm1", "log1p")}, **_LONG_COMPARISONS,
}  # fmt: skip
# On integers these work on the bits, but an epilogue with integers is not fused.
_BITWISE = {"invert": "logical_not", "bitwise_not": "logical_not"} | {
    f"{prefix}{name}": f"logical_{name}"
    for name in ("and", "or", "xor")
    for prefix in ("", "r", "bitwise_")
}
SPELLINGS |= {alias: SPELLINGS[name] for alias, name in (_ALIASES | _BITWISE).items()}
SPELLINGS |= {
    f"r{name}": _reflected(SPELLINGS[name]) for name in ("add", "sub", "mul", "div", "pow")
}
OF_THE_SHAPE = {"shape", "size", "dim", "ndim", "numel"}
QUESTIONS = {"dtype", "device", "is_cuda", "is_floating_point", *OF_THE_SHAPE}  # they make no step
_CONVERSIONS = {
    "__bool__": "a branch on a tensor's value",
    **dict.fromkeys(("__float__", "__int__"), "a tensor's value as a number"),
}


def spelling_of(function: Any) -> tuple[str, Spelling | None]:
    is_property = function.__name__ == "__get__"
    name = (function.__self__ if is_property else function).__name__
    if name in _CONVERSIONS:
        return _CONVERSIONS[name], None
    name = name[2:-2] if name.startswith("__") else name
    if function is torch.Tensor.where:  # the method has its own order
        return name, lambda step, input, condition, other: step("where", condition, input, other)
    return name, SPELLINGS.get(name)
