"""Runs a user's function on stand-ins for its tensors, and records its steps.

The stand-ins use torch's `__torch_function__` protocol. Each call is traced anew, so the function's
own Python, and whatever it reads from outside, always takes effect.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch
from torch import Tensor

from triton_gemm.epilogues.program import PRODUCT, Program, Step
from triton_gemm.fused import spellings
from triton_gemm.internals import torch_internals

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "bool", "int", "long"}
_ROUNDINGS = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.bool: "bool"}
_DTYPES = (*_ROUNDINGS, torch.float32)  # whose values a float32 holds
_OF_ANY_EXAMPLE = {"dtype", "device", "is_cuda", "is_floating_point"}
_OF_THE_SHAPE = {"shape", "size", "dim", "ndim", "numel"}

_META = torch.device("meta")
_results: dict[Hashable, Tensor] = {}


class NotFusable(ValueError):
    """The function is refused."""


class RunsByItself(RuntimeError):
    """No epilogue could do as the function does, so it must run after the product."""


class Value(Tensor):
    """Stands for the product, an argument, or the result of a step.

    As a tensor it is on the meta device, so code that bypasses the protocol can read no values.
    """

    owner: "Trace"
    source: str | Tensor  # a step's name, or the argument

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        value = next((x for x in (*args, *kwargs.values()) if type(x) is cls), None)
        if value is None:  # it is in a list
            _refuse(func.__name__)
        with torch_internals.without_subclass_functions():
            return value.owner.call(func, args, kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"a tensor of {self.dtype} that tg.fuse is tracing"


class Trace:
    """It holds the tensors and numbers of one call."""

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: list[float] = []
        self._versions: list[int | None] = []
        self._is_grad_enabled = torch.is_grad_enabled()
        self._shape, self._device = shape, device
        self._steps: list[Step] = []
        self._names: dict[int, str] = {}  # of `tensors`, by their ids
        self._of_the_product = {PRODUCT}

    def product(self, dtype: torch.dtype) -> Value:
        return self._value(PRODUCT, self._example(dtype, bool(self._shape)))

    def argument(self, x: Any) -> Any:
        """A tensor becomes an input only when it is used, so an unused one is never read."""
        return self._value(x, self._example_of(x)) if isinstance(x, Tensor) else x

    def is_of_the_product(self, x: object) -> bool:
        is_step = type(x) is Value and x.owner is self and isinstance(x.source, str)
        return is_step and x.source in self._of_the_product  # type: ignore[attr-defined]

    def program(self, results: list[Value]) -> Program:
        names = tuple(map(self._name, results))
        if self._versions != list(map(_version, self.tensors)):
            raise RunsByItself("a tensor was changed in place after a step had read it")
        return Program(tuple(self._steps), len(self.tensors), len(self.numbers), names)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, spelling = spellings.spelling_of(function)
        if name in _OF_ANY_EXAMPLE:
            return function(self._example(args[0].dtype, True))
        if name in _OF_THE_SHAPE:
            return function(self._like(args[0], name), *args[1:], **kwargs)
        if torch.is_grad_enabled() != self._is_grad_enabled:  # as in an autograd function
            raise RunsByItself("its steps would not show how it is differentiated")
        if name in _CASTS:
            return self._cast(args[0], self._result_of(function, args, kwargs))
        if spelling is None:
            _refuse(name)
        step = (
            self._comparing(*args, *kwargs.values())
            if name in spellings.COMPARISONS
            else self._step
        )
        try:
            result = spelling(step, *args, **kwargs)
        except TypeError as error:
            _refuse(f"this form of {name} ({str(error).rpartition('() ')[2]})")
        example = self._result_of(function, args, kwargs)
        if example.dtype is torch.bool:  # a sum of truth values is one too
            result = self._step("bool", result)
        return self._value(self._name(result), example)

    def _cast(self, x: Tensor, example: Tensor) -> Value:
        rounding = _ROUNDINGS.get(example.dtype)
        return self._value(self._step(rounding, x) if rounding else self._name(x), example)

    def _comparing(self, *operands: Any) -> Callable[..., str]:
        """torch compares in the operands' common dtype, so a bf16 0.1 equals the number 0.1."""
        rounding = _ROUNDINGS.get(torch.result_type(*map(self._example_of, operands[:2])))
        if rounding is None:
            return self._step
        return lambda name, *sides: self._step(name, *(self._step(rounding, x) for x in sides))

    def _like(self, x: Value, question: str) -> Tensor:
        """A tensor of its shape."""
        if isinstance(x.source, Tensor):
            return x.source
        if not self.is_of_the_product(x):
            _refuse(f"{question} of a value that is not made from the product")
        return torch.empty(self._shape, device="meta")

    def _step(self, operation: str, *operands: Any) -> str:
        names = [self._name(x) for x in operands]
        result = f"t{len(self._steps)}"
        self._steps.append((operation, *names))
        if not self._of_the_product.isdisjoint(names):
            self._of_the_product.add(result)
        return result

    def _name(self, x: Any) -> str:
        if type(x) is Value:
            if x.owner is not self:
                raise NotFusable("tg.fuse got a value that another call of a fused function made")
            x = x.source
        if isinstance(x, str):
            return x
        if not isinstance(x, Tensor):
            self.numbers.append(float(x))
            return f"s{len(self.numbers) - 1}"
        if id(x) not in self._names:
            if x.dtype not in _DTYPES or x.device != self._device:
                raise RunsByItself(f"an input is {x.dtype} on {x.device}")
            self._names[id(x)] = name = f"x{len(self.tensors)}"
            self.tensors.append(x)
            self._versions.append(_version(x))
            if x.dtype is torch.bool:  # any byte but 0 is true
                self._names[id(x)] = self._step("bool", name)
        return self._names[id(x)]

    def _value(self, source: str | Tensor, example: Tensor) -> Value:
        if example.dtype not in _DTYPES and isinstance(source, str):
            raise RunsByItself(
                f"an epilogue computes in float32, which cannot hold {example.dtype}"
            )
        value = _example(example.dtype, example.dim() > 0, _META).as_subclass(Value)
        value.owner, value.source = self, source
        return value

    def _example(self, dtype: torch.dtype, has_dimensions: bool) -> Tensor:
        return _example(dtype, has_dimensions, self._device)

    def _example_of(self, x: Any) -> Any:
        return self._example(x.dtype, x.dim() > 0) if isinstance(x, Tensor) else x

    def _result_of(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """torch's own function gives the dtype, under autocast too, and checks the arguments."""
        kind = self._device.type
        casting = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        kinds = tuple(map(_kind, (*args, *kwargs.values())))
        key = function, kinds, tuple(kwargs), self._device, casting, torch.get_default_dtype()
        if key not in _results:
            named = {name: self._example_of(x) for name, x in kwargs.items()}
            result = function(*map(self._example_of, args), **named)
            if not isinstance(result, Tensor) or result.device != self._device:
                _refuse(f"this form of {function.__name__}")
            _results[key] = self._example_of(result)
        return _results[key]


@functools.cache
def _example(dtype: torch.dtype, has_dimensions: bool, device: torch.device) -> Tensor:
    """All that torch's choice of a result's dtype depends on."""
    return torch.empty((0,) * has_dimensions, dtype=dtype, device=device)


def _version(x: Tensor) -> int | None:
    """Tracing is outside inference mode, where an inference tensor cannot be changed."""
    return None if x.is_inference() else torch_internals.version_of(x)


def _kind(x: Any) -> Hashable:
    if isinstance(x, Tensor):
        return x.dtype, x.dim() > 0
    return x if isinstance(x, (torch.dtype, torch.device, str, type)) else type(x)


def _refuse(what: str) -> NoReturn:
    raise NotFusable(
        f"tg.fuse cannot fuse {what}. It takes the pointwise operators that its docstring lists, "
        "and none in place"
    ) from None
