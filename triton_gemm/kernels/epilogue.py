"""Runs an `Epilogue` on a tile: loads its inputs, calls its function and stores its outputs."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_gemm.core.problem import Problem
from triton_gemm.epilogues.description import COLUMN, REDUCED_COLS, Epilogue
from triton_gemm.internals.triton_internals import FunctionTable
from triton_gemm.kernels.addressing import Strided, inside, pointers_at, strided
from triton_gemm.kernels.arithmetic import as_triton, halves, round_to, widen
from triton_gemm.kernels.launch import Argument, Constant, Scalar

_REDUCED_COLS = tl.constexpr(REDUCED_COLS)


class EpilogueArguments(NamedTuple):
    """The run-time values of an `Epilogue`'s tensors and scalars, each as a tuple."""

    inputs: Any
    scalars: Any
    outputs: Any
    reductions: Any
    columns: Any  # N, if the function takes the columns' indices


class Place(NamedTuple):
    """Where the elements of a tile, or of a subtile, lie in the result."""

    matrix: Any  # the index in each batch dimension
    rows: Any
    cols: Any
    mask: Any


@dataclass(frozen=True, eq=False, repr=False)
class EpilogueTraits(FunctionTable):
    """The compile-time side of an `Epilogue`."""

    function: Any
    activation: Any
    products: int  # the accumulators that make one result: 2 with a gate
    forms: tuple[str, ...]  # of each input: "matrix", "row" or "column"
    # For each parameter of `function` after the products: its index among the given ones, or -1.
    positions: tuple[int, ...]
    dtype: tl.dtype  # in which it computes
    adds_to_out: bool


def epilogue_arguments(problem: Problem) -> dict[str, Argument]:
    """A kernel's `epilogue_args` and `epilogue`."""
    epilogue, forms = problem.epilogue, tuple(x.form for x in problem.inputs)
    inputs, outputs = (tuple(map(strided, x)) for x in (problem.inputs, problem.outputs))
    scalars, columns = tuple(map(Scalar, epilogue.scalars)), (problem.n,) * epilogue.is_by_blocks
    reductions = tuple(strided(x, wide=False) for x in problem.reductions)
    return {
        "epilogue_args": EpilogueArguments(inputs, scalars, outputs, reductions, columns),
        "epilogue": Constant(_traits(epilogue, forms, problem.out.dtype)),
    }


@functools.cache
def _traits(epilogue: Epilogue, forms: tuple[str, ...], out: torch.dtype) -> EpilogueTraits:
    products, given = 1 + len(epilogue.weights), (*epilogue.inputs, *epilogue.scalars, COLUMN)
    parameters = epilogue.function.arg_names[products:-1]
    positions = tuple(given.index(name) if name in given else -1 for name in parameters)
    dtype = as_triton(out if out in (torch.float64, torch.int32) else torch.float32)
    functions = epilogue.function, epilogue.activation.function
    return EpilogueTraits(*functions, products, forms, positions, dtype, epilogue.adds_to_out)


@triton.jit
def run_epilogue(
    accumulators: tl.tuple, args: EpilogueArguments, epilogue: tl.constexpr, place: Place
) -> tl.tensor:
    """Returns the results, not yet rounded. There is an accumulator for each product."""
    return _run(accumulators, args, epilogue, place)[0]


@triton.jit
def run_by_blocks(
    total: tl.tensor, out: Strided, args: EpilogueArguments, epilogue: tl.constexpr,
    rows: tl.tensor, col: tl.tensor, mask: tl.tensor,
) -> None:  # fmt: skip
    """For an epilogue that may reduce along the rows. It also stores the results."""
    if total.shape[1] > _REDUCED_COLS:
        left, right = halves(total)
        run_by_blocks(left, out, args, epilogue, rows, col, mask)
        run_by_blocks(right, out, args, epilogue, rows, col + left.shape[1], mask)
    else:
        place = Place((), rows, col + tl.arange(0, _REDUCED_COLS)[None, :], mask)
        values = _run((total,), args, epilogue, place)
        store_reductions(values, args, place, col)
        store(out, values[0], place)


@triton.jit
def _run(
    accumulators: tl.tuple, args: EpilogueArguments, epilogue: tl.constexpr, place: Place
) -> tl.tuple:
    inputs = ()
    for i in tl.static_range(len(args.inputs)):
        inputs += (load_input(args, i, epilogue, place),)
    values = evaluate(accumulators, inputs, args, epilogue, place)
    store_outputs(values, args, place)
    return values


@triton.jit
def load_input(
    args: EpilogueArguments, i: tl.constexpr, epilogue: tl.constexpr, place: Place
) -> tl.tensor:
    """A broadcast row or column is loaded as a vector, which takes fewer registers than a tile."""
    matrix, rows, cols, mask = place
    if epilogue.forms[i] == "row":
        rows = tl.cast(0, tl.int32)
    if epilogue.forms[i] == "column":
        cols = tl.cast(0, tl.int32)
    pointers = pointers_at(args.inputs[i], matrix, rows, cols)
    return tl.load(pointers, inside(args.inputs[i], rows, cols) & mask)


@triton.jit
def evaluate(
    accumulators: tl.tuple, inputs: tl.tuple, args: EpilogueArguments, epilogue: tl.constexpr,
    place: Place,
) -> tl.tuple:  # fmt: skip
    """The result, and then the values of the outputs and of the reductions."""
    tl.static_assert(len(accumulators) == epilogue.products, "this kernel must refuse a gate")
    values = [x if x.dtype == tl.int32 else widen(x) for x in inputs]
    values += [_number(x, epilogue.dtype) for x in args.scalars]
    values += [tl.where(place.cols < n, place.cols, -1).to(tl.int32) for n in args.columns]
    return epilogue.function(
        *[x.to(epilogue.dtype) for x in accumulators],
        *[values[i] if i >= 0 else None for i in tl.tuple(epilogue.positions)],
        epilogue.activation,
    )


@triton.jit
def store_outputs(values: tl.tuple, args: EpilogueArguments, place: Place) -> None:
    for i in tl.static_range(len(args.outputs)):
        store(args.outputs[i], values[1 + i], place)


@triton.jit
def store_reductions(
    values: tl.tuple, args: EpilogueArguments, place: Place, first_col: tl.tensor
) -> None:
    block = Place(place.matrix, place.rows, first_col // _REDUCED_COLS, place.mask)
    for i in tl.static_range(len(args.reductions)):
        store(args.reductions[i], values[1 + len(args.outputs) + i], block)


@triton.jit
def store(out: Strided, values: tl.tensor, place: Place, adds: tl.constexpr = False) -> None:
    """A launch adds to each element only once, so the sums repeat bit for bit."""
    matrix, rows, cols, mask = place
    rounded = round_to(values, out[0].dtype.element_ty)
    pointers, mask = pointers_at(out, matrix, rows, cols), inside(out, rows, cols) & mask
    if adds:
        tl.atomic_add(pointers, rounded, mask, sem="relaxed")
    else:
        tl.store(pointers, rounded, mask)


@triton.jit
def _number(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True).to(dtype)
