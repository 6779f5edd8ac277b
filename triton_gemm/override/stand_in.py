"""A kernel in Python that does `kernel.cpp`'s work during the seconds that it takes to build.

It makes the same decisions and the same launches, so no result depends on which of the two ran.
It takes the host several times as long.
"""

import warnings
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import torch

from triton_gemm import modes
from triton_gemm.core.call import Call
from triton_gemm.dispatch import plans
from triton_gemm.internals import torch_internals
from triton_gemm.ops.torch_products import TorchProduct
from triton_gemm.override import serving

_NAME = "triton_gemm.enable, in Python"
_INVALIDATED = "SafeKernelFunction has been invalidated"

_decisions: dict[Hashable, serving.Decision] = {}
_kept: list[object] = []  # torch frees a kernel on removing it, even if a thread is running it


class StandIn:
    """For one operator. Making one registers it."""

    def __init__(self, operator: Any, key: str, before_a_call: Callable[[], None]) -> None:
        self.only_passes_on = False
        self._operator, self._key, self._before_a_call = operator, key, before_a_call
        self._register()

    def _register(self) -> None:
        self._torchs = torch.library.get_kernel(self._operator, self._key)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of any override
            self.remove = torch_internals.override(self._operator, self._key, self._kernel, _NAME)
        _kept.append(torch.library.get_kernel(self._operator, self._key))

    def is_last(self) -> bool:
        """If not, a later override may pass its calls on to this one, which must then stay."""
        return _NAME in repr(torch.library.get_kernel(self._operator, self._key))

    @torch_internals.never_compiled
    def _kernel(self, keys: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        is_on = modes.for_torchs_products().is_overridden and not modes.thread.bypasses
        if is_on and not self.only_passes_on:
            self._before_a_call()
            served = serving.serve(TorchProduct.of(self._operator, args, kwargs), _remembered)
            served.answer.count()
            if served.result is not None:
                return served.result
        try:
            return self._pass_on(keys, args, kwargs)
        except RuntimeError as error:
            # The kernel under ours was another library's, which has removed it. Find the next one.
            if not (str(error).startswith(_INVALIDATED) and self.is_last()):
                raise
        self.remove()
        self._register()
        return self._pass_on(keys, args, kwargs)

    def _pass_on(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        # Under a mode or for a subclass, torch runs an operator's newest Python kernel in the place
        # of any other. An earlier one, as torch's own `bmm` is, would lead back here without end.
        has_modes = torch_internals.count_dispatch_modes()
        with torch_internals.with_no_modes_stacked() if has_modes else nullcontext():
            return self._torchs.call_boxed(keys, *map(_without_its_subclass, args), **kwargs)


def _without_its_subclass(x: Any) -> Any:
    if not isinstance(x, torch.Tensor) or type(x) in plans.PLAIN_TYPES:
        return x
    with torch_internals.without_modes():
        return x.as_subclass(torch.Tensor)


def _remembered(call: Call) -> serving.Decision:
    if len(decisions := _decisions) >= plans.MAX_KEYS:
        decisions.clear()
    settings = modes.for_torchs_products(), modes.default_precision()
    key = settings, plans.key_of(call), *map(plans.layout_of, call.all_tensors)
    if (decision := decisions.get(key)) is None:
        decision = serving.decide(call)
        if decision.is_final:
            decisions[key] = decision
    return decision


def _forget() -> None:
    """A thread that is deciding now saves its decision in the old dictionary."""
    global _decisions
    _decisions = {}


plans.listeners.append(_forget)
