"""Shows torch's own products to a handler, in every thread of the process.

A `TorchDispatchMode` would see one thread only, and would change what `torch.compile` does.
So torch's products get a kernel for `BackendSelect`, a dispatch key that every thread has. It
comes after autograd, autocast, vmap and tensor subclasses, so it sees what the hardware gets.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from triton_gemm.internals import torch_internals
from triton_gemm.ops.torch_products import PLAIN, SPECIAL, UPDATES, TorchProduct, overloads_of

_KEY = "BackendSelect"

# Returns the result. Its second argument passes the call on, to the next handler or to torch.
Handler = Callable[[TorchProduct, Callable[[], torch.Tensor]], torch.Tensor]

_handlers: list[Handler] = []  # one for each open block; replaced, never changed
_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # one, while the kernels are installed
_callers: set[int] = set()  # the threads that have run one of the kernels
# torch frees a kernel that is removed, even while another thread is on its way into it.
_recent_kernels: deque[object] = deque(maxlen=4096)


@contextmanager
def handling(handler: Handler) -> Iterator[None]:
    """Blocks may overlap and end in any order. A handler sees a call once, the newest first."""
    global _handlers
    with _lock:
        if not _libraries:
            _libraries.append(torch.compiler.disable(_install)())
        _handlers = [*_handlers, handler]
    try:
        yield
    finally:
        with _lock:
            place = _handlers.index(handler)
            _handlers = _handlers[:place] + _handlers[place + 1 :]
        _uninstall()


def _install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for operator in overloads_of((*PLAIN, *UPDATES, *SPECIAL)):
        library.impl(operator, _kernel(operator), _KEY, with_keyset=True)
        _recent_kernels.append(torch.library.get_kernel(operator, _KEY))
    return library


def _uninstall() -> None:
    """Remove the kernels, once there is no handler and no other thread that used them is alive.

    A call that is in flight would fail. Until then, they pass calls through and try again.
    """
    if _lock.acquire(blocking=False):
        try:
            others = sys._current_frames().keys() - {threading.get_ident()}
            if _libraries and not _handlers and _callers.isdisjoint(others):
                torch_internals.remove_kernels(_libraries.pop())
        finally:
            _lock.release()


def _kernel(operator: Any) -> Callable[..., torch.Tensor]:
    later_keys = torch_internals.keys_after(torch.DispatchKey.BackendSelect)

    @torch.compiler.disable  # or Dynamo would trace this frame when it runs inside a compiled one
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        _callers.add(threading.get_ident())
        if not _handlers:
            _uninstall()
        proceed = partial(operator.redispatch, keys & later_keys, *args, **kwargs)
        for handler in dict.fromkeys(_handlers):
            proceed = partial(handler, TorchProduct.of(operator, args, kwargs), proceed)
        return proceed()

    return kernel
