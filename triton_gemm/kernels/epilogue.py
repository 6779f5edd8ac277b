"""Runs an `Epilogue` on a tile: loads its inputs, calls its function and stores its outputs."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_gemm.core.problem import Problem
from triton_gemm.epilogues.description import OF_A_BLOCK, REDUCED_COLS, Epilogue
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
    edge: Any  # N, if it ends within one of the blocks that the function runs on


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
    is_by_blocks: bool
    adds_to_out: bool


def epilogue_arguments(problem: Problem) -> dict[str, Argument]:
    """A kernel's `epilogue_args` and `epilogue`."""
    epilogue, forms = problem.epilogue, tuple(x.form for x in problem.inputs)
    inputs, outputs = (tuple(map(strided, x)) for x in (problem.inputs, problem.outputs))
    scalars = tuple(map(Scalar, epilogue.scalars))
    edge = (problem.n,) * (epilogue.is_by_blocks and problem.n % REDUCED_COLS > 0)
    reductions = tuple(strided(x, wide=False) for x in problem.reductions)
    return {
        "epilogue_args": EpilogueArguments(inputs, scalars, outputs, reductions, edge),
        "epilogue": Constant(_traits(epilogue, forms, problem.out.dtype)),
    }


@functools.cache
def _traits(epilogue: Epilogue, forms: tuple[str, ...], out: torch.dtype) -> EpilogueTraits:
    products, given = 1 + len(epilogue.weights), (*epilogue.inputs, *epilogue.scalars, *OF_A_BLOCK)
    parameters = epilogue.function.arg_names[products:-1]
    positions = tuple(given.index(name) if name in given else -1 for name in parameters)
    dtype = as_triton(out if out in (torch.float64, torch.int32) else torch.float32)
    functions = epilogue.function, epilogue.activation.function
    flags = epilogue.is_by_blocks, epilogue.adds_to_out
    return EpilogueTraits(*functions, products, forms, positions, dtype, *flags)


@triton.jit
def run_epilogue(
    accumulators: tl.tuple, args: EpilogueArguments, epilogue: tl.constexpr, place: Place
) -> tl.tensor:
    """Returns the results, not yet rounded. There is an accumulator for each product."""
    values = evaluate(accumulators, _load_inputs(args, epilogue, place), args, epilogue)
    store_outputs(values, args, place)
    return values[0]


@triton.jit
def store_twice(
    accumulators: tl.tuple, out: Strided, args: EpilogueArguments, epilogue: tl.constexpr,
    place: Place, crosses_the_diagonal: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of a symmetric product, and then its mirror image, which has other inputs."""
    for is_mirrored in tl.static_range(2):
        target = in_triangle(place, is_mirrored, crosses_the_diagonal)
        store(out, run_epilogue(accumulators, args, epilogue, target), target)


@triton.jit
def in_triangle(place: Place, is_mirrored: tl.constexpr, is_masked: tl.constexpr) -> Place:
    """Where a symmetric tile goes: on or below the diagonal, or mirrored and above it."""
    matrix, rows, cols, mask = place
    if is_masked:
        mask = mask & (rows >= cols + is_mirrored)
    return Place(matrix, cols, rows, mask) if is_mirrored else Place(matrix, rows, cols, mask)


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
        inputs = _load_inputs(args, epilogue, place)
        store(out, evaluate_block((total,), inputs, args, epilogue, place, col), place)


@triton.jit
def evaluate_block(
    accumulators: tl.tuple, inputs: tl.tuple, args: EpilogueArguments, epilogue: tl.constexpr,
    place: Place, first_col: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Returns the results, and stores the outputs and the reductions."""
    is_inside = place.cols < args.edge[0] if len(args.edge) > 0 else tl.cast(True, tl.int1)
    given = _widened(inputs, args, epilogue) + [place.cols.to(tl.int32), is_inside]  # noqa: RUF005
    values = _call(accumulators, given, epilogue)
    store_outputs(values, args, place)
    # A maximum over one column drops that dimension, whose layout would repeat each store.
    reduced = Place((), tl.max(place.rows, 1), first_col // _REDUCED_COLS, place.mask)
    for i in tl.static_range(len(args.reductions)):
        store(args.reductions[i], tl.max(values[1 + len(args.outputs) + i], 1), reduced)
    return values[0]


@triton.jit
def _load_inputs(args: EpilogueArguments, epilogue: tl.constexpr, place: Place) -> tl.tuple:
    inputs = ()
    for i in tl.static_range(len(args.inputs)):
        inputs += (load_input(args, i, epilogue, place),)
    return inputs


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
    accumulators: tl.tuple, inputs: tl.tuple, args: EpilogueArguments, epilogue: tl.constexpr
) -> tl.tuple:
    """The result, and then the values of the outputs."""
    return _call(accumulators, _widened(inputs, args, epilogue), epilogue)


@triton.jit
def _widened(inputs: tl.tuple, args: EpilogueArguments, epilogue: tl.constexpr) -> tl.tuple:
    """The inputs and the scalars. Indices stay integers."""
    values = [x if x.dtype == tl.int32 else widen(x) for x in inputs]
    return values + [_number(x, epilogue.dtype) for x in args.scalars]


@triton.jit
def _call(accumulators: tl.tuple, values: tl.tuple, epilogue: tl.constexpr) -> tl.tuple:
    tl.static_assert(len(accumulators) == epilogue.products, "this kernel must refuse a gate")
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
def store(out: Strided, values: tl.tensor, place: Place) -> None:
    matrix, rows, cols, mask = place
    rounded = round_to(values, out[0].dtype.element_ty)
    tl.store(pointers_at(out, matrix, rows, cols), rounded, inside(out, rows, cols) & mask)


@triton.jit
def _number(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True).to(dtype)
