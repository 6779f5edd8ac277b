"""Turns a function's calls of torch's operators into steps. It holds none of the user's tensors.

A `Recording` never changes: each operator leads from one to the next, and that is remembered. So a
function that takes the same path again costs one lookup for each operator.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from triton_gemm.epilogues.pointwise import ROUNDINGS
from triton_gemm.epilogues.program import PRODUCT, Program, Step
from triton_gemm.fused import spellings
from triton_gemm.internals import torch_internals

CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "bool", "int", "long"}
DTYPES = (*ROUNDINGS, torch.float32)  # whose values a float32 holds
_MAX_REMEMBERED = 4096  # each new number starts a new path


class NotFusable(ValueError):
    """The function is refused."""


class RunsByItself(RuntimeError):
    """No epilogue could do as the function does, so it must run after the product."""


class Operand(NamedTuple):
    """All that a step, and torch's choice of its dtype, need to know of a tensor."""

    source: str | int  # a step's name, or its place among the tensors that the function has met
    dtype: Any  # `int` or `float` for a number that a float32 tensor holds
    has_dimensions: bool
    device: torch.device


class Outline(NamedTuple):
    """A whole function."""

    program: Program
    inputs: tuple[int, ...]  # the places of x0, x1 and so on
    numbers: tuple[float, ...]


_following: dict[Hashable, "Recording"] = {}
_results: dict[Hashable, tuple[torch.dtype, bool]] = {}


@dataclass(eq=False)
class Recording:
    last: Operand  # the latest result
    steps: tuple[Step, ...] = ()
    numbers: tuple[float, ...] = ()
    names: dict[int, str] = field(default_factory=dict)  # of the inputs, by their places
    of_the_product: frozenset[str] = frozenset([PRODUCT])
    _outlines: dict[Hashable, Outline] = field(default_factory=dict)

    @staticmethod
    @functools.cache
    def start(dtype: torch.dtype, has_dimensions: bool, device: torch.device) -> "Recording":
        """For a product of this kind."""
        return Recording(_held(Operand(PRODUCT, dtype, has_dimensions, device)))

    def then(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> "Recording":
        """After a call of `function`, whose tensors are given as `Operand`s."""
        if (found := _following.get(key := self.key_of(function, args, kwargs))) is None:
            found = replace(self, names=dict(self.names), _outlines={})
            found.last = found._call(function, args, kwargs)
            remember(_following, key, found)
        return found

    def key_of(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Hashable:
        """All that a call's steps and dtypes depend on."""
        key = [self, function, torch.get_default_dtype(), self._autocast(), *kwargs]
        for x in (*args, *kwargs.values()) if kwargs else args:
            # 1 equals 1.0, and 0.0 equals -0.0.
            key.append(x if type(x) is Operand else (type(x), x, x == 0 and str(x)))
        return tuple(key)

    def outline(self, results: tuple[Operand | None, ...]) -> Outline:
        """None stands for a result that is no tensor of this function's."""
        if (found := self._outlines.get(results)) is None:
            names = tuple(str(x.source) for x in results if x and x.source in self.of_the_product)
            if not names or len(names) < len(results):
                raise NotFusable(
                    "a fused function must return a tensor, or a plain tuple or list of them, "
                    "each made from the product"
                )
            program = Program(self.steps, len(self.names), len(self.numbers), names)
            found = self._outlines[results] = Outline(program, tuple(self.names), self.numbers)
        return found

    def _autocast(self) -> torch.dtype | bool:
        if not torch_internals.is_any_autocast_enabled():
            return False
        kind = self.last.device.type
        return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)

    def _call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Operand:
        name, spelling = spellings.spelling_of(function)
        if name in CASTS:
            dtype, has_dimensions = self._result_of(function, args, kwargs)
            rounding = ROUNDINGS.get(dtype)
            result = self._step(rounding, args[0]) if rounding else args[0]
        else:
            if spelling is None:
                refuse(name)
            compares = name in spellings.COMPARISONS
            step = self._comparing(*args, *kwargs.values()) if compares else self._step
            try:
                result = spelling(step, *args, **kwargs)
            except TypeError as error:
                refuse(f"this form of {name} ({str(error).rpartition('() ')[2]})")
            dtype, has_dimensions = self._result_of(function, args, kwargs)
            if dtype is torch.bool:  # a sum of truth values is one too
                result = self._step("bool", result)
        return _held(Operand(self._name(result), dtype, has_dimensions, self.last.device))

    def _comparing(self, *operands: Any) -> Callable[..., str]:
        """torch compares in the operands' common dtype, so a bf16 0.1 equals the number 0.1."""
        rounding = ROUNDINGS.get(torch.result_type(*map(_example_of, operands[:2])))
        if rounding is None:
            return self._step
        return lambda name, *sides: self._step(name, *(self._step(rounding, x) for x in sides))

    def _step(self, operation: str, *operands: Any) -> str:
        names = [self._name(x) for x in operands]
        result = f"t{len(self.steps)}"
        self.steps += ((operation, *names),)
        if not self.of_the_product.isdisjoint(names):
            self.of_the_product |= {result}
        return result

    def _name(self, x: Any) -> str:
        """A tensor becomes an input only when it is used, so an unused one is never read."""
        if isinstance(x, str):
            return x
        if type(x) is not Operand:
            self.numbers += (float(x),)
            return f"s{len(self.numbers) - 1}"
        if isinstance(x.source, str):
            return x.source
        if x.source not in self.names:
            if x.dtype not in (*DTYPES, int, float) or x.device != self.last.device:
                raise RunsByItself(f"an input is {x.dtype} on {x.device}")
            name = f"x{len(self.names)}"
            # Any byte but 0 is true.
            self.names[x.source] = self._step("bool", name) if x.dtype is torch.bool else name
        return self.names[x.source]

    def _result_of(
        self, function: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[torch.dtype, bool]:
        """torch's own function gives the dtype, under autocast too, and checks the arguments."""
        kinds, device = tuple(map(_kind, (*args, *kwargs.values()))), self.last.device
        key = function, kinds, tuple(kwargs), device, self._autocast(), torch.get_default_dtype()
        if key not in _results:
            named = {name: _example_of(x) for name, x in kwargs.items()}
            result = function(*map(_example_of, args), **named)
            if not isinstance(result, Tensor) or result.device != device:
                refuse(f"this form of {function.__name__}")
            _results[key] = result.dtype, result.dim() > 0
        return _results[key]


def remember(memory: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(memory) >= _MAX_REMEMBERED:
        memory.clear()
    memory[key] = value


def _held(x: Operand) -> Operand:
    if x.dtype not in DTYPES:
        raise RunsByItself(f"an epilogue computes in float32, which cannot hold {x.dtype}")
    return x


@functools.cache
def example(dtype: torch.dtype, has_dimensions: bool, device: torch.device) -> Tensor:
    """All that torch's choice of a result's dtype depends on."""
    with torch.inference_mode(False):
        return torch.empty((0,) * has_dimensions, dtype=dtype, device=device)


def _example_of(x: Any) -> Any:
    if type(x) is not Operand:
        return x
    return x.dtype(1) if x.dtype in (int, float) else example(*x[1:])


def _kind(x: Any) -> Hashable:
    if type(x) is Operand:
        return x[1:]
    return x if isinstance(x, (torch.dtype, torch.device, str, type)) else type(x)


def refuse(what: str) -> NoReturn:
    raise NotFusable(
        f"tg.fuse cannot fuse {what}. It takes the pointwise operators that its docstring lists, "
        "and none in place"
    ) from None
