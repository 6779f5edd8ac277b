"""Derives a `Program`'s backward function from torch's autograd of it.

It runs the program and its backward pass on one element, and spells each of torch's operators as
steps. So the slopes are torch's own, at kinks, at NaN and at infinity too.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_gemm.epilogues import aten_spellings
from triton_gemm.epilogues.program import PRODUCT, Program, Step, epilogue_of
from triton_gemm.internals import torch_internals

_UNKNOWN = "?"  # the value of an operator that has no spelling


class Backward(NamedTuple):
    """Its inputs are the forward program's and then the given gradients."""

    program: Program
    constants: tuple[float, ...]  # its scalars, after the forward program's
    sources: tuple[int, ...]  # whose gradient each result is: 0 is the product, and 1 the input x0
    copies: tuple[int, ...]  # for a result that is just an input, its place counted so; else 0


def by_autograd(
    program: Program, scalars: tuple[float, ...], sources: list[Tensor],
    given: Sequence[Tensor | None], *, create_graph: bool = False,
) -> list[Tensor | None]:  # fmt: skip
    """The gradients of those `sources` that require one: the product, and then each input."""
    with torch.enable_grad():
        pairs = zip(evaluate(program, scalars, sources), given, strict=True)
        used = [(x, y) for x, y in pairs if y is not None and x.requires_grad]
    if not used:
        return [None] * len(sources)
    (results, gradients), wanted = zip(*used, strict=True), [x for x in sources if x.requires_grad]
    options = {"create_graph": create_graph, "allow_unused": True}
    found = iter(torch.autograd.grad(results, wanted, gradients, **options))
    return [next(found) if x.requires_grad else None for x in sources]


def evaluate(program: Program, scalars: tuple[float, ...], sources: list[Tensor]) -> Any:
    epilogue = epilogue_of(program)
    named = zip(epilogue.inputs + epilogue.scalars, (*sources[1:], *scalars), strict=True)
    return program(sources[0], **dict(named))


@functools.cache
def backward_of(
    program: Program, given: tuple[bool, ...], wanted: tuple[bool, ...]
) -> Backward | None:
    """For these results' gradients and these sources. None if this torch's cannot be spelled.

    A scalar is recognised by its value. If torch computed with one, two recordings with other
    values differ.
    """
    record = functools.partial(_record, program, given, wanted)
    try:
        with ThreadPoolExecutor(1) as thread:  # with none of the caller's modes, hooks or autocast
            first, second = thread.map(record, (1.0, -3.0))
    except RuntimeError:  # torch lacks a name, or no thread can start
        return None
    return first if repr(first) == repr(second) else None  # a constant may be NaN


def _record(
    program: Program, given: tuple[bool, ...], wanted: tuple[bool, ...], seed: float
) -> Backward | None:
    def tensor(i: int) -> Tensor:
        return torch.full((1,), seed * (1 + i / 8), dtype=torch.float32, device="cpu")

    sources = [tensor(i).requires_grad_(is_wanted) for i, is_wanted in enumerate(wanted)]
    gradients = [tensor(len(wanted) + i) if x else None for i, x in enumerate(given)]
    scalars = tuple(seed * (1 + (2 * i + 1) / 2**16) for i in range(program.scalars))
    recording = _Recording([*sources, *(x for x in gradients if x is not None)], scalars)
    with torch_internals.observing_operators(recording.add):
        found = by_autograd(program, scalars, sources, gradients)
    return recording.backward({i: x for i, x in enumerate(found) if x is not None})


class _Recording:
    """A value's name is a step's, an argument's, or for a constant `#` and its `float.hex`."""

    def __init__(self, tensors: list[Tensor], scalars: tuple[float, ...]) -> None:
        self._inputs, self._scalars = len(tensors) - 1, scalars
        self._steps: dict[Step, str] = {}
        self._is_complete = True
        # By address, since views and saved tensors are new objects. Holding each keeps it unique.
        self._names = {
            x.data_ptr(): (f"x{i - 1}" if i else PRODUCT, x) for i, x in enumerate(tensors)
        }

    def add(self, name: str, run: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs one of torch's operators. Its operands are named first, since it may change one."""
        operands = [self._name(x) if isinstance(x, Tensor) else x for x in args]
        result = run()
        if not isinstance(result, Tensor):  # torch may branch on it
            self._is_complete = False
        elif name not in aten_spellings.NO_NEW_VALUE:
            try:
                spelt = aten_spellings.spell(name, self._step, operands, kwargs, result.dtype)
                value = self._name(spelt)
            except (KeyError, TypeError):
                value = _UNKNOWN
            self._names[result.data_ptr()] = value, result
        return result

    def backward(self, gradients: dict[int, Tensor]) -> Backward | None:
        """With only the steps that these gradients need."""
        results = list(map(self._name, gradients.values()))
        needed = set(results)
        for step, name in reversed(self._steps.items()):
            needed.update(step[1:] if name in needed else ())
        if _UNKNOWN in needed or not self._is_complete:
            return None
        steps = [step for step, name in self._steps.items() if name in needed]
        constants = sorted(filter(_is_constant, needed))
        renamed = {self._steps[step]: f"t{i}" for i, step in enumerate(steps)}
        renamed |= {name: f"s{i}" for i, name in enumerate(constants, len(self._scalars))}
        program = Program(
            tuple((name, *(renamed.get(x, x) for x in operands)) for name, *operands in steps),
            self._inputs,
            len(self._scalars) + len(constants),
            tuple(renamed.get(x, x) for x in results),
        )
        numbers = tuple(float.fromhex(x[1:]) for x in constants)
        copies = tuple(1 + int(x[1:]) if x.startswith("x") else 0 for x in results)
        return Backward(program, numbers, tuple(gradients), copies)

    def _step(self, operation: str, *operands: Any) -> str:
        step = operation, *map(self._name, operands)
        return self._steps.setdefault(step, f"t{len(self._steps)}")

    def _name(self, x: Any) -> str:
        if isinstance(x, str):
            return x
        if isinstance(x, Tensor) and x.data_ptr() in self._names:
            return self._names[x.data_ptr()][0]
        number = float(x)  # a tensor that no operator has written is one of torch's constants
        return f"s{self._scalars.index(number)}" if number in self._scalars else f"#{number.hex()}"


def _is_constant(name: str) -> bool:
    return name.startswith("#")
