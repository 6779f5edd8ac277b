"""A consumer's loops along K: for sums that stay in wgmma, for promoted ones, and for planes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from triton_gemm.kernels import scaling
from triton_gemm.kernels.hopper.gluon import blocks, scales
from triton_gemm.kernels.hopper.gluon.pipeline import Ring, release, wait_until_full
from triton_gemm.kernels.hopper.split_fp32.split import (
    HALVES,
    INEXACT,
    MEAN_TRUNCATION,
    THIRDS,
    scale_note,
)

_RUN_STEPS = gl.constexpr(8)


@gluon.jit
def multiply(
    ring: Ring,
    position: gl.tensor,
    steps: gl.tensor,
    count: gl.tensor,
    design: gl.constexpr,
    consumer: gl.constexpr,
) -> gl.tuple:
    """This consumer's sums for the program's job number `count`, which starts at `position`."""
    sums = zeros(design)
    if design.turns:
        # A barrier tells only odd laps from even, so we may not look at one before our turn.
        # Jobs 1 and 2 follow their barriers' lap 0, jobs 3 and 4 lap 1, and job 0 starts at once.
        mbarrier.wait(ring.turn.index(consumer), ((count + 3) // 2) % 2)

    lag: gl.constexpr = design.steps_in_flight
    per_register: gl.constexpr = 32 // ring.a.dtype.primitive_bitwidth
    gl.assume(steps > 0)
    for step in range(steps):
        stage = wait_until_full(ring, position + step, design)
        a = ring.a.index(stage * design.sharers + consumer % design.sharers)
        a = blocks.as_matrix(a, design.a_transposed)
        if design.a_in_registers:
            a = a.load(gl.DotOperandLayout(0, sums[0].type.layout, per_register))
        issued = ()
        for i in gl.static_range(len(sums)):
            if design.a_in_registers:
                a = gl.convert_layout(a, gl.DotOperandLayout(0, sums[i].type.layout, per_register))
            b = blocks.as_matrix(ring.b[i].index(stage), design.b_transposed)
            issued += (hopper.warpgroup_mma(a, b, sums[i], use_acc=step > 0, is_async=True),)
        sums = _wait(lag * len(issued), issued)
        release(ring, position + step - lag, step >= lag, design)

    if design.turns:
        mbarrier.arrive(ring.turn.index(1 - consumer))
    if lag:
        sums = _wait(0, sums)
        release(ring, position + steps - 1, True, design)
    return sums


@gluon.jit
def multiply_promoting(
    ring: Ring, position: gl.tensor, steps: gl.tensor, design: gl.constexpr, consumer: gl.constexpr
) -> gl.tuple:
    """While one consumer promotes an accumulator, another keeps the tensor cores busy."""
    totals = zeros(design)
    per_step: gl.constexpr = design.block_k // scaling.BLOCK
    dtype: gl.constexpr = gl.int32 if ring.a.dtype == gl.int8 else gl.float32
    gl.assume(steps > 0)
    for step in range(steps):
        stage = wait_until_full(ring, position + step, design)
        for part in gl.static_range(per_step):
            a = _block_of(ring.a.index(stage * design.sharers + consumer), part)
            updated = ()
            for i in gl.static_range(len(totals)):
                if i > 0:  # passes at once, but ptxas moves no wgmma up across its branch
                    wait_until_full(ring, position + step, design)
                b = _block_of(ring.b[i].index(stage), part).permute((1, 0))
                sums = gl.zeros_like(totals[i], dtype=dtype)
                issued = hopper.warpgroup_mma(a, b, sums, use_acc=False, is_async=True)
                place = stage * per_step + part
                factor = scales.of_block(ring.scales, place, consumer, i, totals[i], design)
                sums = hopper.warpgroup_mma_wait(0, deps=(issued,))
                if part == per_step - 1 and i == len(totals) - 1:
                    release(ring, position + step, True, design)
                # If the next wgmma started first, two accumulators would be alive, and spill.
                updated += (now(scaling.promoted(totals[i], sums, factor)),)
            totals = updated
    return totals


@gluon.jit
def _block_of(
    stage: gl.shared_memory_descriptor, block: gl.constexpr
) -> gl.shared_memory_descriptor:
    lines = blocks.as_matrix(stage, False)
    if lines.shape[1] > scaling.BLOCK:
        lines = lines.slice(block * scaling.BLOCK, scaling.BLOCK, 1)
    return lines


@gluon.jit
def multiply_planes(
    ring: Ring,
    position: gl.tensor,
    steps: gl.tensor,
    route: gl.tensor,
    design: gl.constexpr,
    consumer: gl.constexpr,
) -> gl.tuple:
    """The tile's scaled sums, by the route that the guard chose."""
    if route != THIRDS:
        sums = _sum_planes(ring, position, steps, HALVES, design, consumer)
    else:
        sums = _sum_planes(ring, position, steps, THIRDS, design, consumer)

    # Each partial sum was rounded toward zero. Their mean loss is under an ulp of the total, so it
    # counts only if it joins the remainder before the last rounding. Thirds carry their allowance
    # in their planes.
    totals, remainder = _two_sum(sums[0], sums[1])
    # A total has no remainder if it is exact, but also if its last terms were zeros. Then its four
    # lowest bits stand in for one, as a dither of -1/2 to 1/2 ulp.
    middle = (totals.to(gl.int32, bitcast=True) & -16 | 8).to(gl.float32, bitcast=True)
    is_rounded = remainder != 0
    remainder = gl.where(is_rounded, remainder, (totals - middle) * 0.0625)
    allowance = gl.fma(totals, gl.where(route != THIRDS, MEAN_TRUNCATION, 0.0), remainder)
    return (totals + gl.where(is_rounded | (route >= INEXACT), allowance, 0.0),)


