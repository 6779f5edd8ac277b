"""The operators that torch's autograd runs for a `Program`, as steps.

Each takes the function that adds a step, and then the operator's own parameters.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from triton_gemm.epilogues.pointwise import BACKWARDS, ROUNDINGS

Step = Callable[..., str]

# Views, and memory that torch then fills with a constant.
NO_NEW_VALUE = {"detach", "alias", "view", "expand", "lift_fresh", "empty"}


def spell(
    name: str, step: Step, args: list[Any], kwargs: dict[str, Any], dtype: torch.dtype
) -> Any:
    """The operator's result, of this dtype. Raises `KeyError` or `TypeError` if it cannot."""
    value = _SPELLINGS[name.removesuffix("_")](step, *args, **kwargs)
    return value if dtype in (torch.float32, torch.float64) else step(ROUNDINGS[dtype], value)


def _same(name: str, step: Step, *operands: Any) -> str:
    return step(name, *operands)


def _sum(name: str, step: Step, x: Any, y: Any, alpha: float = 1) -> str:
    return step(name, x, y if alpha == 1 else step("mul", y, alpha))


def _itself(step: Step, x: Any, **_: Any) -> Any:
    return x


def _power(step: Step, x: Any, y: Any) -> Any:
    """A slope's own exponents need no logarithm."""
    match y:
        case 2:
            return step("mul", x, x)
        case 3:
            return step("mul", step("mul", x, x), x)
    return step("pow", x, y)


def _clamp(step: Step, x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else step("maximum", x, low)
    return x if high is None else step("minimum", x, high)


def _sign(step: Step, x: Any) -> str:
    return step("sub", step("gt", x, 0), step("lt", x, 0))


def _gelu(suffix: str, step: Step, *operands: Any, approximate: str = "none") -> str:
    return step({"none": "gelu", "tanh": "gelu_tanh"}[approximate] + suffix, *operands)


def _softplus(step: Step, x: Any, beta: float = 1, threshold: float = 20) -> str:
    """Above the `softplus` step's threshold, it is x itself."""
    if beta != 1 or threshold < 20:
        raise TypeError("it is not that of the softplus step")
    return step("softplus", x)


def _softplus_backward(step: Step, gradient: Any, x: Any, beta: float, threshold: float) -> str:
    scaled = x if beta == 1 else step("mul", x, beta)
    below = step("mul", gradient, step("sigmoid", scaled))
    return step("where", step("gt", scaled, threshold), gradient, below)


_ALIKE = """mul div neg abs exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos erf floor ceil sigmoid
    tanh relu silu maximum minimum clamp_min clamp_max where lt le gt ge eq ne"""

_SPELLINGS: dict[str, Callable[..., Any]] = {
    **{name: partial(_same, name) for name in (*_ALIKE.split(), *BACKWARDS)},
    **{name: partial(_sum, name) for name in ("add", "sub")},
    # Only truth values reach the bitwise ones.
    **{
        f"{kind}_{name}": partial(_same, name)
        for kind in ("logical", "bitwise")
        for name in ("and", "or", "xor", "not")
    },
    "rsub": lambda step, x, y, alpha=1: _sum("sub", step, y, x, alpha),
    "reciprocal": lambda step, x: step("div", 1, x),
    "pow": _power,
    "clamp": _clamp,
    "sgn": _sign,
    "sign": _sign,
    "isnan": lambda step, x: step("ne", x, x),
    "masked_fill": lambda step, x, mask, value: step("where", mask, value, x),
    "_to_copy": _itself,
    "clone": _itself,
    "scalar_tensor": _itself,
    "new_full": lambda step, like, size, value, **_: value,
    "full_like": lambda step, like, value, **_: value,
    "zeros_like": lambda step, like, **_: 0,
    "ones_like": lambda step, like, **_: 1,
    "gelu": partial(_gelu, ""),
    "gelu_backward": partial(_gelu, "_backward"),
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "threshold_backward": lambda step, gradient, x, threshold: step(
        "where", step("le", x, threshold), 0, gradient
    ),
    "sigmoid_backward": lambda step, gradient, y: step(
        "mul", step("mul", gradient, step("sub", 1, y)), y
    ),
    "tanh_backward": lambda step, gradient, y: step(
        "mul", gradient, step("sub", 1, step("mul", y, y))
    ),
}
