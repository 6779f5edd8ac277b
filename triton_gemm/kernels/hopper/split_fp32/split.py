"""Splits a float32 operand into 16-bit parts: two in fp16 for fp16x3, or three in bf16 for bf16x6.

An operand is seen with K along its columns, so b is transposed. Each row is first scaled by a power
of two of its own. Part 0 is the row rounded to 16 bits, and each further part is what the parts
before it left over.

An infinity or a NaN goes into the last part, which meets only the other operand's first. A first
part has its element's sign, and is zero only if that is. So tensor cores make the infinities and
NaNs that float32 would, at full speed.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from triton_gemm.kernels import embedding
from triton_gemm.kernels.addressing import Strided, inside, pointers_to
from triton_gemm.kernels.arithmetic import round_to, widen
from triton_gemm.kernels.scheduler import wait_for_previous_kernel

# The routes that a tile can take, as their numbers of parts. Scratch has room for both kinds.
FP16X3, BF16X6, UNSPLIT = tl.constexpr(2), tl.constexpr(3), tl.constexpr(0)
PARTS = FP16X3.value + BF16X6.value
INEXACT = tl.constexpr(4)  # a flag beside FP16X3: none of the tile's sums is likely to be exact

# The guard sees this many elements of a row, in runs that are spread evenly along K.
SAMPLES, _RUN = tl.constexpr(128), tl.constexpr(8)
FULL_SAMPLE, _SAMPLE_GAIN = tl.constexpr(127), tl.constexpr(64)
_ROWS_SAMPLED_AT_ONCE = tl.constexpr(4)  # of M-major ones; more would take registers

# The columns of a row's statistics. For 1 and 2, see `scale_column`.
CEILING = tl.constexpr(0)  # a bound on its bf16 parts
# Its largest magnitude if it may hold only integers. If not, `_SHORT` if it may hold only numbers
# of 16 bits, or else 0.
LARGEST_INTEGER, _SHORT = tl.constexpr(3), tl.constexpr(2.0**-20)
# 1 if it has mostly one sign, or 2 if a few samples dominate too; plus `SPARSE` if few are nonzero.
DRIFT_RISK, SPARSE, _FEW_NONZERO = tl.constexpr(4), tl.constexpr(3), tl.constexpr(16)
NONZERO_SAMPLES, FULL_SAMPLES = tl.constexpr(5), tl.constexpr(6)
STATISTICS = 7

# With a larger element, the guard passes a row only where |a||b| is over 2^24 anyway.
_INTEGER_LIMIT = tl.constexpr(2.0**34)

# What rounding toward zero takes from a float32, on average: half an ulp, which is this share of
# a number whose logarithm is uniform.
MEAN_TRUNCATION = tl.constexpr(2.0**-24 / math.log(4))
# In bf16x6 each operand makes up for half of that, less what the tensor core's guard bits save.
_CORRECTION = tl.constexpr(2.0**-24 / 3)

MEASURE = tl.constexpr(1)  # the first `phase`; the other two are FP16X3 and BF16X6

_MAGNITUDE, _INFINITY = tl.constexpr(0x7FFF_FFFF), tl.constexpr(0x7F80_0000)
_FRACTION_BITS, _BIAS = tl.constexpr(23), tl.constexpr(127)


class Rows(NamedTuple):
    """An operand and its scratch, as a kernel's argument. The first five share its rows."""

    source: Any
    parts: Any
    samples: Any
    statistics: Any
    extremes: Any  # each span's largest and smallest magnitude
    part_stride: Any
    batch: Any  # with 1 where the operand is broadcast
    groups: Any  # of rows, in each matrix
    spans: Any  # along K
    steps: Any  # in each span


