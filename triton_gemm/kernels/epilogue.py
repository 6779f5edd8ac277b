"""Runs an `Epilogue` on a tile: loads its inputs, calls its function and stores its outputs."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_gemm.core.problem import Problem
from triton_gemm.epilogues.description import Epilogue
from triton_gemm.internals.triton_internals import FunctionTable
from triton_gemm.kernels.addressing import Strided, inside, pointers_at, strided
from triton_gemm.kernels.arithmetic import as_triton, round_to, widen
from triton_gemm.kernels.launch import Argument, Constant, Scalar


class EpilogueArguments(NamedTuple):
    """The run-time values of an `Epilogue`'s inputs, scalars and outputs, each as a tuple."""

    inputs: Any
    scalars: Any
    outputs: Any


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
    # For each parameter of `function` after the products: its index in inputs + scalars, or -1.
    positions: tuple[int, ...]
    dtype: tl.dtype  # in which it computes


def epilogue_arguments(problem: Problem) -> dict[str, Argument]:
    """A kernel's `epilogue_args` and `epilogue`."""
    epilogue, forms = problem.epilogue, tuple(x.form for x in problem.inputs)
    inputs, outputs = (tuple(map(strided, x)) for x in (problem.inputs, problem.outputs))
    return {
        "epilogue_args": EpilogueArguments(inputs, tuple(map(Scalar, epilogue.scalars)), outputs),
        "epilogue": Constant(_traits(epilogue, forms, problem.out.dtype)),
    }


@functools.cache
def _traits(epilogue: Epilogue, forms: tuple[str, ...], out: torch.dtype) -> EpilogueTraits:
    products, given = 1 + len(epilogue.weights), epilogue.inputs + epilogue.scalars
    parameters = epilogue.function.arg_names[products:-1]
    positions = tuple(given.index(name) if name in given else -1 for name in parameters)
    dtype = as_triton(out if out in (torch.float64, torch.int32) else torch.float32)
    activation = epilogue.activation.function
    return EpilogueTraits(epilogue.function, activation, products, forms, positions, dtype)


@triton.jit
def run_epilogue(
    accumulators: tl.tuple, args: EpilogueArguments, epilogue: tl.constexpr, place: Place
) -> tl.tensor:
    """Returns the results, not yet rounded. There is an accumulator for each product."""
    inputs = ()
    for i in tl.static_range(len(args.inputs)):
        inputs += (load_input(args, i, epilogue, place),)
    values = evaluate(accumulators, inputs, args, epilogue)
    store_outputs(values, args, place)
    return values[0]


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
    tl.static_assert(len(accumulators) == epilogue.products, "this kernel must refuse a gate")
    values = [widen(x) for x in inputs] + [_number(x, epilogue.dtype) for x in args.scalars]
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
