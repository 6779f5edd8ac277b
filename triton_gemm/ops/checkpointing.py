"""Selective checkpointing: a policy that saves torch's products saves ours too."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import CheckpointPolicy

from triton_gemm.internals import torch_internals
from triton_gemm.ops import grouped, library, packed, product, scaled  # noqa: F401 (they define operators)

_SAVING = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)
_counterparts = {x.overload: x.counterpart for x in library.OPERATORS.values()}


class _Policy(NamedTuple):
    """Unless the user's policy saves our operator by name, it is asked about torch's."""

    users: Callable[..., Any]

    def __call__(self, context: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
        answer = self.users(context, operator, *args, **kwargs)
        if operator not in _counterparts or answer in _SAVING:
            return answer
        return self.users(context, *_counterparts[operator](*args))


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


for _operator, _mode in itertools.product(_counterparts, torch_internals.checkpoint_modes):
    if _mode is not None:
        torch.library.register_torch_dispatch(_operator, _mode, _dispatch, lib=library.LIBRARY)
