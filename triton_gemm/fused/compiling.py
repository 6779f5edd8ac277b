"""Runs a user's function under `torch.compile`.

Dynamo traces the function itself on the real product, and so guards whatever it reads. A mode notes
its operators meanwhile, and the kernel's results then replace the function's. That leaves the
product and those operators as dead code, which the compiler removes. Dynamo hides a few
operators from the mode. If one of those reads the product, or changes a tensor, the function's own
results stand.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from triton_gemm.core.call import Call
from triton_gemm.fused import library, products, spellings, tracing
from triton_gemm.fused.products import Traced
from triton_gemm.fused.recording import NotFusable, Operand, Recording
from triton_gemm.internals import dynamo_internals, torch_internals
from triton_gemm.internals.torch_internals import run_while_tracing
from triton_gemm.ops import routing

# Inductor passes a changing number to these at run time. For any other, it compiles again.
_TAKE_ANY_NUMBER = {
    *(f"{side}{name}" for side in ("", "r") for name in ("add", "sub", "mul", "div")),
    "truediv",
    *spellings.COMPARISONS,
}
_CONSTANTS = (bool, str, type(None), torch.dtype, torch.device, torch.memory_format)


@torch_internals.never_compiled  # Dynamo inlines all of it, or else it runs in eager mode
def run(function: Callable[..., Any], product: Call, args: Any, kwargs: Any) -> Any:
    if not is_dynamo_compiling():  # after a graph break, or a refusal
        return tracing.run(function, product, args, kwargs)
    whole = products.multiply(product)
    plain = products.with_plain_operands(product) if _may_fuse() else None
    if plain is None:
        return function(whole, *args, **kwargs)
    notes = _Notes(whole)
    args = [notes.argument(x) for x in args]
    kwargs = {name: notes.argument(x) for name, x in kwargs.items()}
    with _Noting(notes):
        returned = function(whole, *args, **kwargs)
    traced = notes.traced(plain, returned)
    if traced is None or not products.has_a_kernel(traced.call):
        return returned
    return traced.returned(library.multiply(traced.call, traced.program))


def _may_fuse() -> bool:
    """The operator has no rule for a transform, and is no part of a stored format."""
    if routing.is_being_saved():
        return False
    return not torch_internals.is_transforming_or_dual()


class _Noting:
    """Enters the mode, where a checkpoint would refuse `with notes`."""

    def __init__(self, notes: "_Notes") -> None:
        self.notes = notes

    def __enter__(self) -> None:
        dynamo_internals.allowing_side_effects(self.notes.__enter__)

    def __exit__(self, *_: object) -> None:
        dynamo_internals.allowing_side_effects(self.notes.__exit__, None, None, None)


class _Notes(TorchFunctionMode):
    """Notes each operator on the product, an argument, or a value that was made from those.

    The `source` of an `Operand` here is its place in `tensors`. Dynamo inlines all of this.
    """

    def __init__(self, product: Tensor) -> None:
        self.tensors: list[Tensor] = []
        self.versions: list[int] = []
        self.traced_ones = [(product, self._add(product))]  # each with its place
        self.calls: list[tuple[Any, ...]] = []  # (function, args, kwargs, the result's place)
        self.is_grad_enabled = torch.is_grad_enabled()

    def argument(self, x: Any) -> Any:
        """A view, since the function may do anything to the same tensor under another name."""
        if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested:
            return x
        self.traced_ones.append((view := x.view_as(x), self._place(x)))
        return view

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), _name_of(func)
        if name in spellings.QUESTIONS:
            return result
        # Under another gradient mode, steps would not show how it is differentiated.
        if torch.is_grad_enabled() == self.is_grad_enabled and self._meets(*args, *kwargs.values()):
            operands = tuple([self._operand(x, name) for x in args])
            named = tuple([(key, self._operand(x, "")) for key, x in kwargs.items()])
            place = -1
            if isinstance(result, Tensor):
                if self._traced_place(result) is not None:  # a cast that did nothing
                    result = result.view_as(result)
                self.traced_ones.append((result, place := self._add(result)))
            self.calls.append((func, operands, named, place))
        return result

    def traced(self, product: Call, returned: Any) -> Traced | None:
        """None if the function's own results must stand."""
        results, container = products.as_results(returned)
        places, whole = tuple([self._traced_place(x) for x in results]), self.tensors[0]
        found = _outline((whole.dtype, whole.dim() > 0, whole.device), tuple(self.calls), places)
        refusal, text, inputs = found
        if refusal:
            raise NotFusable(refusal)
        if not text or self.versions != [dynamo_internals.version_of(x) for x in self.tensors]:
            return None
        tensors, dtypes = [self.tensors[i] for i in inputs], [x.dtype for x in results]
        if any([dynamo_internals.is_made_from(x, whole) for x in tensors]):  # noqa: C419
            return None
        return Traced.of(product, text, tensors, (), dtypes, container)

    def _meets(self, *values: Any) -> bool:
        for x in values:
            if self._meets(*x) if type(x) in (tuple, list) else self._traced_place(x) is not None:
                return True
        return False

    def _traced_place(self, x: Any) -> int | None:
        if isinstance(x, Tensor):
            for tensor, place in self.traced_ones:
                if tensor is x:
                    return place
        return None

    def _place(self, x: Tensor) -> int:
        if (place := self._traced_place(x)) is not None:
            return place
        for place, tensor in enumerate(self.tensors):
            if tensor is x:
                return place
        return self._add(x)

    def _add(self, x: Tensor) -> int:
        self.tensors.append(x)
        self.versions.append(dynamo_internals.version_of(x))
        return len(self.tensors) - 1

    def _operand(self, x: Any, name: str) -> Any:
        """As a constant. A number that may change between calls goes into a tensor."""
        from torch.fx.experimental import symbolic_shapes  # it imports SymPy

        if isinstance(x, Tensor):
            return Operand(self._place(x), x.dtype, x.dim() > 0, x.device)
        if isinstance(x, _CONSTANTS):
            return x
        if not isinstance(x, (int, float)):
            return ()  # no step takes it
        if symbolic_shapes.has_static_value(x) or name not in _TAKE_ANY_NUMBER:
            return symbolic_shapes.guard_scalar(x)
        device = self.tensors[0].device
        held = torch.ones((), dtype=torch.float32, device=device) * x
        return Operand(self._place(held), float if isinstance(x, float) else int, False, device)


@run_while_tracing
def _name_of(function: Any) -> str:
    return spellings.spelling_of(function)[0]


@run_while_tracing
def _outline(
    product: tuple[Any, ...], calls: tuple[Any, ...], results: tuple[int | None, ...]
) -> tuple[str, str, tuple[int, ...]]:
    """Why the function is refused, the text of its program, and the places of its inputs."""

    def operand(x: Any) -> Any:
        return made.get(x.source, x) if isinstance(x, Operand) else x

    try:
        recorded = Recording.start(*product)
        made: dict[Any, Operand] = {0: recorded.last}
        for function, args, kwargs, place in calls:
            named = {name: operand(x) for name, x in kwargs}
            recorded = recorded.then(function, [*map(operand, args)], named)
            made[place] = recorded.last
    except NotFusable as error:
        return str(error), "", ()
    except RuntimeError:
        return "", "", ()
    try:
        program, inputs, numbers = recorded.outline(tuple([made.get(x) for x in results]))
    except NotFusable:  # the mode may not have seen how a result was made
        return "", "", ()
    return "", library.text_of(program, numbers), inputs
