"""`tg.fuse`, and the way that a fused function's call takes to the kernel."""

import functools
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from triton_gemm.core.call import Call
from triton_gemm.fused import compiling, products, running, tracing


def fuse(function: Callable[..., Any]) -> "Fused":
    """Make a pointwise function the epilogue of a product.

    Its first parameter is the product. So `fuse(f)(a, b, *args)` gives `f(a @ b, *args)`, in one
    kernel. docs/fuse.md has the cases in which it takes more. The call also takes `matmul`'s
    `precision` and `config`.

    It may use numbers and tensors that broadcast to the product, and return several tensors. Any
    operator but these raises `ValueError`:

    - `+`, `-`, `*`, `/`, `**`, comparisons, logic and casts
    - `where`, `masked_fill`, `clamp`, `minimum`, `maximum`, `abs`, `sign`, `floor`, `ceil`,
      `isnan`, `isfinite`, `detach`, `zeros_like`, `ones_like` and `full_like`
    - `square`, `reciprocal`, `sqrt`, `rsqrt`, `exp`, `exp2`, `expm1`, `log`, `log2`, `log10`,
      `log1p`, `sin`, `cos`, `erf`, `tanh` and `sigmoid`
    - `relu`, `relu6`, `leaky_relu`, `elu`, `gelu`, `silu`, `mish`, `softplus`, `logsigmoid`,
      `hardtanh`, `hardsigmoid` and `hardswish`
    """
    if not callable(function):
        raise TypeError(f"fuse needs a function, but got {type(function).__name__}")
    return Fused(function)


class Fused:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __get__(self, instance: Any, owner: Any = None) -> "Fused":
        """As a method."""
        if is_dynamo_compiling() and instance is not None and type(self.function) is FunctionType:
            return Fused(functools.partial(self.function, instance))  # it cannot trace a binding
        bind = getattr(self.function, "__get__", None)
        return self if instance is None or bind is None else Fused(bind(instance, owner))

    def __reduce__(self) -> Any:
        """By name if it has taken the function's, as a decorator does."""
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else (Fused, (self.function,))

    def __call__(
        self, a: Tensor, b: Tensor, /, *args: Any, precision: Any = None, config: Any = None,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        run = compiling.run if is_dynamo_compiling() else tracing.run
        return run(self.function, products.call_of(a, b, precision, config), args, kwargs)

    def examine(
        self, a: Tensor, b: Tensor, /, *args: Any, precision: Any = None, config: Any = None,
        **kwargs: Any,
    ) -> Call:  # fmt: skip
        """The product that a call without gradients runs, for `explain`, `configs` and `tune`."""
        product = products.call_of(a, b, precision, config)
        traced = tracing.trace(self.function, product, args, kwargs)
        return product if traced is None else running.with_epilogue(traced.call, traced.program)
