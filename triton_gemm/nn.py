"""`torch.nn.Linear` on our kernels, and the conversion of a model's (docs/models.md)."""

import functools
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from triton_gemm import api
from triton_gemm.core import rules

__all__ = ["Linear"]

_Model = TypeVar("_Model", bound=torch.nn.Module)


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with its parameters and `state_dict` keys. `precision` is `matmul`'s."""

    precision: str | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        precision: str | None = None,
    ) -> None:
        rules.check_precision(precision)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.precision = precision

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if not (isinstance(weight, torch.Tensor) and isinstance(input, torch.Tensor)):
            return torch.nn.functional.linear(input, weight, self.bias)  # torch.fx's proxies
        return api.linear(input, weight, self.bias, precision=self.precision)

    def extra_repr(self) -> str:
        precision = "" if self.precision is None else f", precision={self.precision!r}"
        return f"{super().extra_repr()}{precision}, triton_gemm"


def convert(model: _Model, *, precision: str | None = None) -> _Model:
    """Make the model's `torch.nn.Linear` layers run our kernels, in place, and return it.

    Only each layer's class changes, so parameters, ties, hooks and `state_dict` keys stay.
    A layer with a `forward` of its own is left alone.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"convert needs a torch.nn.Module, but got {type(model).__name__}")
    rules.check_precision(precision)
    for layer in model.modules():
        forward = None if "forward" in vars(layer) else type(layer).forward
        if forward is torch.nn.Linear.forward:
            layer.__class__ = _class_for(layer)
        if forward in (torch.nn.Linear.forward, Linear.forward):
            layer.precision = precision  # type: ignore[assignment]
    return model


def _class_for(layer: torch.nn.Module) -> type:
    original: type = type(layer)
    if parametrize.is_parametrized(layer):  # undoing that goes back to the class's first base
        return type(original.__name__, (_converted(original.__bases__[0]),), dict(vars(original)))
    return _converted(original)


@functools.cache
def _converted(original: type) -> type:
    """A subclass that keeps all else of `original`."""
    if original is torch.nn.Linear:
        return Linear

    def reduce(layer: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), layer.__getstate__()  # pickle cannot find a class made here

    members = {"__init__": original.__init__, "__reduce_ex__": reduce}  # type: ignore[misc]
    if getattr(original, "cls_to_become", None) is torch.nn.Linear:  # a lazy layer
        members["cls_to_become"] = Linear
    return type(original.__name__, (original, Linear), members)


def _blank(original: type) -> object:
    return object.__new__(_converted(original))
