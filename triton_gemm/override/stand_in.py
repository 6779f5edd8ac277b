"""A kernel in Python that does `kernel.cpp`'s work during the seconds that it takes to build.

It makes the same decisions and the same launches, so no result depends on which of the two ran.
It takes the host several times as long.
"""

import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

from triton_gemm import modes
from triton_gemm.core.call import Call
from triton_gemm.dispatch import plans
from triton_gemm.internals import torch_internals
from triton_gemm.ops.torch_products import TorchProduct
from triton_gemm.override import serving

_INVALIDATED = "SafeKernelFunction has been invalidated"

_decisions: dict[Hashable, serving.Decision] = {}
_kept_alive: list[object] = []  # or torch would free a removed kernel while a thread is running it


class StandIn:
    """For one operator. Making one registers it. `lock` guards every change of torch's kernels."""

    def __init__(
        self, operator: Any, key: str, lock: threading.RLock, before_a_call: Callable[[], None]
    ) -> None:
        self._operator, self._key = operator, key
        self._lock, self._before_a_call = lock, before_a_call
        self._name = f"triton_gemm.enable, in Python ({id(self)})"
        self._thread = threading.local()
        self._register()

    def _register(self) -> None:
        operator, key = self._operator, self._key
        self._torchs = torch.library.get_kernel(operator, key)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of any override
            self.remove = torch_internals.override(operator, key, self._kernel, self._name)
        _kept_alive.append(torch.library.get_kernel(operator, key))

    def is_last(self) -> bool:
        """If not, a later override may pass its calls on to this one, which must then stay."""
        return self._name in repr(torch.library.get_kernel(self._operator, self._key))

    @torch_internals.never_compiled
    def _kernel(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if isinstance(args[0], torch.DispatchKeySet):  # it was called in another kernel's place
            args = args[1:]
        if modes.for_torchs_products().is_overridden and not modes.thread.bypasses:
            self._before_a_call()
            product = TorchProduct.of(self._operator, args, kwargs)
            if (result := serving.serve(product, _remembered).result) is not None:
                return result
        try:
            return self._pass_on(args, kwargs)
        except RuntimeError as error:
            if not str(error).startswith(_INVALIDATED):
                raise
        # The kernel under ours was another library's, which has removed it. Find the next one.
        with self._lock:
            if self.is_last():
                self.remove()
                self._register()
        return self._pass_on(args, kwargs)

    def _pass_on(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        """Under a mode or for a subclass, torch calls an operator's newest Python kernel in the
        place of any older one, even after removing it. So if the kernel under ours is in Python,
        as torch's own `bmm` may be, the call comes back here. It then goes on without those.
        """
        keys = torch.DispatchKeySet(getattr(torch.DispatchKey, self._key))
        if getattr(self._thread, "is_passing_on", False):
            plain = {name: _without_its_subclass(x) for name, x in kwargs.items()}
            with torch_internals.with_no_modes_stacked():
                return self._torchs.call_boxed(keys, *map(_without_its_subclass, args), **plain)
        self._thread.is_passing_on = True
        try:
            return self._torchs.call_boxed(keys, *args, **kwargs)
        finally:
            self._thread.is_passing_on = False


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
