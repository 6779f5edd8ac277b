"""The main loop for float32 operands that were split into 16-bit parts (docs/internals/float32.md).

A route has 2 parts (fp16x3) or 3 (bf16x6). A step takes a stage for each, with one of a and of b.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from triton_gemm.kernels.hopper.gluon import blocks
from triton_gemm.kernels.hopper.gluon.arguments import Operands, Source, SplitOperands, Tile, Work
from triton_gemm.kernels.hopper.gluon.blocks import compute_now, zero_accumulators
from triton_gemm.kernels.hopper.gluon.pipeline import (
    Pipeline,
    a_block,
    fill,
    release,
    wait_until_empty,
    wait_until_full,
)
from triton_gemm.kernels.hopper.split_fp32.split import (
    BF16X6,
    FP16X3,
    INEXACT,
    MEAN_TRUNCATION,
    first_part,
    scale_column,
)
from triton_gemm.kernels.scheduler import wait_for_previous_kernel

_RUN_STEPS = gl.constexpr(8)


@gluon.jit
def stages_per_step(args: SplitOperands, work: Work) -> gl.tensor:
    """The number of parts in the tile's route, or 0 if an earlier launch computed the tile."""
    wait_for_previous_kernel(True)
    return gl.load(args.routes + work.tile) % INEXACT


@gluon.jit
def load(
    pipeline: Pipeline, position: gl.tensor, operands: Operands, source: Source,
    stages: gl.tensor, args: SplitOperands, traits: gl.constexpr,
) -> None:  # fmt: skip
    """a's parts come in reverse order. The part is the first batch index of a descriptor."""
    for i in range(stages):
        stage = wait_until_empty(pipeline, position + i, traits)
        of_a = (first_part(stages) + stages - 1 - i,) + source.matrix  # noqa: RUF005
        of_b = (first_part(stages) + i,) + source.matrix  # noqa: RUF005
        fill(pipeline, stage, operands, source, (of_a, of_b), traits)


