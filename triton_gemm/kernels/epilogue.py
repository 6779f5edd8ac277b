"""What every family does to a tile's sums before they are rounded and stored.

Each product that feeds an addition is an explicit `fma`. Left to the compiler, two binaries might
round differently, and a row's bits would depend on its tile.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_gemm.core.operand import Operand
from triton_gemm.core.problem import Problem
from triton_gemm.epilogues.activations import activated, activated_plus
from triton_gemm.kernels.addressing import Strided, inside, pointers_at, strided
from triton_gemm.kernels.arithmetic import round_to, widen
from triton_gemm.kernels.launch import Argument, Constant, Scalar, Slot


class Terms(NamedTuple):
    """The epilogue's run-time argument. What it lacks is an empty tuple."""

    addend: Any
    up_addend: Any
    residual: Any
    scalars: Any  # alpha and beta
    kept: Any


@dataclass(frozen=True)
class Recipe:
    """What is compiled in. Each term is a "matrix", a "row", a "column", or "" if absent."""

    addend: str
    up_addend: str
    residual: str
    activation: str
    ways: int  # 2 with a gate
    multiplies: bool
    float64: bool
    integer: bool


def arguments(problem: Problem, offsets: dict[Slot, int] | None = None) -> dict[str, Argument]:
    """A kernel's `terms` and `recipe`. `offsets` are in bytes, into the call's tensors."""
    epilogue = problem.epilogue

    def described(slot: Slot, operand: Operand | None) -> Argument:
        offset = offsets.get(slot, 0) if offsets else 0
        return () if operand is None else strided(slot, operand, offset=offset)

    added = (epilogue.addend, epilogue.up_addend, epilogue.residual)
    addend, up_addend, residual = map(
        described, (Slot.ADDEND, Slot.UP_ADDEND, Slot.RESIDUAL), added
    )
    scalars = (Scalar(Slot.ALPHA), Scalar(Slot.BETA)) if epilogue.scaled else ()
    kept_slots = (Slot.KEPT, Slot.KEPT_UP)[: epilogue.keeps * epilogue.ways]
    kept = tuple(described(slot, problem.out) for slot in kept_slots)
    addend_form, up_form, residual_form = (operand.form if operand else "" for operand in added)
    activation, dtype = epilogue.activation or "", problem.out.dtype
    formats = dtype == torch.float64, dtype == torch.int32
    forms = addend_form, up_form, residual_form
    recipe = Recipe(*forms, activation, epilogue.ways, epilogue.multiplies, *formats)
    return {"terms": Terms(addend, up_addend, residual, scalars, kept), "recipe": Constant(recipe)}


@triton.jit
def finish(sums: tl.tuple, terms: Terms, recipe: tl.constexpr, place: tl.tuple) -> tl.tensor:
    """The results, unrounded. `sums` has a's product with b, and then that with `up` if gated.

    `place` is (the index in each batch dimension, rows, columns, a mask).
    """
    values = add_addends(sums, terms, recipe, place)
    keep(values, terms, place)
    return activate(values, terms, recipe, place)


@triton.jit
def add_addends(sums: tl.tuple, terms: Terms, recipe: tl.constexpr, place: tl.tuple) -> tl.tuple:
    """The activation's argument, and then its factor if gated."""
    tl.static_assert(len(sums) == recipe.ways, "a kernel that has no gate must refuse one")
    addend, up_addend, scalars = terms[0], terms[1], terms[3]
    form: tl.constexpr = recipe.addend
    up_form: tl.constexpr = recipe.up_addend
    dtype: tl.constexpr = tl.float64 if recipe.float64 else tl.float32

    x = sums[0] if recipe.integer else sums[0].to(dtype)
    if len(scalars) > 0:
        alpha, beta = _number(scalars[0], dtype), _number(scalars[1], dtype)
        x = x * alpha if form == "" else tl.fma(x, alpha, beta * _fetch(addend, form, place))
    elif form != "":
        x += _fetch(addend, form, place)
    if len(sums) == 1:
        return (x,)
    elif up_form == "":
        return x, sums[1].to(dtype)
    else:
        return x, sums[1].to(dtype) + _fetch(up_addend, up_form, place)


@triton.jit
def keep(values: tl.tuple, terms: Terms, place: tl.tuple) -> None:
    """Store them for backward, if the call asks."""
    kept = terms[4]
    matrix, rows, cols, wanted = place
    for i in tl.static_range(len(kept)):
        rounded = round_to(values[i], kept[i][0].dtype.element_ty)
        mask = inside(kept[i], rows, cols) & wanted
        tl.store(pointers_at(kept[i], matrix, rows, cols), rounded, mask)


@triton.jit
def activate(values: tl.tuple, terms: Terms, recipe: tl.constexpr, place: tl.tuple) -> tl.tensor:
    activation: tl.constexpr = recipe.activation
    form: tl.constexpr = recipe.residual
    if len(values) > 1:
        return activated(values[0], activation) * values[1]
    elif form == "":
        return activated(values[0], activation)
    elif recipe.multiplies:
        return activated(values[0], activation) * _fetch(terms[2], form, place)
    else:
        return activated_plus(values[0], activation, _fetch(terms[2], form, place))


@triton.jit
def _fetch(term: tl.tuple, form: tl.constexpr, place: tl.tuple) -> tl.tensor:
    """A term that the caller has loaded already is a tuple of its values."""
    if len(term) == 1:
        return widen(term[0])
    else:
        return widen(load(term, form, place))


@triton.jit
def load(term: Strided, form: tl.constexpr, place: tl.tuple) -> tl.tensor:
    """A row or a column is read once, and stays in as few registers."""
    matrix, rows, cols, wanted = place
    if form == "row":
        rows = tl.cast(0, tl.int32)
    if form == "column":
        cols = tl.cast(0, tl.int32)
    return tl.load(pointers_at(term, matrix, rows, cols), inside(term, rows, cols) & wanted)


@triton.jit
def _number(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True).to(dtype)
