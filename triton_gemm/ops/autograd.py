"""How an operator gets derivatives as torch's own do: one transform's level at a time.

`torch.library.register_autograd` has no forward mode, and fails under `torch.func.grad`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from triton_gemm import modes
from triton_gemm.ops import foreign, library


class LeanFunction(_SingleLevelFunction):
    """`torch.autograd.Function` without the Python that its `apply` runs for `torch.func`."""

    apply: Callable[..., Any]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    def __init_subclass__(cls) -> None:
        """Dynamo must not compile a backward that the engine calls from within a compiled function.

        Its guards would unpack the saved tensors a second time, which a checkpoint forbids.
        Compiled autograd can still inline it.
        """
        library.never_compiled(cls.backward)


def register(operator: Any, tracked: Callable[..., Any], by_torch: Callable[..., Any]) -> None:
    """`tracked` applies a `LeanFunction`. It takes what that is to call, then the arguments.

    `by_torch` stands in for the operator when a program that holds it is exported to ONNX.
    """
    mode = [argument.name for argument in operator._schema.arguments].index("mode")

    @torch._disable_dynamo
    def kernel(*arguments: Any) -> Any:
        if foreign.is_exporting_to_onnx():
            return by_torch(*arguments)
        if (arguments[mode] or 0) & modes.FORWARD and forward_ad._current_level < 0:
            # Dynamo's graph opens the dual level in C++ alone, and the tangents would be dropped.
            forward_ad._current_level = 0
            try:
                return kernel(*arguments)
            finally:
                forward_ad._current_level = -1
        backward, forward = torch.is_grad_enabled(), forward_ad._current_level >= 0
        if not (forward or (backward and torch._C._any_requires_grad(*arguments))):
            with torch._C._AutoDispatchBelowAutograd():
                return operator(*arguments)
        forward = torch._C._is_fwd_grad_enabled()

        def below(*arguments: Any) -> Any:
            """A function runs with both modes off, but an outer transform has yet to see this."""
            with (
                torch.set_grad_enabled(backward),
                forward_ad._set_fwd_grad_enabled(forward),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return operator(*arguments)

        with enable_single_level_autograd_function():
            return tracked(below, *arguments)

    library.LIBRARY.impl(operator, kernel, "Autograd")


def primals(saved: Sequence[torch.Tensor | None]) -> list[Any]:
    """For a `jvp`, which must turn forward mode on again for an outer transform."""
    return [None if x is None else forward_ad.unpack_dual(x).primal for x in saved]