@gluon.jit
def multiply(
    pipeline: Pipeline, position: gl.tensor, work: Work,
    args: SplitOperands, traits: gl.constexpr, consumer: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    route, steps = gl.load(args.routes + work.tile), work.last_step - work.first_step
    if route != BF16X6:
        totals, run = _sum_parts(pipeline, position, steps, FP16X3, traits, consumer)
    else:
        totals, run = _sum_parts(pipeline, position, steps, BF16X6, traits, consumer)

    # Each partial sum was rounded toward zero. Their mean loss is under an ulp of the total, so
    # adding it back counts only if it joins the remainder before the last rounding. bf16x6 has its
    # bias correction in its parts.
    totals, remainder = _two_sum(totals, run)
    # A total has no remainder if it is exact, but also if its last terms were zeros. Then its four
    # lowest bits stand in for one, as a dither of -1/2 to 1/2 ulp.
    middle = (totals.to(gl.int32, bitcast=True) & -16 | 8).to(gl.float32, bitcast=True)
    is_rounded = remainder != 0
    remainder = gl.where(is_rounded, remainder, (totals - middle) * 0.0625)
    correction = gl.where(route != BF16X6, gl.fma(totals, MEAN_TRUNCATION, remainder), remainder)
    return (totals + gl.where(is_rounded | (route >= INEXACT), correction, 0.0),)


@gluon.jit
def _two_sum(large: gl.tensor, small: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The rounded sum, and what the rounding left out (Dekker's Fast2Sum).

    If the sum is infinite, that would be a NaN, and spoil it. A maximum gives its other operand.
    """
    total = large + small
    return total, gl.maximum(small - (total - large), -(2.0**126))


@gluon.jit
def unscale(
    accumulators: gl.tuple, prefetched: gl.tuple, args: SplitOperands,
    tile: Tile, route: gl.tensor, traits: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Undo the scales of the rows and columns, in two exact steps that stay within range."""
    (totals,) = accumulators
    rows = tile.row + gl.arange(0, totals.shape[0], gl.SliceLayout(1, totals.type.layout))
    cols = tile.col + gl.arange(0, totals.shape[1], gl.SliceLayout(0, totals.type.layout))
    a_roots = _roots(args.a_statistics, route, tile.matrix, rows)
    root = a_roots[:, None] * _roots(args.b_statistics, route, tile.matrix, cols)[None, :]
    return (totals * root * root,)


@gluon.jit
def _roots(statistics: gl.tuple, route: gl.tensor, matrix: gl.tuple, rows: gl.tensor) -> gl.tensor:
    pointer, sizes, strides = statistics
    for dim in gl.static_range(len(matrix)):
        pointer += matrix[dim] * strides[dim]
    return gl.load(pointer + scale_column(route) * strides[len(matrix) + 1] + rows, rows < sizes[0])


@gluon.jit
def _sum_parts(
    pipeline: Pipeline, position: gl.tensor, steps: gl.tensor,
    count: gl.constexpr, traits: gl.constexpr, consumer: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """Returns the total and the last run.

    A wgmma drops what lies far below its largest addend, and its accumulator counts as one. So
    a partial sum covers only one wgmma's depth. CUDA cores add partial sums up in runs, and runs
    with Kahan's compensation, while the other consumer keeps the tensor cores busy. That leaves
    no time for barriers, so we handle those while our own wgmmas run.
    """
    gl.static_assert(traits.stages >= 2 * count, "a consumer holds two steps at once")
    depth: gl.constexpr = traits.mma.depth
    totals, run = zero_accumulators(traits)[0], zero_accumulators(traits)[0]
    stages = _wait_for_step(pipeline, position, count, traits)
    gl.assume(steps > 0)
    for step in range(steps):
        here, is_last = position + step * count, step == steps - 1
        a, b = _parts_in(pipeline, stages, traits, consumer)
        # A run ends one partial sum early, so that the tile's last addition leaves a remainder of
        # many bits. K goes backward, so that this partial sum is never all past its end.
        for k in gl.static_range(traits.block_k - depth, -1, -depth):
            if k == 0 and (step % _RUN_STEPS == _RUN_STEPS - 1) | is_last:
                totals, run = _two_sum(totals, compute_now(run))  # or it would leave the branch
            partial = _start_partial_sum(a, b, k, depth, run)
            if k == traits.block_k - depth:
                _release_step(pipeline, here - count, step > 0, count, traits)
            if k == 0:  # the last step waits for its own stages again, which passes at once
                following = gl.where(is_last, here, here + count)
                stages = _wait_for_step(pipeline, following, count, traits)
            # If the next wgmma started first, two partial sums would be alive, and spill.
            run = compute_now(run + hopper.warpgroup_mma_wait(0, deps=(partial,)))
    _release_step(pipeline, position + (steps - 1) * count, True, count, traits)
    return totals, run


@gluon.jit
def _wait_for_step(
    pipeline: Pipeline, position: gl.tensor, count: gl.constexpr, traits: gl.constexpr
) -> gl.tuple:
    stages = ()
    for i in gl.static_range(count):
        stages += (wait_until_full(pipeline, position + i, traits),)
    return stages


@gluon.jit
def _release_step(
    pipeline: Pipeline, at: gl.tensor, valid: gl.tensor, count: gl.constexpr, traits: gl.constexpr
) -> None:
    for i in gl.static_range(count):
        release(pipeline, at + i, valid, traits)


@gluon.jit
def _parts_in(
    pipeline: Pipeline, stages: gl.tuple, traits: gl.constexpr, consumer: gl.constexpr
) -> tuple[gl.tuple, gl.tuple]:
    """The parts of a and of b in these stages, each from the largest to the smallest."""
    dtype: gl.constexpr = gl.float16 if len(stages) == FP16X3 else gl.bfloat16
    a, b = (), ()
    for i in gl.static_range(len(stages)):
        of_a = blocks.as_dtype(a_block(pipeline, stages[i], consumer, traits), dtype)
        of_b = blocks.as_dtype(pipeline.b[0].index(stages[i]), dtype)
        a = (blocks.as_matrix(of_a, traits.mma.a_transposed),) + a  # noqa: RUF005
        b += (blocks.as_matrix(of_b, traits.mma.b_transposed),)
    return a, b


@gluon.jit
def _start_partial_sum(
    a: gl.tuple, b: gl.tuple, k: gl.constexpr, depth: gl.constexpr, like: gl.tensor
) -> gl.tensor:
    """The smallest products go first, so that only the last wgmma's rounding counts."""
    partial = gl.zeros_like(like)
    for order in gl.static_range(len(a) - 1, -1, -1):
        for i in gl.static_range(order + 1):
            left, right = a[order - i].slice(k, depth, 1), b[i].slice(k, depth, 0)
            adds = order < len(a) - 1 or i > 0
            partial = hopper.warpgroup_mma(left, right, partial, use_acc=adds, is_async=True)
    return partial
