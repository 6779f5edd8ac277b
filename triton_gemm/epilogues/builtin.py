"""The epilogues of `linear`, `addmm` and `gated_linear`.

Each product that feeds an addition is an explicit `fma`. Left to the compiler, two binaries might
round differently, and a row's bits would depend on its tile.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from triton_gemm.epilogues.activations import ACTIVATIONS
from triton_gemm.epilogues.description import Epilogue


@triton.jit
def _linear(
    x: tl.tensor,
    addend: tl.tensor,
    residual: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    activation: tl.constexpr,
) -> tl.tuple:
    if alpha is not None:
        x = x * alpha if addend is None else tl.fma(x, alpha, beta * addend)
    elif addend is not None:
        x += addend
    return activation(x, residual), x


def _linear_reference(
    x: Any,
    addend: Any = None,
    residual: Any = None,
    alpha: float = 1,
    beta: float = 1,
    *,
    activation: Callable[[Any], Any],
) -> tuple[Any, ...]:
    if alpha != 1:
        x = x * alpha
    if addend is not None and beta != 0:
        x = x + (addend if beta == 1 else addend * beta)
    return activation(x) if residual is None else activation(x) + residual, x


@triton.jit
def _gated(
    x: tl.tensor, up: tl.tensor, addend: tl.tensor, up_addend: tl.tensor, activation: tl.constexpr
) -> tl.tuple:
    if addend is not None:
        x += addend
    if up_addend is not None:
        up += up_addend
    return activation(x, None) * up, x, up


def _gated_reference(
    x: Any, up: Any, addend: Any = None, up_addend: Any = None, *, activation: Callable[[Any], Any]
) -> tuple[Any, ...]:
    x = x if addend is None else x + addend
    up = up if up_addend is None else up + up_addend
    return activation(x) * up, x, up


# PLAIN has no inputs and no activation, so it leaves the product as it is.
PLAIN = Epilogue("linear", _linear, _linear_reference).but()
GATED = Epilogue("gated", _gated, _gated_reference).but(weights=("up",))

ALPHA_BETA = ("alpha", "beta")


def _every_variant() -> dict[tuple[Any, ...], Epilogue]:
    """Keyed as `select` looks them up. They are made at import, so Dynamo traces only a lookup."""
    variants = {}
    presences = itertools.product((False, True), repeat=5)
    for activation, present in itertools.product((None, *ACTIVATIONS), presences):
        addend, residual, up, up_addend, has_scalars = present
        if not ((residual or has_scalars) if up else up_addend):
            inputs = ("addend",) * addend + ("up_addend",) * up_addend + ("residual",) * residual
            variants[(activation, *present)] = (GATED if up else PLAIN).but(
                inputs=inputs, scalars=ALPHA_BETA * has_scalars, activation_name=activation
            )
    return variants


_VARIANTS = _every_variant()


def select(
    addend: Any, residual: Any, up: Any, up_addend: Any, activation: str | None, has_scalars: bool
) -> Epilogue:
    """The variant for the tensors that are not None. `has_scalars` adds alpha and beta."""
    try:
        return _VARIANTS[
            activation, addend is not None, residual is not None,
            up is not None, up_addend is not None, has_scalars,
        ]  # fmt: skip
    except (KeyError, TypeError):
        if activation not in (None, *ACTIVATIONS):
            raise ValueError(
                f"activation must be None or one of {tuple(ACTIVATIONS)}, but got {activation!r}"
            ) from None
        raise ValueError(
            "a gate takes no residual, alpha or beta, and up_addend needs one"
        ) from None


def saves_result(epilogue: Epilogue) -> bool:
    """For backward. ReLU's slope shows in its result, which the next layer saves anyway."""
    changes_result = "residual" in epilogue.inputs or bool(epilogue.weights)
    return epilogue.activation.backward_takes_result and not changes_result


def saves_preactivations(epilogue: Epilogue) -> bool:
    return bool(epilogue.activation_name or epilogue.weights) and not saves_result(epilogue)


@functools.cache
def saving(epilogue: Epilogue) -> Epilogue:
    """The variant that also stores its pre-activations, for backward."""
    outputs = ("preactivation", "up_preactivation")[: 1 + len(epilogue.weights)]
    return epilogue.but(outputs=outputs)


def simplified(epilogue: Epilogue, alpha: float, beta: float) -> Epilogue:
    """As in BLAS, a beta of 0 means that the addend is not read, so its NaNs do no harm."""
    inputs = tuple(name for name in epilogue.inputs if name != "addend" or beta != 0)
    has_scalars = alpha != 1 or ("addend" in inputs and beta != 1)
    return epilogue.but(inputs=inputs, scalars=ALPHA_BETA * has_scalars)
