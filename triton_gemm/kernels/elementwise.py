"""One pass of a pointwise function over tensors that broadcast, as an epilogue's backward needs.

Each output is stored whole, or summed to the shape of a row, a column or one element. A program
takes a block of columns and a chunk of rows, a tile at a time, and saves its partial sums. The last
program to arrive adds those up in a fixed order, as in `split_k.py`, so results repeat bit for bit.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from triton_gemm.core.device import Device
from triton_gemm.core.lowering import merge
from triton_gemm.core.operand import LINE_BYTES, SCRATCH, VECTOR_BYTES, TensorSpec, round_up
from triton_gemm.epilogues.description import Epilogue
from triton_gemm.internals.triton_internals import FunctionTable
from triton_gemm.kernels.addressing import Strided, pointers_at, unravel
from triton_gemm.kernels.arithmetic import round_to, widen
from triton_gemm.kernels.launch import (
    COUNTERS,
    Argument,
    Constant,
    Launch,
    Multiple,
    Pointer,
    Scalar,
)
from triton_gemm.kernels.scheduler import uses_pdl, wait_for_previous_kernel

FLOATS = torch.float16, torch.bfloat16, torch.float32  # an input may also be int8

# Rows, columns and warps. A thread makes one 16-byte access to each 16-bit tensor.
TILE = 16, 128, 8
# With one element to an access, each of a thread's rows takes registers for its addresses.
UNALIGNED_TILE = 4, 256, 4
CHUNK_ROWS = 32  # for each program
# With sums, more programs leave the last one more to add up, and fewer leave SMs idle.
SUMMED_CHUNK_ROWS, _SUMMING_PROGRAMS = 128, 9  # the least rows, and the programs for each SM
MOST_CHUNKS = 512
_PARTIALS_IN_FLIGHT = 32  # for each thread


class Output(NamedTuple):
    result: int  # which of the function's results it holds
    shape: tuple[int, ...]  # it is contiguous
    dtype: torch.dtype


@dataclass(frozen=True, eq=False, repr=False)
class _Traits(FunctionTable):
    function: Any
    is_column: tuple[bool, ...]  # of each input: it repeats along a row
    results: tuple[int, ...]  # of each output
    forms: tuple[str, ...]  # of each output, as `form_of` gives them
    block_rows: int
    block_cols: int
    partials: int  # how many are loaded at once


_traits = functools.cache(_Traits)


@triton.jit
def elementwise(
    inputs: tl.tuple,
    scalars: tl.tuple,
    outputs: tl.tuple,
    row_sizes: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    chunk_rows: tl.tensor,
    traits: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """The m rows run over the dimensions `row_sizes`. If there is only one, nothing is divided."""
    block_rows: tl.constexpr = traits.block_rows
    block_cols: tl.constexpr = traits.block_cols
    col_blocks = ((n - 1) // block_cols + 1).to(tl.int32)
    chunk, col_block = tl.program_id(0) // col_blocks, tl.program_id(0) % col_blocks
    top, left = chunk.to(tl.int64) * chunk_rows, col_block.to(tl.int64) * block_cols
    bottom, cols = tl.minimum(top + chunk_rows, m), left + tl.arange(0, block_cols)[None, :]
    numbers = [bits.to(tl.int64).to(tl.float64, bitcast=True).to(tl.float32) for bits in scalars]
    # Threads add up their own elements, and exchange them only after the loop.
    totals = [tl.zeros((block_rows, block_cols), tl.float32) for output in outputs]
    wait_for_previous_kernel(pdl)

    # Loads run a tile ahead. Otherwise ptxas moves each down to its first use, and a thread waits
    # for them one after another.
    rows = top + tl.arange(0, block_rows)[:, None]
    ahead = _load(inputs, row_sizes, rows, cols, bottom, n, traits)
    for _ in range(top, bottom, block_rows):
        values, mask = [widen(x) for x in ahead], (rows < bottom) & (cols < n)
        ahead = _load(inputs, row_sizes, rows + block_rows, cols, bottom, n, traits)
        results = traits.function(*values, *numbers, None)
        updated = ()
        for i in tl.static_range(len(outputs)):
            out, result = outputs[i][0], results[traits.results[i]]
            inside = tl.where(mask, result, 0.0)  # past an edge, it may be NaN
            if traits.forms[i] == "matrix":
                tl.store(out + (rows * n + cols), round_to(result, out.dtype.element_ty), mask)
            elif traits.forms[i] == "column":
                partials = outputs[i][1] + col_block.to(tl.int64) * m
                tl.store(partials + rows, tl.sum(inside, 1, keep_dims=True), rows < bottom)
            updated += (totals[i] + inside,)  # the compiler drops those that are not used
        totals, rows = updated, rows + block_rows

    for i in tl.static_range(len(outputs)):
        if traits.forms[i] == "row":
            partials = outputs[i][1] + chunk.to(tl.int64) * n
            tl.store(partials + cols, tl.sum(totals[i], 0, keep_dims=True), cols < n)
        elif traits.forms[i] == "element":
            tl.store(outputs[i][1] + tl.program_id(0), tl.sum(tl.sum(totals[i], 0), 0))
    for i in tl.static_range(len(outputs)):
        if traits.forms[i] == "row":
            chunks = tl.num_programs(0) // col_blocks
            _add_up(outputs[i], col_block, chunks, n, left, left + 1, block_cols, traits)
        elif traits.forms[i] == "column":
            _add_up(outputs[i], chunk, col_blocks, m, top, bottom, block_rows, traits)
        elif traits.forms[i] == "element":
            _add_up(outputs[i], 0, tl.num_programs(0), 1, 0, 1, 1, traits)


@triton.jit
def _load(
    inputs: tl.tuple,
    row_sizes: tl.tuple,
    rows: tl.tensor,
    cols: tl.tensor,
    bottom: tl.tensor,
    n: tl.tensor,
    traits: tl.constexpr,
) -> tl.tuple:
    index = unravel(rows, row_sizes)
    tiles = ()
    for i in tl.static_range(len(inputs)):
        if traits.is_column[i]:
            pointers = pointers_at(inputs[i], index[:-1], index[-1], tl.cast(0, tl.int32))
            tiles += (tl.load(pointers, rows < bottom),)
        else:
            pointers = pointers_at(inputs[i], index[:-1], index[-1], cols)
            tiles += (tl.load(pointers, (rows < bottom) & (cols < n)),)
    return tiles


@triton.jit
def _add_up(
    output: tl.tuple,
    slot: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    width: tl.constexpr,
    traits: tl.constexpr,
) -> None:
    """The partial sums are a (count, length) matrix, and `count` programs share counter `slot`.

    The last of them adds up each block of `width` columns that begins from `start` to `end`.
    """
    out, partials, counters, first_counter = output
    counter = counters + first_counter + slot
    height: tl.constexpr = traits.partials // width
    tl.debug_barrier()  # one thread counts for all
    if tl.atomic_add(counter, 1, sem="acq_rel") == count - 1:
        tl.store(counter, 0)
        for left in range(start, end, width):
            cols = left + tl.arange(0, width)[None, :]
            total = tl.zeros((1, width), tl.float32)
            for top in range(0, count, height):
                rows = top + tl.arange(0, height)[:, None]
                pointers = partials + (rows.to(tl.int64) * length + cols)
                mask = (rows < count) & (cols < length)
                saved = tl.load(pointers, mask, 0.0, cache_modifier=".cg")
                total += tl.sum(saved, 0, keep_dims=True)
            tl.store(out + cols, round_to(total, out.dtype.element_ty), cols < length)


def form_of(shape: tuple[int, ...], whole: tuple[int, ...]) -> str | None:
    """What `shape` is to the `whole` that it broadcasts to. None if the kernel has no such sum."""
    if shape == whole:
        return "matrix"
    *rows, cols = (1,) * (len(whole) - len(shape)) + shape
    if math.prod(rows) == 1:
        return "row" if cols == whole[-1] else "element"
    if tuple(rows) == whole[:-1]:
        return "matrix" if cols == whole[-1] else "column"
    return None


def names(function: Epilogue, outputs: int) -> tuple[str, ...]:
    """For `runtime.prepare`: the inputs, the outputs after the first, and the scalars."""
    others = (f"output{i}" for i in range(1, outputs))
    return "product", *function.inputs, *others, *function.scalars


def launch(
    function: Epilogue, inputs: Sequence[TensorSpec], outputs: Sequence[Output], device: Device
) -> Launch:
    """The first input stands for the product. It has the whole shape, which must not be empty."""
    whole = inputs[0].shape
    m, n = math.prod(whole[:-1]), whole[-1]
    forms = tuple(form_of(x.shape, whole) for x in outputs)
    # Rows are a whole number of 16-byte accesses, or else nothing is assumed of them. So a binary
    # does not depend on m, nor on where a matrix starts in a stack of them.
    vector = VECTOR_BYTES // 2 if n % (VECTOR_BYTES // 2) == 0 else 1
    block_rows, block_cols, warps = TILE if vector > 1 else UNALIGNED_TILE
    col_blocks = -(-n // block_cols)
    most_chunks = min(MOST_CHUNKS, -(-_SUMMING_PROGRAMS * device.sm_count // col_blocks))
    with_sums = max(SUMMED_CHUNK_ROWS, -(-m // most_chunks))
    chunk_rows = round_up(CHUNK_ROWS if set(forms) == {"matrix"} else with_sums, block_rows)
    chunks = -(-m // chunk_rows)

    tensors = names(function, len(outputs))
    row_sizes, *row_strides = zip(*_row_axes(inputs), strict=True)
    sources = zip(tensors, inputs, row_strides, strict=False)
    # The counters and the partial sums that each form needs.
    room = {"row": (col_blocks, chunks * n), "column": (chunks, col_blocks * m)}
    room["element"] = 1, chunks * col_blocks
    targets: list[Argument] = []
    counters = scratch = 0
    for name, x, form in zip(("out", *tensors[len(inputs) :]), outputs, forms, strict=False):
        target: tuple[Argument, ...] = (Pointer(name, x.dtype, True),)
        if form in room:
            partials = Pointer(SCRATCH, torch.float32, True, scratch)
            target += partials, Pointer(COUNTERS, torch.int32, True), counters
            counters += room[form][0]
            scratch += round_up(4 * room[form][1], LINE_BYTES)
        targets.append(target)

    is_column = tuple(n > 1 and not x.stride(-1) for x in inputs)
    traits = _traits(
        function.function, is_column, tuple(x.result for x in outputs), forms,
        block_rows, block_cols, _PARTIALS_IN_FLIGHT * 32 * warps,
    )  # fmt: skip
    arguments: dict[str, Argument] = {
        "inputs": tuple(_strided(name, x, steps, vector) for name, x, steps in sources),
        "scalars": tuple(map(Scalar, function.scalars)),
        "outputs": tuple(targets),
        "row_sizes": row_sizes,
        "m": m,
        "n": Multiple(n, vector),
        "chunk_rows": chunk_rows,
        "traits": Constant(traits),
    }
    programs = chunks * col_blocks
    return Launch(elementwise, programs, arguments, warps, 1, uses_pdl(device), scratch, counters)


def _row_axes(inputs: Sequence[TensorSpec]) -> list[tuple[int, ...]]:
    """The fewest dimensions that the rows need: each one's size, and then every input's stride."""
    whole = inputs[0].shape
    axes = [(1, *[0] * len(inputs))]
    for dim in range(-2, -len(whole) - 1, -1):
        if whole[dim] > 1:
            axis = whole[dim], *[x.stride(dim) for x in inputs]
            axes[:1] = [merged] if (merged := merge(axis, axes[0])) else [axis, axes[0]]
    return axes


def _strided(name: str, x: TensorSpec, row_strides: tuple[int, ...], vector: int) -> Strided:
    """A bias is loaded as a tile with a row stride of 0. L1 serves it, in the others' layout."""
    if x.stride(-1) <= 1:
        is_wide = x.base_aligned and x.stride(-1) and not any(s % vector for s in row_strides)
        factor = vector if is_wide else 1
        strides = *(Multiple(step, factor) for step in row_strides), Constant(1)
        return Strided(Pointer(name, x.dtype, factor > 1), (), strides)
    steps = (Constant(1) if step == 1 else step for step in row_strides)  # it may be transposed
    return Strided(Pointer(name, x.dtype, False), (), (*steps, x.stride(-1)))