@triton.jit
def split_operands(
    first: Rows,
    second: Rows,
    counts: tl.tensor,
    first_units: tl.tensor,
    units: tl.tensor,
    first_block: tl.constexpr,
    second_block: tl.constexpr,
    phase: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """The phases that every product has. The second also clears the guard's `Verdicts.counts`."""
    wait_for_previous_kernel(pdl)
    if phase == FP16X3:
        tl.store(counts + tl.arange(0, 2), 0, tl.program_id(0) == 0)
    split_units(first, second, first_units, units, first_block, second_block, phase)


@triton.jit
def split_units(
    first: Rows, second: Rows, first_units: tl.tensor, units: tl.tensor,
    first_block: tl.constexpr, second_block: tl.constexpr, phase: tl.constexpr,
) -> None:  # fmt: skip
    """A work unit is a group of rows.

    K-major rows go a few at a time, so one program finds their scale and reads them again from the
    cache. M-major rows go 64 at a time, to fill cache lines, and in spans of K, to fill the GPU; an
    earlier phase measures each span.
    """
    for number in range(tl.program_id(0), units, tl.num_programs(0)):
        # The first pass over an operand goes backward, since L2 has the end of what the kernel
        # before wrote. L2 is then left with what the next pass starts on.
        unit = units - 1 - number if phase == MEASURE else number
        if unit < first_units:
            own = unit if first_block.m_major else first_units - 1 - unit
            _split_unit(first, own, first_block, phase)
        else:
            own = unit - first_units if second_block.m_major else units - 1 - unit
            _split_unit(second, own, second_block, phase)


@triton.jit
def first_part(route: tl.tensor) -> tl.tensor:
    """Parts 0 and 1 are fp16x3's. Parts 2 to 4 are bf16x6's, whose bits are stored as fp16."""
    return (route - FP16X3) * FP16X3


@triton.jit
def scale_column(route: tl.tensor) -> tl.tensor:
    """Where the statistics hold the square root of the factor that undoes the route's scale."""
    return route - 1


@triton.jit
def _split_unit(x: Rows, unit: tl.tensor, block: tl.constexpr, phase: tl.constexpr) -> None:
    block_rows: tl.constexpr = block.rows
    block_k: tl.constexpr = block.depth
    matrix, span = unit // x.groups, 0
    first_row = (unit - matrix * x.groups) * block_rows
    rows = first_row + tl.arange(0, block_rows)[:, None]
    if block.m_major:
        matrix, span = matrix // x.spans, matrix % x.spans
    depth = span * x.steps * block_k + tl.arange(0, block_k)[None, :]

    if phase == MEASURE:
        if block.m_major:
            largest, smallest = _measure(x, matrix, rows, depth, block.period)
            _save(x.extremes, x, matrix, rows, span, largest)
            _save(x.extremes, x, matrix, rows, block.spans + span, smallest)
    elif phase == FP16X3:
        if block.m_major:
            # The spans share out the rows, so that no program takes much longer than the others.
            count: tl.constexpr = _ROWS_SAMPLED_AT_ONCE
            for first in range(span * count, block_rows, x.spans * count):
                some = first_row + first + tl.arange(0, count)[:, None]
                top = tl.max(_measured(x, matrix, some, 0, block), 1, keep_dims=True)
                bottom = tl.min(_measured(x, matrix, some, block.spans, block), 1, keep_dims=True)
                _save_statistics(x, matrix, some, top, bottom)
            largest = tl.max(_measured(x, matrix, rows, 0, block), 1, keep_dims=True)
        else:
            largest, smallest = _measure(x, matrix, rows, depth, block.period)
            _save_statistics(x, matrix, rows, largest, smallest)
        _save_parts(x, matrix, rows, depth, _two_to(_power(largest)), FP16X3, tl.float16)
    else:
        column = pointers_to(x.statistics, x.batch, matrix, rows, 0 * rows + scale_column(BF16X6))
        undo = tl.load(column, rows < x.statistics.sizes[0], 1.0).to(tl.int32, bitcast=True)
        root = _two_to(_BIAS - (undo >> _FRACTION_BITS))
        _save_parts(x, matrix, rows, depth, root, BF16X6, tl.bfloat16)


@triton.jit
def _measure(
    x: Rows, matrix: tl.tensor, rows: tl.tensor, depth: tl.tensor, period: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest and smallest nonzero magnitude, as bits. NaN counts as the largest.

    The loop combines only elements that are `period` apart. If one thread holds those, the
    reduction across threads is done once, at the end.
    """
    block_k: tl.constexpr = depth.shape[1]
    largest = tl.zeros((rows.shape[0], period), tl.int32)
    below_smallest = tl.full(largest.shape, _INFINITY, tl.uint32)
    for step in range(x.steps):
        values = _load(x, matrix, rows, step * block_k + depth, "")
        bits = values.to(tl.int32, bitcast=True).reshape(rows.shape[0], block_k // period, period)
        bits &= _MAGNITUDE
        largest = tl.maximum(largest, tl.max(bits, 1))
        below = (bits - 1).to(tl.uint32)  # 0 wraps round to the top
        below_smallest = tl.minimum(below_smallest, tl.min(below, 1))
    smallest = tl.min(below_smallest, 1, keep_dims=True).to(tl.int32) + 1
    return tl.max(largest, 1, keep_dims=True), smallest


@triton.jit
def _measured(
    x: Rows, matrix: tl.tensor, rows: tl.tensor, first: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    count: tl.constexpr = block.spans
    spans = first + tl.minimum(tl.arange(0, count), x.spans - 1)[None, :]
    pointers = pointers_to(x.extremes, x.batch, matrix, rows, spans)
    return tl.load(pointers, inside(x.extremes, rows, spans), 0)


@triton.jit
def _save_parts(
    x: Rows,
    matrix: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    root: tl.tensor,
    route: tl.constexpr,
    dtype: tl.constexpr,
) -> None:
    for step in range(x.steps):
        here = (x.steps - 1 - step) * depth.shape[1] + depth  # the cache has what was read last
        values = _load(x, matrix, rows, here, "evict_first")
        scaled = values * root * root
        rest = scaled
        pointers = pointers_to(x.parts, x.batch, matrix, rows, here)
        pointers += first_part(route) * x.part_stride.to(tl.int64)
        for i in tl.static_range(route):
            if i == BF16X6 - 1:
                rest = _with_correction(rest, scaled, values)
            part = rest if i == route - 1 else tl.where(tl.abs(rest) < float("inf"), rest, 0.0)
            part = round_to(_with_sign_of(values, part, dtype) if i == 0 else part, dtype)
            tl.store(pointers, part.to(tl.float16, bitcast=True), inside(x.parts, rows, here))
            rest -= widen(part)  # exact
            pointers += x.part_stride


@triton.jit
def _with_sign_of(values: tl.tensor, part: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Times an infinity, an element that underflowed to zero would make a NaN."""
    least: tl.constexpr = 2.0**-24 if dtype == tl.float16 else 2.0**-126
    size = tl.maximum(tl.abs(part), tl.where(values == 0, 0.0, least)).to(tl.int32, bitcast=True)
    return (size | values.to(tl.int32, bitcast=True) & ~_MAGNITUDE).to(tl.float32, bitcast=True)


@triton.jit
def _with_correction(last_part: tl.tensor, scaled: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Bias correction: an element grows slightly, to offset rounding its sums toward zero.

    It adds under half an ulp, which that rounding takes off again if the sum has one term.
    Integers and elements of 16 bits or fewer are left alone, since their sums may be exact.
    """
    is_integer = (values == tl.floor(values)) & (tl.abs(values) < 2.0**24)
    may_be_exact = (last_part == 0) | is_integer
    return tl.where(may_be_exact, last_part, tl.fma(scaled, _CORRECTION, last_part))


@triton.jit
def _power(largest: tl.tensor) -> tl.tensor:
    """fp16x3 scales a row by 4^power, which puts its largest in [2^13, 2^15), under fp16's limit.

    That scale can pass float32's range, so it is applied as two factors.
    """
    return (_BIAS + 14 - (largest >> _FRACTION_BITS)) >> 1


@triton.jit
def _save_statistics(
    x: Rows, matrix: tl.tensor, rows: tl.tensor, largest: tl.tensor, smallest: tl.tensor
) -> None:
    power = _power(largest)
    integer = _save_samples(x, matrix, rows, _two_to(power), largest)
    # bf16 has float32's range, so bf16x6 only scales up, to lift last bits out of underflow.
    # If a row is not finite, then neither are its results, and only its elements' signs matter.
    is_finite = largest < _INFINITY
    lift = power + 8  # the largest is then 2^29 or more, and under 2^31
    lift = tl.where(is_finite, tl.maximum(lift, 0), lift)
    last_bit = tl.maximum(smallest >> _FRACTION_BITS, 1) - _FRACTION_BITS + 2 * lift
    ceiling = tl.maximum(largest.to(tl.float32, bitcast=True), 2.0**31)
    ceiling = tl.where(is_finite, tl.where(last_bit > 0, ceiling, float("inf")), 2.0**31)
    _save(x.statistics, x, matrix, rows, CEILING, ceiling)
    _save(x.statistics, x, matrix, rows, scale_column(FP16X3), _two_to(-power))
    _save(x.statistics, x, matrix, rows, scale_column(BF16X6), _two_to(-lift))
    short = tl.where(((largest | smallest) & 255 == 0) & (largest != 0) & is_finite, _SHORT, 0.0)
    _save(x.statistics, x, matrix, rows, LARGEST_INTEGER, tl.maximum(integer, short))


@triton.jit
def _save_samples(
    x: Rows, matrix: tl.tensor, rows: tl.tensor, root: tl.tensor, largest: tl.tensor
) -> tl.tensor:
    """Sampled magnitudes as int8, rounded down. They saturate at 1/64 of the row's largest.

    It saves the statistics that they give, and returns the largest if the row may be all integers.
    """
    sample = tl.arange(0, SAMPLES)[None, :]
    spacing = tl.maximum(x.source.sizes[1] // (SAMPLES // _RUN) & -2, _RUN)  # pairs stay whole
    values = _load(x, matrix, rows, sample // _RUN * spacing + sample % _RUN, "")
    top = largest.to(tl.float32, bitcast=True)
    gain = tl.div_rn(1.0 * FULL_SAMPLE * _SAMPLE_GAIN, top * root * root)
    levels = tl.abs(values) * root * root * gain
    # A row of zeros loses nothing. Nor does one that is not finite, which counts as ordinary.
    levels = tl.where((largest > 0) & (largest < _INFINITY), levels, FULL_SAMPLE)
    values = tl.where(largest < _INFINITY, values, sample % 2 - 0.5)
    pointers = pointers_to(x.samples, x.batch, matrix, rows, sample)
    tl.store(pointers, tl.minimum(levels, FULL_SAMPLE).to(tl.int8), inside(x.samples, rows, sample))

    # Four counts in the bytes of one number, so that one reduction gives them all.
    counts = _in_byte(0, values > 0) | _in_byte(1, values < 0)
    counts |= _in_byte(2, levels >= FULL_SAMPLE) | _in_byte(3, values != tl.floor(values))
    counts = tl.sum(counts, 1, keep_dims=True)
    positive, negative, full, fractions = (
        counts & 255, counts >> 8 & 255, counts >> 16 & 255, counts >> 24,
    )  # fmt: skip
    nonzero = positive + negative
    is_one_signed = tl.maximum(positive, negative) > 3 * tl.minimum(positive, negative)
    risk = tl.where(is_one_signed, tl.where(full < SAMPLES // 4, 2, 1), 0)
    risk += tl.where((nonzero > 0) & (nonzero < _FEW_NONZERO), SPARSE, 0)
    _save(x.statistics, x, matrix, rows, DRIFT_RISK, risk.to(tl.float32))
    _save(x.statistics, x, matrix, rows, NONZERO_SAMPLES, nonzero.to(tl.float32))
    _save(x.statistics, x, matrix, rows, FULL_SAMPLES, full.to(tl.float32))
    return tl.where((fractions == 0) & (top == tl.floor(top)) & (top < _INTEGER_LIMIT), top, 0.0)


@triton.jit
def _in_byte(byte: tl.constexpr, flags: tl.tensor) -> tl.tensor:
    return flags.to(tl.uint32) << 8 * byte


@triton.jit
def _save(
    table: Strided,
    x: Rows,
    matrix: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
) -> None:
    pointers = pointers_to(table, x.batch, matrix, rows, 0 * rows + column)
    tl.store(pointers, values, rows < table.sizes[0])


@triton.jit
def _load(
    x: Rows, matrix: tl.tensor, rows: tl.tensor, depth: tl.tensor, eviction: tl.constexpr
) -> tl.tensor:
    return embedding.load(x.source, x.batch, matrix, rows, depth, eviction)


@triton.jit
def _two_to(power: tl.tensor) -> tl.tensor:
    return ((power + _BIAS) << _FRACTION_BITS).to(tl.float32, bitcast=True)
