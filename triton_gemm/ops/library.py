"""The operators that tracers, transforms and tensor subclasses see in place of a launch.

They are opaque to compilers, because choosing a kernel takes real sizes and addresses.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from triton_gemm import dispatch, modes
from triton_gemm.core import rules
from triton_gemm.core.call import Call
from triton_gemm.dispatch import counting
from triton_gemm.dispatch.plans import Plan
from triton_gemm.internals import torch_internals
from triton_gemm.ops import foreign

LIBRARY = torch.library.Library("triton_gemm", "FRAGMENT")
TENSORS = 6  # the first arguments of `triton_gemm::product`

Results = tuple[Tensor, Any]  # the result, and a stack of the epilogue's outputs or None
Compute = Callable[[Call, Plan | None], Results]

OPERATORS: dict[str, "Operator"] = {}


def operator_for(call: Call) -> "Operator":
    assert call.epilogue.name in ("linear", "gated"), "a new epilogue needs its own operator"
    return OPERATORS.get(call.op) or OPERATORS["product"]


def compute(call: Call, plan: Plan | None = None) -> Results:
    """For plain tensors. It allocates the epilogue's outputs."""
    if call.mode is None:
        call = call._replace(mode=modes.active)
    if not call.epilogue.outputs:
        return dispatch.multiply(call, plan), None
    a, result = call.tensors[0], rules.result_of(call)
    outputs = a.new_empty((len(call.epilogue.outputs), *result.shape), dtype=result.dtype)
    call = call._replace(tensors=call.tensors + outputs.unbind())
    return dispatch.multiply(call), outputs.to(a.dtype)


class Operator(ABC):
    """Making one defines it in torch. Exported programs hold its schema, which must stay."""

    schema: str

    def __init__(self) -> None:
        tags = torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout
        name = LIBRARY.define(self.schema, tags=tags)
        self.overload = getattr(torch.ops.triton_gemm, name).default
        OPERATORS[name] = self
        torch.library.register_kernel(self.overload, None, self._real, lib=LIBRARY)
        torch.library.register_fake(self.overload, self._fake, lib=LIBRARY)
        autograd = torch_internals.disable_dynamo(lambda *arguments: self._autograd(*arguments))
        LIBRARY.impl(self.overload, autograd, "Autograd")
        register_flop_formula(self.overload.overloadpacket)(self.flops)

    @abstractmethod
    def pack(self, call: Call) -> tuple[Any, ...]:
        """The schema's arguments."""

    @abstractmethod
    def unpack(self, *arguments: Any) -> Call: ...

    @abstractmethod
    def track(self, call: Call, compute: Compute, plan: Plan | None) -> Results:
        """`compute(call, plan)`, inside a `LeanFunction`."""

    @abstractmethod
    def flops(self, *shapes: Any, out_shape: Any) -> int:
        """As torch counts them: of the products alone."""

    @abstractmethod
    def counterpart(self, *arguments: Any) -> tuple[Any, ...]:
        """torch's operator for the same product, and then its arguments."""

    def returned(self, call: Call, result: Tensor, outputs: Tensor | None) -> Any:
        """As the schema has it."""
        return result

    def call(self, call: Call) -> Results:
        """Through torch's dispatcher."""
        returned = self.overload(*self.pack(call))
        return returned if isinstance(returned, tuple) else (returned, None)

    def _real(self, *arguments: Any) -> Any:
        call = self.unpack(*arguments)
        result, outputs = compute(call)
        # torch's own result, on another device, may lie as its addend does.
        return self.returned(call, result.contiguous(), outputs)

    def _fake(self, *arguments: Any) -> Any:
        call = self.unpack(*arguments)
        (shape, dtype), a, count = rules.check(call), arguments[0], len(call.epilogue.outputs)
        with counting.counted(call):  # meta tensors come here too
            outputs = a.new_empty((count, *shape)) if count else None
            return self.returned(call, a.new_empty(shape, dtype=dtype), outputs)

    def _autograd(self, *arguments: Any) -> Any:
        """It works on one transform's level at a time, as torch's own operators do.

        `torch.library.register_autograd` has no forward mode, and fails under `torch.func.grad`.
        """
        call = self.unpack(*arguments)
        if foreign.is_exporting_to_onnx():
            return self.returned(call, foreign.multiply(call, casts=False), None)
        if (call.mode or 0) & modes.FORWARD and not torch_internals.is_in_dual_level():
            # Dynamo's graph opens the dual level in C++ alone, and the tangents would be dropped.
            with torch_internals.in_dual_level():
                return self._autograd(*arguments)
        backward, forward = torch.is_grad_enabled(), torch_internals.is_in_dual_level()
        if not (forward or (backward and torch_internals.any_requires_grad(*arguments))):
            with torch_internals.below_autograd():
                return self.overload(*arguments)
        forward = torch_internals.is_forward_grad_enabled()

        def below(call: Call, _: None) -> Results:
            """A function runs with both modes off, but an outer transform has yet to see this."""
            with (
                torch.set_grad_enabled(backward),
                torch_internals.set_forward_grad_enabled(forward),
                torch_internals.below_autograd(),
            ):
                return self.call(call)

        if call.mode is None and not torch_internals.is_traced():  # backward must use today's
            call = call._replace(mode=modes.active)
        with torch_internals.allowing_single_level_functions():
            return self.returned(call, *self.track(call, below, None))  # type: ignore[arg-type]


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


def primals(saved: Sequence[Tensor | None]) -> list[Any]:
    """For a `jvp`, which must turn forward mode on again for an outer transform."""
    return [None if x is None else forward_ad.unpack_dual(x).primal for x in saved]
