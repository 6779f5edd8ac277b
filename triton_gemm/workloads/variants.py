"""What is compiled into a product's kernel but is not in its `op`: a cell such as `plain bias`.

Spaces separate a row's variants, and each is its words joined by `+`.
"""

from collections.abc import Iterable
from functools import partial

import torch

from triton_gemm import modes
from triton_gemm.core.call import GROUPED, Call
from triton_gemm.core.lowering import lower
from triton_gemm.core.operand import Operand, TensorSpec
from triton_gemm.core.problem import DTYPE_NAMES, FLOATS, Problem
from triton_gemm.epilogues import builtin
from triton_gemm.epilogues.activations import ACTIVATIONS

_PLAIN = "plain"
_ADDENDS = {"row": "bias", "column": "column", "matrix": "addend"}
_DTYPES = {DTYPE_NAMES[x]: x for x in FLOATS}  # of the epilogue's last input, if it is unusual
_LONG = "int64"  # the offsets of groups
WORDS = (
    _PLAIN, *_ADDENDS.values(), "up_bias", "residual", *_DTYPES, "alpha", *ACTIVATIONS, "saved",
    "invariant", _LONG,
)  # fmt: skip
_ANY_SCALAR = 2.0


def cell(variants: Iterable[str]) -> str:
    """Raises `ValueError` for a word that it does not know."""
    distinct = set(" ".join(variants).lower().split())
    if unknown := {word for variant in distinct for word in variant.split("+")} - set(WORDS):
        raise ValueError(f"variants has {min(unknown)!r}, but its words are {', '.join(WORDS)}")
    return " ".join(sorted(distinct))


def of(problem: Problem) -> str:
    epilogue, names = problem.epilogue, {"up_addend": "up_bias", "residual": "residual"}
    words = [names.get(x.tensor) or _ADDENDS[x.form] for x in problem.inputs]
    if problem.inputs and (last := problem.inputs[-1].dtype) != _usual(problem.b, problem.out):
        words += [name for name, dtype in _DTYPES.items() if dtype == last]
    words += ["alpha"] * bool(epilogue.scalars)
    words += filter(None, [epilogue.activation_name])
    words += ["saved"] * bool(epilogue.outputs) + ["invariant"] * bool(problem.split_length)
    words += [_LONG] * bool(problem.groups and problem.groups.dtype == torch.int64)
    return "+".join(words) or _PLAIN


def likely(problem: Problem) -> set[str]:
    """For a row that names none: a layer may still have a bias, or be trained."""
    stated = of(problem)
    if problem.epilogue.activation_name or problem.up:
        return {stated, f"{stated}+saved"}
    is_a_layer = (
        not problem.batch and problem.a.layout != "t" and problem.out.dtype.is_floating_point
    )
    return {stated, "bias"} if is_a_layer and stated == _PLAIN else {stated}


def problem_of(call: Call, variant: str) -> Problem:
    """`call` is the row's."""
    return lower(_with_words(call, set(variant.split("+"))))


def _with_words(call: Call, words: set[str]) -> Call:
    call = call._replace(mode=modes.INVARIANT * ("invariant" in words))
    if call.op == GROUPED:
        return call.map(lambda x: x._replace(dtype=torch.int64), ("offs",) * (_LONG in words))
    b, out = call.tensors[1], call.out
    (*_, m, n), up = out.shape, call.named.get("up")
    shapes = {"bias": (n,), "column": (m, 1), "addend": out.shape}

    def spec(word: str, like: str) -> TensorSpec | None:
        return TensorSpec.contiguous(shapes[like], _usual(b, out)) if word in words else None

    addend = next(filter(None, (spec(word, word) for word in shapes)), None)
    activation = next(filter(words.__contains__, ACTIVATIONS), None)
    fused = Call.fused(
        None, None, addend, spec("residual", "addend"), up, spec("up_bias", "bias"), activation,
        alpha=_ANY_SCALAR if "alpha" in words else 1,
    )  # fmt: skip
    for name in words & _DTYPES.keys():
        fused = fused.map(
            partial(TensorSpec._replace, dtype=_DTYPES[name]), fused.epilogue.inputs[-1:]
        )
    operands = call.tensors[: len(call.names) - len(call.epilogue.tensors)]
    epilogue = builtin.saving(fused.epilogue) if "saved" in words else fused.epilogue
    tensors = operands + fused.tensors[2:]
    return call._replace(tensors=tensors, scalars=fused.scalars, epilogue=epilogue)


def _usual(b: Operand | TensorSpec, out: Operand | TensorSpec) -> torch.dtype:
    """The dtype of an epilogue's inputs."""
    return b.dtype if b.dtype.itemsize > 1 else out.dtype
