"""`tg.quantize_`: quantises a model's linear layers in place."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

import torch

from triton_gemm.quantized import rounding, storage
from triton_gemm.quantized.tensor import QuantizedTensor

_Model = TypeVar("_Model", bound=torch.nn.Module)
_HEADS = ("lm_head",)


def quantize_(
    model: _Model,
    format: str,
    *,
    group_size: int | None = 128,
    zero_point: bool = True,
    activations: str | None = None,
    skip: Iterable[str] = _HEADS,
) -> _Model:
    """Replace each `torch.nn.Linear`'s weight by `tg.quantize` of it, and return the model.

    It goes a layer at a time, and frees each dense weight. Layers that shared a weight still do.
    A weight stays dense if anything but a linear layer shares it, such as an embedding.

    Args:
        skip: Modules to leave alone, with all that is in them. A name such as `"lm_head"` or
            `"layers.0.mlp"` matches whole parts of a module's dotted name.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"quantize_ needs a torch.nn.Module, but got {type(model).__name__}")
    storage.check_scheme(format, group_size, activations)
    sharing = _layers_by_weight(model, _checked_skip(model, skip))
    if not sharing:
        raise ValueError(
            f"this {type(model).__name__} has no torch.nn.Linear to quantise. Those that are "
            "skipped, quantised already, parametrised, or tied to other modules do not count"
        )
    for name, layers in sharing.items():  # so that a refusal leaves the model whole
        rounding.check_weight(layers[0].weight, name)
    for layers in sharing.values():
        weight = rounding.quantize(
            layers[0].weight, format,
            group_size=group_size, zero_point=zero_point, activations=activations,
        )  # fmt: skip
        parameter = torch.nn.Parameter(weight, requires_grad=False)
        for layer in layers:
            layer.weight = parameter
    return model


def _checked_skip(model: torch.nn.Module, skip: Iterable[str]) -> list[str]:
    """A misspelt name would lose the dense weight that it was to keep."""
    names = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"skip must hold modules' names, but got {type(name).__name__}")
        if name not in _HEADS and not any(_matches(name, path) for path in paths):
            raise ValueError(f"skip has {name!r}, but no module has that name")
    return names


def _matches(name: str, path: str) -> bool:
    return f".{name}." in f".{path}."


def _layers_by_weight(model: torch.nn.Module, skip: list[str]) -> dict[str, list[torch.nn.Linear]]:
    """Keyed by the weight's first name. It holds no weight, so that each can be freed."""
    names: dict[int, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if not isinstance(parameter, QuantizedTensor):
            names[id(parameter)].append(name)

    def layer_of(name: str) -> torch.nn.Linear | None:
        path, _, own = name.rpartition(".")
        layer, is_skipped = model.get_submodule(path), any(_matches(x, path) for x in skip)
        is_wanted = own == "weight" and not is_skipped
        return layer if is_wanted and isinstance(layer, torch.nn.Linear) else None

    owners = {alike[0]: list(map(layer_of, alike)) for alike in names.values()}
    return {name: list(filter(None, found)) for name, found in owners.items() if None not in found}
