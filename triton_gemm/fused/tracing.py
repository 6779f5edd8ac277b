"""Runs a user's function in eager mode, on stand-ins for its tensors.

The stand-ins use torch's `__torch_function__` protocol. Each call is traced anew, unless
`purity.py` shows that nothing can have changed. So whatever the function reads always takes effect.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from triton_gemm.core import rules
from triton_gemm.core.call import Call
from triton_gemm.fused import products, purity, recording, running, spellings
from triton_gemm.fused.products import Traced
from triton_gemm.fused.recording import (
    NotFusable,
    Operand,
    Outline,
    Recording,
    RunsByItself,
    refuse,
)
from triton_gemm.internals import torch_internals

_META = torch.device("meta")

_Found = tuple[Outline, list[torch.dtype], type | None]  # with the results' dtypes and container
_known: dict[Hashable, _Found] = {}  # for the functions that need not run again


@torch_internals.never_compiled
def run(function: Callable[..., Any], product: Call, args: Any, kwargs: Any) -> Any:
    if torch_internals.is_watched() or (traced := trace(function, product, args, kwargs)) is None:
        return function(products.multiply(product), *args, **kwargs)
    return traced.returned(running.multiply(traced.call, traced.program))


def trace(function: Callable[..., Any], product: Call, args: Any, kwargs: Any) -> Traced | None:
    """None if the function must run by itself. With no kernel, it is still traced to be checked."""
    if (plain := products.with_plain_operands(product)) is None:
        return None
    try:
        traced = _Trace(plain).run(function, args, kwargs)
    except RuntimeError:  # if the error is the function's own, running it raises that again
        return None
    return traced if products.has_a_kernel(traced.call) else None


class Value(Tensor):
    """Stands for the product, an argument, or the result of a step.

    As a tensor it is on the meta device, so code that bypasses the protocol can read no values.
    """

    owner: "_Trace"
    operand: Operand

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in (*args, *kwargs.values()) if kwargs else args:
            if type(x) is cls:
                return x.owner.call(func, args, kwargs or {})
        return refuse(func.__name__)  # it is in a list

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"a tensor of {self.dtype} that tg.fuse is tracing"


class _Trace:
    """It holds the tensors of one call."""

    def __init__(self, product: Call) -> None:
        a, b = product.tensors
        self._product, self._is_grad_enabled = product, is_grad_enabled()
        self._recording = Recording.start(a.dtype, a.dim() > 1 or b.dim() > 1, a.device)
        self._tensors: list[Tensor] = []
        self._versions: list[int | None] = []
        self._operands: dict[int, Operand] = {}  # of `_tensors`, by their ids

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Traced:
        key = self._key_of(function, args, kwargs)
        if (found := _known.get(key)) is None:
            arguments = len(self._tensors)
            with _counting_changes() if torch.is_inference_mode_enabled() else nullcontext():
                found = self._follow(function, args, kwargs)
            if key is not None and len(self._tensors) == arguments:  # it made no tensor itself
                recording.remember(_known, key, found)
        (program, places, numbers), dtypes, container = found
        inputs = [self._tensors[i] for i in places]
        return Traced.of(self._product, program, inputs, numbers, dtypes, container)

    def _key_of(self, function: Any, args: Any, kwargs: Any) -> Hashable:
        """None if the function must run at every call."""
        if (outside := purity.outside_values(function)) is None:
            return None
        for x in (*args, *kwargs.values()) if kwargs else args:
            if not (type(x) in purity.PLAIN_TYPES or isinstance(x, Tensor)):
                return None
        code, *values = outside
        values += map(self._operand, args)
        named = {name: self._operand(x) for name, x in kwargs.items()} if kwargs else kwargs
        return self._recording.key_of((code, len(args)), values, named)

    def _follow(self, function: Callable[..., Any], args: Any, kwargs: Any) -> _Found:
        named = {name: self._argument(x) for name, x in kwargs.items()} if kwargs else kwargs
        returned = function(self._value(self._recording.last), *map(self._argument, args), **named)
        results, container = products.as_results(returned)
        made = [x.operand if type(x) is Value and x.owner is self else None for x in results]
        outline = self._recording.outline(tuple(made))
        if self._versions != [*map(_version, self._tensors)]:
            raise RunsByItself("a tensor was changed in place after a step had read it")
        return outline, [x.operand.dtype for x in results], container

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (name := _unless_a_step(function)) in spellings.QUESTIONS:
            return self._answer(name, function, args, kwargs)
        if is_grad_enabled() != self._is_grad_enabled:  # as in an autograd function
            raise RunsByItself("its steps would not show how it is differentiated")
        if name:
            refuse(name)
        named = {key: self._operand(x) for key, x in kwargs.items()} if kwargs else kwargs
        self._recording = self._recording.then(function, [*map(self._operand, args)], named)
        return self._value(self._recording.last)

    def _answer(self, question: str, function: Any, args: Any, kwargs: Any) -> Any:
        source, dtype, _, device = args[0].operand
        if isinstance(source, int):
            like = self._tensors[source]
        elif question not in spellings.OF_THE_SHAPE:
            like = recording.example(dtype, True, device)
        elif source in self._recording.of_the_product:
            like = torch.empty(rules.result_of(self._product).shape, device=_META)
        else:
            refuse(f"{question} of a value that is not made from the product")
        return function(like, *args[1:], **kwargs)

    def _argument(self, x: Any) -> Any:
        return self._value(self._operand(x)) if isinstance(x, Tensor) else x

    def _operand(self, x: Any) -> Any:
        if type(x) is Value:
            if x.owner is not self:
                raise NotFusable("tg.fuse got a value that another call of a fused function made")
            return x.operand
        if type(x) is float or not isinstance(x, Tensor):
            return x
        if (found := self._operands.get(id(x))) is None:
            fields = len(self._tensors), x.dtype, x.dim() > 0, x.device
            found = self._operands[id(x)] = tuple.__new__(Operand, fields)
            self._tensors.append(x)
            self._versions.append(_version(x))
        return found

    def _value(self, operand: Operand) -> Value:
        value = torch_internals.make_subclass(Value, recording.example(*operand[1:3], _META))
        value.owner, value.operand = self, operand
        return value


@functools.cache
def _unless_a_step(function: Any) -> str:
    """The name of a function that makes no step, or nothing."""
    name, spelling = spellings.spelling_of(function)
    return "" if spelling or name in recording.CASTS else name


@contextmanager
def _counting_changes() -> Iterator[None]:
    """A tensor that is made in inference mode has no version."""
    tracks = is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(tracks):
        yield


def _version(x: Tensor) -> int | None:
    """Tracing is outside inference mode, where an inference tensor cannot be changed."""
    return None if x.is_inference() else torch_internals.version_of(x)
