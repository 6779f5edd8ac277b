"""Matching a checkpoint's tensors to a model's. The model changes only once all are read."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn

from triton_gemm.core.problem import FLOATS
from triton_gemm.quantized.checkpoints.awq import Awq
from triton_gemm.quantized.checkpoints.buffers import compute_buffers
from triton_gemm.quantized.checkpoints.compressed_tensors import CompressedTensors
from triton_gemm.quantized.checkpoints.gptq import Gptq
from triton_gemm.quantized.checkpoints.layer import Layer, Scheme
from triton_gemm.quantized.checkpoints.settings import Settings, find_settings
from triton_gemm.quantized.checkpoints.shards import Shards

Model = TypeVar("Model", bound=nn.Module)


def load_quantized(
    model: Model, folder: str | os.PathLike[str], *, device: torch.device | str | int | None = None
) -> Model:
    """Load a GPTQ, AWQ or compressed-tensors checkpoint into `model`, and return it.

    Each `nn.Linear` that the checkpoint quantises gets a `QuantizedTensor` as its weight. All other
    tensors are loaded too, in the model's dtypes. The model may be on the meta device.

    Everything goes to `device`. Without one, a tensor stays on its device, or goes from meta to the
    CPU. A checkpoint that is unsupported, damaged or another model's raises `ValueError`, and the
    model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"load_quantized needs a torch.nn.Module, but got {type(model).__name__}")
    folder = Path(folder)
    if folder.is_file():
        raise ValueError(f"{folder} is a file; pass the checkpoint's folder")
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder; download the checkpoint first")
    target = None if device is None else torch.device(device)
    if target is not None and target.type == "meta":
        raise ValueError("cannot load a checkpoint onto the meta device")
    scheme = _scheme(find_settings(folder))
    with ExitStack() as stack, torch.no_grad():
        tensors = _Reader(model, scheme, Shards(folder, stack), target).read_all()
    for name, tensor in tensors.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, tensor)
    return model


def _scheme(settings: Settings) -> Scheme:
    # AutoAWQ's and AutoGPTQ's own files do not name their method.
    unnamed = "awq" if "w_bit" in settings.values else "gptq" if "bits" in settings.values else None
    match settings.choice("quant_method", "gptq", "awq", "compressed-tensors", default=unnamed):
        case "gptq":
            return Gptq(settings)
        case "awq":
            return Awq(settings)
        case _:
            return CompressedTensors(settings)


class _Reader:
    """Makes a replacement for each of a model's parameters and buffers."""

    def __init__(
        self, model: nn.Module, scheme: Scheme, shards: Shards, device: torch.device | None
    ) -> None:
        self._model = model
        self._scheme = scheme
        self._shards = shards
        self._device = device
        self._old: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
        self._old.update(model.named_buffers(remove_duplicate=False))
        self._linears = {
            f"{name}.weight": module
            for name, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, nn.Linear)
        }
        self._quantised = self._find_quantised()

    def read_all(self) -> dict[str, torch.Tensor]:
        saved = self._model.state_dict(keep_vars=True)
        new = self._unsaved_buffers([name for name in self._old if name not in saved])
        ties: dict[int, list[str]] = {}
        for name, tensor in self._old.items():
            if name in saved:
                ties.setdefault(id(tensor), []).append(name)
        for names in ties.values():
            new.update(self._read_tied(names))
        self._refuse_leftovers()
        return new

    def _find_quantised(self) -> set[str]:
        """The files say which layers are quantised: the settings' lists are often incomplete."""
        modules = dict(self._model.named_modules(remove_duplicate=False))
        weights = set()
        for name in sorted(self._shards.unread):
            if self._scheme.is_marker(name, self._shards):
                layer = name.rpartition(".")[0]
                if layer not in modules:
                    raise ValueError(f"the checkpoint has {name}, but the model has no {layer}")
                if not isinstance(modules[layer], nn.Linear):
                    raise ValueError(
                        f"{layer} is quantised, which is supported for nn.Linear but not for "
                        f"{type(modules[layer]).__name__}"
                    )
                weights.add(f"{layer}.weight")
        return weights

    def _device_of(self, name: str) -> torch.device:
        old = self._old[name]
        return self._device or (torch.device("cpu") if old.is_meta else old.device)

    def _unsaved_buffers(self, names: list[str]) -> dict[str, torch.Tensor]:
        computed = compute_buffers(self._model, [name for name in names if self._old[name].is_meta])
        return {
            name: computed.get(name, self._old[name]).to(self._device_of(name)) for name in names
        }

    def _read_tied(self, names: list[str]) -> dict[str, torch.Tensor]:
        """These are the names of one tensor. A checkpoint usually stores it under only one."""
        new = {name: self._read_quantised(name) for name in names if name in self._quantised}
        others = [name for name in names if name not in new]
        stored = [name for name in others if name in self._shards]
        if new and not stored and all(name in self._linears for name in others):
            return new | dict.fromkeys(others, next(iter(new.values())))
        first, *copies = stored or others
        tensor = self._read_plain(first)
        for name in copies:
            if not torch.equal(self._read_plain(name), tensor):
                raise ValueError(f"the model ties {name} to {first}, but the checkpoint's differ")
        return new | dict.fromkeys(others, tensor)

    def _read_plain(self, name: str) -> torch.Tensor:
        old = self._old[name]
        tensor = self._shards.read(name, FLOATS if old.dtype in FLOATS else [old.dtype], old.shape)
        tensor = tensor.to(self._device_of(name), old.dtype)
        return nn.Parameter(tensor, old.requires_grad) if isinstance(old, nn.Parameter) else tensor

    def _read_quantised(self, name: str) -> torch.Tensor:
        old = self._old[name]
        n, k = old.shape
        layer = Layer(
            name.removesuffix(".weight"),
            self._linears[name],
            n,
            k,
            old.dtype,
            self._device_of(name),
            self._shards,
        )
        return nn.Parameter(self._scheme.decode(layer), requires_grad=False)

    def _refuse_leftovers(self) -> None:
        unexpected = sorted(
            name
            for name in self._shards.unread
            if not self._scheme.is_unused(name)
            # Older models saved buffers that are now computed, some of them in each layer.
            and (name not in self._old or name in self._quantised)
            and not name.endswith(".rotary_emb.inv_freq")
        )
        if unexpected:
            more = f" and {len(unexpected) - 3} more" if len(unexpected) > 3 else ""
            raise ValueError(
                f"the model has no place for the checkpoint's {', '.join(unexpected[:3])}{more}"
            )
