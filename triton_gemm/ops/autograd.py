"""How an operator gets derivatives as torch's own do: one transform's level at a time.

`torch.library.register_autograd` has no forward mode, and fails under `torch.func.grad`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from triton_gemm import modes
from triton_gemm.internals import torch_internals
from triton_gemm.ops import foreign, library


class LeanFunction(torch_internals.SingleLevelFunction):
    """`torch.autograd.Function` without the Python that its `apply` runs for `torch.func`."""

    apply: Callable[..., Any]
    _compiled_autograd_key = staticmethod(torch_internals.compiled_autograd_key)

    def __init_subclass__(cls) -> None:
        """Dynamo must not compile a backward that the engine calls from within a compiled function.

        Its guards would unpack the saved tensors a second time, which a checkpoint forbids.
        Compiled autograd can still inline it.
        """
        cls.backward = staticmethod(torch_internals.never_compiled(cls.backward))


def register(operator: Any, tracked: Callable[..., Any], by_torch: Callable[..., Any]) -> None:
    """`tracked` applies a `LeanFunction`. It takes what that is to call, then the arguments.

    `by_torch` stands in for the operator when a program that holds it is exported to ONNX.
    """
    mode = torch_internals.argument_names(operator).index("mode")

    @torch_internals.disable_dynamo
    def kernel(*arguments: Any) -> Any:
        if foreign.is_exporting_to_onnx():
            return by_torch(*arguments)
        if (arguments[mode] or 0) & modes.FORWARD and not torch_internals.is_in_dual_level():
            # Dynamo's graph opens the dual level in C++ alone, and the tangents would be dropped.
            with torch_internals.in_dual_level():
                return kernel(*arguments)
        backward, forward = torch.is_grad_enabled(), torch_internals.is_in_dual_level()
        if not (forward or (backward and torch_internals.any_requires_grad(*arguments))):
            with torch_internals.below_autograd():
                return operator(*arguments)
        forward = torch_internals.is_forward_grad_enabled()

        def below(*arguments: Any) -> Any:
            """A function runs with both modes off, but an outer transform has yet to see this."""
            with (
                torch.set_grad_enabled(backward),
                torch_internals.set_forward_grad_enabled(forward),
                torch_internals.below_autograd(),
            ):
                return operator(*arguments)

        with torch_internals.allowing_single_level_functions():
            return tracked(below, *arguments)

    library.LIBRARY.impl(operator, kernel, "Autograd")


def primals(saved: Sequence[torch.Tensor | None]) -> list[Any]:
    """For a `jvp`, which must turn forward mode on again for an outer transform."""
    return [None if x is None else forward_ad.unpack_dual(x).primal for x in saved]
