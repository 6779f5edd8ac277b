"""Splits float32 lines, the rows of a and the columns of b, into planes of 16-bit numbers.

Each line is first scaled by a power of two of its own. Plane 0 is the line rounded to 16 bits,
and each further plane is what the planes before it left over.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_gemm.kernels.addressing import Strided, inside, pointers_to
from triton_gemm.kernels.arithmetic import round_to, widen
from triton_gemm.kernels.scheduler import await_previous_kernel

# The routes that a tile can take, as their numbers of planes. Scratch has room for both kinds.
HALVES, THIRDS, UNSPLIT = tl.constexpr(2), tl.constexpr(3), tl.constexpr(0)
PLANES = HALVES.value + THIRDS.value
INEXACT = tl.constexpr(4)  # a flag beside HALVES: none of the tile's sums is likely to be exact

# The guard sees this many elements of a line, in runs that are spread evenly along K.
SAMPLES, _RUN = tl.constexpr(128), tl.constexpr(8)
FULL_SAMPLE, _SAMPLE_GAIN = tl.constexpr(127), tl.constexpr(64)
_LINES_SAMPLED_AT_ONCE = tl.constexpr(4)  # of those that lie across K; more would take registers

# A line's notes. Between the first two lies, for each route, the root of what undoes its scale.
CEILING = tl.constexpr(0)  # a bound on its thirds
LARGEST_INTEGER = tl.constexpr(3)  # its largest magnitude if it may hold only integers, or 0
SIGN_CLASS = tl.constexpr(4)  # 0 for mixed signs, or one of these two
ONE_SIGNED, ONE_SIGNED_AND_PEAKED = tl.constexpr(1.0), tl.constexpr(2.0)
NONZERO_SAMPLES = tl.constexpr(5)
IS_SHORT = tl.constexpr(6)  # 1 if it may hold only numbers of 16 bits
NOTES = 7

# With a larger element, the guard passes a line only where |a||b| is over 2^24 anyway.
_INTEGER_LIMIT = tl.constexpr(2.0**34)

# What rounding toward zero takes from a float32, on average: half an ulp, which is this share of
# a number whose logarithm is uniform.
MEAN_TRUNCATION = tl.constexpr(2.0**-24 / math.log(4))
# Each operand's thirds make up for half of that, less what the tensor core's two guard bits save.
_ALLOWANCE = tl.constexpr(2.0**-24 / 3)

MOST_SPANS = tl.constexpr(16)
MEASURE = tl.constexpr(1)  # a phase ahead of the two that are named for their routes

_MAGNITUDE, _INFINITY = tl.constexpr(0x7FFF_FFFF), tl.constexpr(0x7F80_0000)
_FRACTION_BITS, _BIAS = tl.constexpr(23), tl.constexpr(127)


class Lines(NamedTuple):
    """An operand and its scratch, as a kernel's argument. The first five have a row a line."""

    source: Any
    planes: Any
    samples: Any
    notes: Any
    extremes: Any  # two for each span
    plane_stride: Any
    batch: Any  # with 1 where the operand is broadcast
    groups: Any  # of lines, in each matrix
    spans: Any  # along K
    steps: Any  # in each span


@triton.jit
def split_planes(
    first: Lines,
    second: Lines,
    needs_thirds: tl.tensor,
    first_jobs: tl.tensor,
    jobs: tl.tensor,
    first_block: tl.constexpr,
    second_block: tl.constexpr,
    phase: tl.constexpr,
    starts_early: tl.constexpr,
) -> None:
    """A job is a group of lines. Those that lie along K go a few at a time, so one program finds
    their scale and reads them again from the cache. Those that lie across K go 64 at a time, to
    fill cache lines, and in spans of K, to fill the GPU; an earlier phase measures each span."""
    await_previous_kernel(starts_early)
    if phase == HALVES:
        tl.store(needs_thirds, 0, tl.program_id(0) == 0)
    if phase == THIRDS:
        jobs *= tl.load(needs_thirds)
    for turn in range(tl.program_id(0), jobs, tl.num_programs(0)):
        job = jobs - 1 - turn if phase == MEASURE else turn  # L2 keeps what the next pass starts on
        if job < first_jobs:
            _split_job(first, job, first_block, phase)
        else:
            _split_job(second, job - first_jobs, second_block, phase)


@triton.jit
def first_plane(route: tl.tensor) -> tl.tensor:
    """Planes 0 and 1 are halves. Planes 2 to 4 are thirds, whose bits are stored as fp16."""
    return (route - HALVES) * HALVES


@triton.jit
def scale_note(route: tl.tensor) -> tl.tensor:
    """Note 1 is for halves, and note 2 for thirds."""
    return route - 1


