"""Values for a meta model's buffers that no checkpoint holds, such as rotary frequencies."""

import copy
from typing import Any

import torch
from torch import nn


def compute_buffers(model: nn.Module, names: list[str]) -> dict[str, torch.Tensor]:
    """A transformers model computes them in `initialize_weights`."""
    if not names:
        return {}
    # A buffer that nothing writes keeps its filling, and so differs between the two.
    first, second = (_initialised(model, names, filling) for filling in (0, 1))
    for name in names:
        if first[name].is_meta or not torch.equal(first[name], second[name]):
            raise ValueError(
                f"the buffer {name} is on the meta device, and neither the checkpoint nor the "
                "model's initialize_weights() gives it a value; build its module on a real device"
            )
    return first


def _initialised(model: nn.Module, names: list[str], filling: int) -> dict[str, torch.Tensor]:
    """Works on a copy of the model in which only these buffers have memory."""
    stand_ins: dict[int, Any] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        is_parameter = isinstance(tensor, nn.Parameter)
        stand_ins[id(tensor)] = nn.Parameter(empty, requires_grad=False) if is_parameter else empty
    for buffer in map(model.get_buffer, names):
        stand_ins[id(buffer)] = torch.full_like(buffer, filling, device="cpu")
    twin: Any = copy.deepcopy(model, stand_ins)
    if hasattr(twin, "initialize_weights"):
        with torch.device("cpu"):
            twin.initialize_weights()
    return {name: twin.get_buffer(name) for name in names}
