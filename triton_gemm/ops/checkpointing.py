"""Selective checkpointing: a policy that saves torch's products saves ours too."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import CheckpointPolicy

from triton_gemm.internals import torch_internals
from triton_gemm.ops import library

# From an operator's arguments to torch's operator for the same product, and then its arguments.
Counterpart = Callable[..., tuple[Any, ...]]

_SAVING = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
_counterparts: dict[Any, Counterpart] = {}


class _Policy(NamedTuple):
    """Unless the user's policy saves our operator by name, it is asked about torch's."""

    users: Callable[..., Any]

    def __call__(self, context: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
        answer = self.users(context, operator, *args, **kwargs)
        if operator not in _counterparts or answer in _SAVING:
            return answer
        return self.users(context, *_counterparts[operator](*args))


def register(operator: Any, counterpart: Counterpart) -> None:
    _counterparts[operator] = counterpart
    for mode in filter(None, torch_internals.checkpoint_modes):
        torch.library.register_torch_dispatch(operator, mode, _dispatch, lib=library.LIBRARY)


def _dispatch(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    policy = getattr(mode, "policy_fn", None)  # newer releases ask it only in the forward pass
    if policy is not None and not isinstance(policy, _Policy):
        mode.policy_fn = _Policy(policy)
    try:
        return mode.__torch_dispatch__(operator, types, args, kwargs)
    except RuntimeError as error:
        if "has been mutated" not in str(error):
            raise
    # torch's layer allows an update in place of a saved result, so ours is computed again.
    return operator(*args, **kwargs)


def _of_product(a: torch.Tensor, b: torch.Tensor, addend: Any, *_: Any) -> tuple[Any, ...]:
    aten = torch.ops.aten
    if b.dim() == 2:
        plain, update, a = aten.mm, aten.addmm, a.flatten(0, -2)
    else:
        plain, update = aten.bmm, aten.baddbmm
    return (plain.default, a, b) if addend is None else (update.default, addend, a, b)


register(library.PRODUCT, _of_product)
