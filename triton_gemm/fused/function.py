"""`tg.fuse`, and the way that a fused function's call takes to the kernel."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_gemm import modes, runtime
from triton_gemm.core import rules
from triton_gemm.core.call import Call
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.epilogues.program import Program
from triton_gemm.fused import running
from triton_gemm.fused.tracing import NotFusable, Trace
from triton_gemm.internals import torch_internals
from triton_gemm.ops import autocast, routing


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


class _Traced(NamedTuple):
    call: Call  # with no epilogue yet
    program: Program
    dtypes: list[torch.dtype]  # of the results
    container: type | None  # that the function returned them in


class Fused:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __get__(self, instance: Any, owner: Any = None) -> "Fused":
        """As a method."""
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
        product = _product(a, b, precision, config)
        if torch_internals.is_watched() or (traced := self._trace(product, args, kwargs)) is None:
            return self.function(routing.multiply(product), *args, **kwargs)
        pairs = zip(running.multiply(traced.call, traced.program), traced.dtypes, strict=True)
        results = [x.to(dtype) for x, dtype in pairs]
        return results[0] if traced.container is None else traced.container(results)

    def examine(
        self, a: Tensor, b: Tensor, /, *args: Any, precision: Any = None, config: Any = None,
        **kwargs: Any,
    ) -> Call:  # fmt: skip
        """The product that a call without gradients runs, for `explain`, `configs` and `tune`."""
        traced = self._trace(product := _product(a, b, precision, config), args, kwargs)
        return product if traced is None else running.with_epilogue(traced.call, traced.program)

    def _trace(self, product: Call, args: Any, kwargs: Any) -> _Traced | None:
        """None if the function must run by itself, after the product."""
        routing.check_options(product)
        rules.check_types(product)
        if not routing.has_plain_tensors(product):
            return None
        product = autocast.cast(product, may_be_watched=False)
        (shape, dtype), (a, b) = rules.check(product), product.tensors
        is_grad_enabled = torch.is_grad_enabled()
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
                trace = Trace(shape, a.device)
                named = {name: trace.argument(x) for name, x in kwargs.items()}
                returned = self.function(trace.product(dtype), *map(trace.argument, args), **named)
            container = type(returned) if type(returned) in (tuple, list) else None
            results = list(returned) if container else [returned]
            if not (results and all(map(trace.is_of_the_product, results))):
                raise NotFusable(
                    "a fused function must return a tensor, or a plain tuple or list of them, "
                    "each made from the product"
                )
            program = trace.program(results)
        except RuntimeError:  # if the error is the function's own, running it raises that again
            return None

        has_kernel = min(a.dim(), b.dim()) > 1 and runtime.device_for(a.device) is not None
        # Two binaries may contract the steps' multiplications and additions differently.
        is_invariant = (product.mode or 0) & modes.INVARIANT
        call = product._replace(tensors=(a, b, *trace.tensors), scalars=tuple(trace.numbers))
        if is_invariant or not (has_kernel and routing.has_plain_tensors(call)):
            return None
        dtypes = [x.dtype for x in results]
        if dtype is not torch.float32 and not {*dtypes} <= {dtype, torch.bool}:
            call = call._replace(out_dtype=torch.float32)
        return _Traced(call, program, dtypes, container)


def _product(a: Tensor, b: Tensor, precision: Any, config: Any) -> Call:
    return Call((a, b), epilogue=PLAIN, mode=modes.active, precision=precision, config=config)
