"""A consumer's loops along K: for sums that stay in wgmma, for promoted ones, and for planes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from triton_gemm.kernels import scaling
from triton_gemm.kernels.gluon import blocks, factors
from triton_gemm.kernels.gluon.ring import Ring, release, wait_until_full
from triton_gemm.kernels.planes.split import HALVES, THIRDS, scale_note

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
                factor = factors.of_block(ring.scales, place, consumer, i, totals[i], design)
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
    """Steps add up in runs, and runs with Kahan's compensation, so a long K adds no error."""
    totals, run = _zeros(design.block_n, design), _zeros(design.block_n, design)
    gl.assume(steps > 0)
    for first in range(0, steps, _RUN_STEPS):
        for step in range(first, gl.minimum(first + _RUN_STEPS, steps)):
            if route == HALVES:
                run += _step(ring, position + step * HALVES, HALVES, gl.float16, design, consumer)
            else:
                run += _step(ring, position + step * THIRDS, THIRDS, gl.bfloat16, design, consumer)
        before = totals
        totals += run
        run -= totals - before
    return (totals,)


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
def _step(
    ring: Ring,
    position: gl.tensor,
    count: gl.constexpr,
    dtype: gl.constexpr,
    design: gl.constexpr,
    consumer: gl.constexpr,
) -> gl.tensor:
    """A step takes `count` stages: a's planes from the last to the first, and b's the other way.

    Tensor cores round toward zero. So the smallest products go first, and each step's sum is
    added up outside them, while another consumer keeps them busy.
    """
    a, b = (), ()
    sums = _zeros(design.block_n, design)
    for i in gl.static_range(count):
        stage = wait_until_full(ring, position + i, design)
        a_block = blocks.as_dtype(ring.a.index(stage * design.sharers + consumer), dtype)
        b_block = blocks.as_dtype(ring.b[0].index(stage), dtype)
        a = (blocks.as_matrix(a_block, design.a_transposed),) + a  # noqa: RUF005
        b += (blocks.as_matrix(b_block, design.b_transposed),)
        sums = hopper.warpgroup_mma(a[0], b[i], sums, use_acc=i > 0, is_async=True)
    for order in gl.static_range(count - 2, -1, -1):
        for i in gl.static_range(order + 1):
            sums = hopper.warpgroup_mma(a[order - i], b[i], sums, is_async=True)
    sums = hopper.warpgroup_mma_wait(0, deps=(sums,))
    for i in gl.static_range(count):
        release(ring, position + i, True, design)
    return sums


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