@triton.jit
def _split_job(x: Lines, job: tl.tensor, block: tl.constexpr, phase: tl.constexpr) -> None:
    block_lines: tl.constexpr = block.lines
    block_k: tl.constexpr = block.depth
    matrix, span = job // x.groups, 0
    first_line = (job - matrix * x.groups) * block_lines
    lines = first_line + tl.arange(0, block_lines)[:, None]
    if block.across:
        matrix, span = matrix // x.spans, matrix % x.spans
    depth = span * x.steps * block_k + tl.arange(0, block_k)[None, :]

    if phase == MEASURE:
        if block.across:
            largest, smallest = _measure(x, matrix, lines, depth, across=True)
            _save(x.extremes, x, matrix, lines, span, largest)
            _save(x.extremes, x, matrix, lines, MOST_SPANS + span, smallest)
    elif phase == HALVES:
        if block.across:
            # The spans share out the lines, so that no program takes much longer than the others.
            count: tl.constexpr = _LINES_SAMPLED_AT_ONCE
            for first in range(span * count, block_lines, x.spans * count):
                some = first_line + first + tl.arange(0, count)[:, None]
                top = tl.max(_measured(x, matrix, some, 0), 1, keep_dims=True)
                bottom = tl.min(_measured(x, matrix, some, MOST_SPANS), 1, keep_dims=True)
                _save_notes(x, matrix, some, top, bottom)
            largest = tl.max(_measured(x, matrix, lines, 0), 1, keep_dims=True)
        else:
            largest, smallest = _measure(x, matrix, lines, depth, across=False)
            _save_notes(x, matrix, lines, largest, smallest)
        _save_planes(x, matrix, lines, depth, _two_to(_power(largest)), HALVES, tl.float16)
    else:
        note = pointers_to(x.notes, x.batch, matrix, lines, 0 * lines + scale_note(THIRDS))
        undo = tl.load(note, lines < x.notes.sizes[0], 1.0).to(tl.int32, bitcast=True)
        root = _two_to(_BIAS - (undo >> _FRACTION_BITS))
        _save_planes(x, matrix, lines, depth, root, THIRDS, tl.bfloat16)


