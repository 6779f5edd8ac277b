"""A user's epilogue as a list of steps, from which its Triton and torch forms are both made.

`cap * tanh(product / cap)` is `t0 = div(product, s0); t1 = tanh(t0); t2 = mul(s1, t1)`. Numbers are
the scalars s0, s1 and so on, and tensors the inputs x0, x1 and so on, so no value is compiled in.
"""

import functools
import hashlib
import linecache
from dataclasses import astuple, dataclass
from typing import Any

import torch
import triton

from triton_gemm.epilogues import pointwise
from triton_gemm.epilogues.description import Epilogue

PRODUCT = "product"
Step = tuple[str, ...]  # an operation's name, and then those of its operands


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]  # step i makes the value t<i>
    inputs: int
    scalars: int
    results: tuple[str, ...]

    def __call__(self, product: Any, *, activation: Any = None, **named: Any) -> tuple[Any, ...]:
        """The epilogue's reference. Its tensors are all float32, or all float64."""
        like, values = getattr(product, "value", product), {PRODUCT: product, **named}
        for i, (name, *operands) in enumerate(self.steps):
            values[f"t{i}"] = pointwise.apply(name, [values[x] for x in operands], like)
        return tuple(values[name] for name in self.results)

    def tracked(self, sources: set[str]) -> list[bool]:
        """Whether each result has a gradient, if the values with these names need one."""
        names = set(sources)
        for i, (name, *operands) in enumerate(self.steps):
            if not names.isdisjoint(operands[pointwise.OPERATIONS[name].differentiable]):
                names.add(f"t{i}")
        return [name in names for name in self.results]

    @property
    def clocks(self) -> float:
        """As in `Activation`. A step on numbers and biases alone serves many results."""
        names, total = {PRODUCT}, 0.0
        for i, (name, *operands) in enumerate(self.steps):
            if not names.isdisjoint(operands):
                names.add(f"t{i}")
                total += pointwise.OPERATIONS[name].clocks
        return total

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, astuple(self)


@functools.cache
def epilogue_of(program: Program) -> Epilogue:
    """Its name is a hash of the steps, so an edited function has new binaries and records."""
    name = f"fused_{hashlib.sha256(repr(program).encode()).hexdigest()[:12]}"
    inputs = tuple(f"x{i}" for i in range(program.inputs))
    scalars = tuple(f"s{i}" for i in range(program.scalars))
    parameters = ", ".join((PRODUCT, *inputs, *scalars, "activation: tl.constexpr"))
    lines = [f"def {name}({parameters}):"]
    for i, (operation, *operands) in enumerate(program.steps):
        lines.append(f"    t{i} = {pointwise.OPERATIONS[operation].source.format(*operands)}")
    lines.append(f"    return ({', '.join(program.results)},)")
    outputs = tuple(f"output{i}" for i in range(1, len(program.results)))
    epilogue = Epilogue(name, _jit(name, lines), program)
    return epilogue.but(inputs=inputs, scalars=scalars, outputs=outputs, clocks=program.clocks)


def _jit(name: str, lines: list[str]) -> Any:
    """Triton reads a function's source, which `inspect` finds in `linecache`."""
    file, source = f"<{name}>", "".join(f"{line}\n" for line in lines)
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace: dict[str, Any] = {"__name__": __name__, **pointwise.NAMESPACE}
    exec(compile(source, file, "exec"), namespace)
    return triton.jit(namespace[name])


def _unpickled(*fields: Any) -> Program:
    """The tuner's child process must have made the epilogue before it can look that up."""
    epilogue_of(program := Program(*fields))
    return program


def is_traced(epilogue: Epilogue) -> bool:
    return isinstance(epilogue.reference, Program)


INPUT_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.int8  # a bool is read as an int8