@gluon.jit
def _two_sum(large: gl.tensor, small: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The rounded sum, and what the rounding left out (Dekker's Fast2Sum)."""
    total = large + small
    return total, small - (total - large)


@gluon.jit
def unscale(
    totals: gl.tensor, notes: gl.tuple, route: gl.tensor, matrix: gl.tuple, corner: gl.tuple
) -> gl.tuple:
    """Undo the scales of the rows and columns, in two exact steps that stay within range."""
    rows = corner[0] + gl.arange(0, totals.shape[0], gl.SliceLayout(1, totals.type.layout))
    cols = corner[1] + gl.arange(0, totals.shape[1], gl.SliceLayout(0, totals.type.layout))
    a_roots, b_roots = _roots(notes[0], route, matrix, rows), _roots(notes[1], route, matrix, cols)
    root = a_roots[:, None] * b_roots[None, :]
    return (totals * root * root,)


@gluon.jit
def _roots(notes: gl.tuple, route: gl.tensor, matrix: gl.tuple, lines: gl.tensor) -> gl.tensor:
    pointer, sizes, strides = notes
    for dim in gl.static_range(len(matrix)):
        pointer += matrix[dim] * strides[dim]
    return gl.load(pointer + scale_note(route) * strides[len(matrix) + 1] + lines, lines < sizes[0])


@gluon.jit
def _sum_planes(
    ring: Ring,
    position: gl.tensor,
    steps: gl.tensor,
    count: gl.constexpr,
    design: gl.constexpr,
    consumer: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Gives the total and the last run. A step takes `count` stages, each with a plane of a and b.

    A wgmma drops what lies far below its largest term, and its accumulator counts as a term. So
    a partial sum covers only one wgmma's depth. CUDA cores add partial sums up in runs, and runs
    with Kahan's compensation, while the other consumer keeps the tensor cores busy. That leaves
    no time for barriers, so we handle those while our own wgmmas run.
    """
    gl.static_assert(design.num_stages >= 2 * count, "a consumer holds two steps at once")
    depth: gl.constexpr = design.wgmma_k
    totals, run = _zeros(design.block_n, design), _zeros(design.block_n, design)
    stages = _wait_for_step(ring, position, count, design)
    gl.assume(steps > 0)
    for step in range(steps):
        here, is_last = position + step * count, step == steps - 1
        a, b = _planes_in(ring, stages, design, consumer)
        # A run ends one partial sum early, so that the tile's last addition leaves a remainder of
        # many bits. K goes backward, so that this partial sum is never all past its end.
        for k in gl.static_range(design.block_k - depth, -1, -depth):
            if k == 0 and (step % _RUN_STEPS == _RUN_STEPS - 1) | is_last:
                totals, run = _two_sum(totals, now(run))  # or each step would do it, and select
            partial = _start_partial_sum(a, b, k, depth, run)
            if k == design.block_k - depth:
                _release_step(ring, here - count, step > 0, count, design)
            if k == 0:  # the last step waits for its own stages again, which passes at once
                stages = _wait_for_step(ring, gl.where(is_last, here, here + count), count, design)
            # If the next wgmma started first, two partial sums would be alive, and spill.
            run = now(run + hopper.warpgroup_mma_wait(0, deps=(partial,)))
    _release_step(ring, position + (steps - 1) * count, True, count, design)
    return totals, run


@gluon.jit
def _wait_for_step(
    ring: Ring, position: gl.tensor, count: gl.constexpr, design: gl.constexpr
) -> gl.tuple:
    stages = ()
    for i in gl.static_range(count):
        stages += (wait_until_full(ring, position + i, design),)
    return stages


@gluon.jit
def _release_step(
    ring: Ring, position: gl.tensor, valid: gl.tensor, count: gl.constexpr, design: gl.constexpr
) -> None:
    for i in gl.static_range(count):
        release(ring, position + i, valid, design)


@gluon.jit
def _planes_in(
    ring: Ring, stages: gl.tuple, design: gl.constexpr, consumer: gl.constexpr
) -> tuple[gl.tuple, gl.tuple]:
    """Each from the largest plane to the smallest. The stages hold a's in the reverse order."""
    dtype: gl.constexpr = gl.float16 if len(stages) == HALVES else gl.bfloat16
    a, b = (), ()
    for i in gl.static_range(len(stages)):
        a_block = blocks.as_dtype(ring.a.index(stages[i] * design.sharers + consumer), dtype)
        b_block = blocks.as_dtype(ring.b[0].index(stages[i]), dtype)
        a = (blocks.as_matrix(a_block, design.a_transposed),) + a  # noqa: RUF005
        b += (blocks.as_matrix(b_block, design.b_transposed),)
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


@gluon.jit
def now(value: gl.tensor) -> gl.tensor:
    """Keeps the compiler from putting off the work that makes these 32-bit values."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], value.dtype, False, 1)


@gluon.jit
def _wait(pending: gl.constexpr, sums: gl.tuple) -> gl.tuple:
    ready = hopper.warpgroup_mma_wait(pending, deps=sums)
    if len(sums) == 1:
        return (ready,)
    else:
        return ready[0], ready[1]


@gluon.jit
def zeros(design: gl.constexpr) -> gl.tuple:
    """A consumer's accumulators."""
    sums = ()
    for i in gl.static_range(len(design.widths)):
        sums += (_zeros(design.widths[i], design),)
    return sums


@gluon.jit
def _zeros(cols: gl.constexpr, design: gl.constexpr) -> gl.tensor:
    depth: gl.constexpr = design.wgmma_k
    rows: gl.constexpr = design.rows
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cols, depth])
    return gl.zeros((rows, cols), design.sums_type, layout)