@triton.jit
def _measure(
    x: Lines, matrix: tl.tensor, lines: tl.tensor, depth: tl.tensor, across: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The bits of each line's largest magnitude, NaN the largest of all, and of its least but 0."""
    block_k: tl.constexpr = depth.shape[1]
    # Where lines lie across K, a thread holds every eighth element of its own. So it folds those,
    # and threads meet only at the end.
    kept: tl.constexpr = 8 if across else 1
    largest = tl.zeros((lines.shape[0], kept), tl.int32)
    below_smallest = tl.full(largest.shape, _INFINITY, tl.uint32)
    for step in range(x.steps):
        values = _load(x, matrix, lines, step * block_k + depth, "")
        bits = values.to(tl.int32, bitcast=True).reshape(lines.shape[0], block_k // kept, kept)
        bits &= _MAGNITUDE
        largest = tl.maximum(largest, tl.max(bits, 1))
        below = (bits - 1).to(tl.uint32)  # 0 wraps round to the top
        below_smallest = tl.minimum(below_smallest, tl.min(below, 1))
    smallest = tl.min(below_smallest, 1, keep_dims=True).to(tl.int32) + 1
    return tl.max(largest, 1, keep_dims=True), smallest


@triton.jit
def _measured(x: Lines, matrix: tl.tensor, lines: tl.tensor, first: tl.constexpr) -> tl.tensor:
    spans = first + tl.minimum(tl.arange(0, MOST_SPANS), x.spans - 1)[None, :]
    pointers = pointers_to(x.extremes, x.batch, matrix, lines, spans)
    return tl.load(pointers, inside(x.extremes, lines, spans), 0)


@triton.jit
def _save_planes(
    x: Lines,
    matrix: tl.tensor,
    lines: tl.tensor,
    depth: tl.tensor,
    root: tl.tensor,
    route: tl.constexpr,
    dtype: tl.constexpr,
) -> None:
    for step in range(x.steps):
        here = (x.steps - 1 - step) * depth.shape[1] + depth  # the cache has what was read last
        values = _load(x, matrix, lines, here, "evict_first")
        scaled = values * root * root
        rest = scaled
        pointers = pointers_to(x.planes, x.batch, matrix, lines, here)
        pointers += first_plane(route) * x.plane_stride.to(tl.int64)
        for i in tl.static_range(route):
            if i == THIRDS - 1:
                rest = _with_allowance(rest, scaled, values)
            plane = round_to(rest, dtype)
            tl.store(pointers, plane.to(tl.float16, bitcast=True), inside(x.planes, lines, here))
            rest -= widen(plane)  # exact
            pointers += x.plane_stride


@triton.jit
def _with_allowance(last_plane: tl.tensor, scaled: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Makes an element slightly larger, so that rounding its sums toward zero is unbiased.

    It adds under half an ulp, which that rounding takes off again if the sum has one term.
    Integers and elements of 16 bits or fewer are left alone, since their sums may be exact.
    """
    is_integer = (values == tl.floor(values)) & (tl.abs(values) < 2.0**24)
    return tl.where(
        (last_plane == 0) | is_integer, last_plane, tl.fma(scaled, _ALLOWANCE, last_plane)
    )


@triton.jit
def _power(largest: tl.tensor) -> tl.tensor:
    """Halves are scaled by 4^power, which puts their largest in [2^13, 2^15), under fp16's limit.

    That scale can pass float32's range, so it is applied as two factors.
    """
    return (_BIAS + 14 - (largest >> _FRACTION_BITS)) >> 1


@triton.jit
def _save_notes(
    x: Lines, matrix: tl.tensor, lines: tl.tensor, largest: tl.tensor, smallest: tl.tensor
) -> None:
    power = _power(largest)
    _save_samples(x, matrix, lines, _two_to(power), largest)
    # bf16 has float32's range, so thirds are only scaled up, to lift last bits out of underflow.
    lift = tl.maximum(power + 8, 0)  # the largest is then 2^29 or more, and under 2^31 if lifted
    last_bit = tl.maximum(smallest >> _FRACTION_BITS, 1) - _FRACTION_BITS + 2 * lift
    is_exact = (last_bit > 0) & (largest < _INFINITY)
    ceiling = tl.maximum(largest.to(tl.float32, bitcast=True), 2.0**31)
    _save(x.notes, x, matrix, lines, CEILING, tl.where(is_exact, ceiling, float("inf")))
    _save(x.notes, x, matrix, lines, scale_note(HALVES), _two_to(-power))
    _save(x.notes, x, matrix, lines, scale_note(THIRDS), _two_to(-lift))
    is_short = ((largest | smallest) & 255 == 0) & (largest != 0)
    _save(x.notes, x, matrix, lines, IS_SHORT, is_short.to(tl.float32))


@triton.jit
def _save_samples(
    x: Lines, matrix: tl.tensor, lines: tl.tensor, root: tl.tensor, largest: tl.tensor
) -> None:
    """Magnitudes as int8, rounded down. One of 1/64 of the line's largest, or more, is full.

    It also saves the notes that the samples give.
    """
    sample = tl.arange(0, SAMPLES)[None, :]
    spacing = tl.maximum(x.source.sizes[1] // (SAMPLES // _RUN), _RUN)
    values = _load(x, matrix, lines, sample // _RUN * spacing + sample % _RUN, "")
    top = largest.to(tl.float32, bitcast=True)
    gain = tl.div_rn(1.0 * FULL_SAMPLE * _SAMPLE_GAIN, top * root * root)
    levels = tl.abs(values) * root * root * gain
    # A line of zeros loses nothing, and one that is not finite must be refused.
    levels = tl.where(largest == 0, FULL_SAMPLE, tl.where(largest < _INFINITY, levels, 0))
    pointers = pointers_to(x.samples, x.batch, matrix, lines, sample)
    tl.store(
        pointers, tl.minimum(levels, FULL_SAMPLE).to(tl.int8), inside(x.samples, lines, sample)
    )

    # Four counts in the bytes of one number, so that one reduction gives them all.
    counts = _in_byte(0, values > 0) | _in_byte(1, values < 0)
    counts |= _in_byte(2, levels >= FULL_SAMPLE) | _in_byte(3, values != tl.floor(values))
    counts = tl.sum(counts, 1, keep_dims=True)
    positive, negative, full, fractions = (
        counts & 255, counts >> 8 & 255, counts >> 16 & 255, counts >> 24,
    )  # fmt: skip
    is_integer = (fractions == 0) & (top == tl.floor(top)) & (top < _INTEGER_LIMIT)
    _save(x.notes, x, matrix, lines, LARGEST_INTEGER, tl.where(is_integer, top, 0.0))
    is_one_signed = tl.maximum(positive, negative) > 3 * tl.minimum(positive, negative)
    sign_class = tl.where(full < SAMPLES // 4, ONE_SIGNED_AND_PEAKED, ONE_SIGNED)
    _save(x.notes, x, matrix, lines, SIGN_CLASS, tl.where(is_one_signed, sign_class, 0.0))
    _save(x.notes, x, matrix, lines, NONZERO_SAMPLES, (positive + negative).to(tl.float32))


@triton.jit
def _in_byte(byte: tl.constexpr, flags: tl.tensor) -> tl.tensor:
    return flags.to(tl.uint32) << 8 * byte


@triton.jit
def _save(
    table: Strided,
    x: Lines,
    matrix: tl.tensor,
    lines: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
) -> None:
    pointers = pointers_to(table, x.batch, matrix, lines, 0 * lines + column)
    tl.store(pointers, values, lines < table.sizes[0])


@triton.jit
def _load(
    x: Lines, matrix: tl.tensor, lines: tl.tensor, depth: tl.tensor, eviction: tl.constexpr
) -> tl.tensor:
    pointers = pointers_to(x.source, x.batch, matrix, lines, depth)
    return tl.load(pointers, inside(x.source, lines, depth), 0.0, eviction_policy=eviction)


@triton.jit
def _two_to(power: tl.tensor) -> tl.tensor:
    return ((power + _BIAS) << _FRACTION_BITS).to(tl.float32, bitcast=True)
