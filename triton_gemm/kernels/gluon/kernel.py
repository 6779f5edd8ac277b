"""The warp-specialised main loop: one warp loads, and up to three warpgroups multiply.

The loader fills a ring of stages by TMA. Each stage has two barriers: `full`, which TMA signals
when the bytes have landed, and `empty`, which the consumers signal when wgmma has read them. No
barrier joins the roles, so the loader runs ahead into the next tile while this one is stored.

Triton's tensors have power-of-two sides, so other tiles are put together from pieces: rows come
from the number of consumers, and columns from a wide accumulator and a narrow one.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from triton_gemm.kernels import partials
from triton_gemm.kernels.addressing import unravel
from triton_gemm.kernels.gluon import blocks, stores
from triton_gemm.kernels.schedule import await_previous_kernel, locate_tile
from triton_gemm.kernels.shares import first_job, locate_job, next_job


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor  # a block for each stage and each consumer that shares it
    b: gl.tuple  # for each accumulator, a block for each stage
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    turn: gl.shared_memory_descriptor  # whose go it is, when consumers take tiles in turn


@gluon.jit
def gluon_gemm(
    a: tma.tensor_descriptor,
    b_wide: tma.tensor_descriptor,
    b_narrow: tma.tensor_descriptor,
    out_wide: tma.tensor_descriptor,
    out_narrow: tma.tensor_descriptor,
    out_strided: gl.tuple,
    scratch: gl.tuple,
    batch: gl.tuple,
    order: gl.tuple,
    shares: gl.tuple,
    design: gl.constexpr,
) -> None:
    b = (b_wide,) if b_narrow is None else (b_wide, b_narrow)
    ring = Ring(
        blocks.allocate(a, design.num_stages * design.sharers),
        [blocks.allocate(piece, design.num_stages) for piece in b],
        _barriers(design.num_stages, arrivals=1),
        _barriers(design.num_stages, arrivals=design.sharers),
        # The compiler would give unused barriers' memory to data, which they could then overwrite.
        _barriers(2, arrivals=1) if design.turns else (),
    )
    hopper.fence_async_shared()  # TMA must see the barriers' first state

    work = (batch, order, shares)
    out = stores.output(out_wide, out_narrow, out_strided)
    # The first role runs on the launch's own warps, with the registers that the others leave.
    if design.consumers == 1:
        gl.warp_specialize(
            [
                (_consume, (ring, work, out, scratch, design, 0)),
                (_load, (ring, work, a, b, design)),
            ],
            [1],
            [design.loader_registers],
        )
    elif design.consumers == 2:
        gl.warp_specialize(
            [
                (_consume, (ring, work, out, scratch, design, 0)),
                (_consume, (ring, work, out, scratch, design, 1)),
                (_load, (ring, work, a, b, design)),
            ],
            [4, 1],
            [design.registers, design.loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, work, out, scratch, design, 0)),
                (_consume, (ring, work, out, scratch, design, 1)),
                (_consume, (ring, work, out, scratch, design, 2)),
                (_load, (ring, work, a, b, design)),
            ],
            [4, 4, 1],
            [design.registers, design.registers, design.loader_registers],
        )


@gluon.jit
def _load(
    ring: Ring, work: gl.tuple, a: tma.tensor_descriptor, b: gl.tuple, design: gl.constexpr
) -> None:
    batch, order, shares = work
    job, position = first_job(shares), 0
    while job < shares.jobs:
        tile, _, first_step, last_step = locate_job(job, shares)
        matrix, row, col = _corner(tile, batch, order, design)
        # TMA is slower at zeros than at data. So a consumer whose rows are all past the edge gets
        # the last real block again, and its store drops the result.
        last_row = (blocks.rows(a, design.a_transposed) - 1) // design.rows * design.rows
        await_previous_kernel(True)
        gl.assume(first_step < last_step)
        for step in range(first_step, last_step):
            stage, lap = _place(position, design)
            full, depth = ring.full.index(stage), step * design.block_k
            mbarrier.wait(ring.empty.index(stage), lap ^ 1)  # passes at once on the first lap
            mbarrier.expect(full, design.stage_bytes)
            for i in gl.static_range(gl.constexpr(design.sharers)):
                block = ring.a.index(stage * design.sharers + i)
                corner = (gl.minimum(row + i * design.rows, last_row), depth)
                blocks.load(a, matrix, corner, design.a_transposed, full, block)
            for i in gl.static_range(len(b)):
                corner = (depth, col + i * design.widths[0])
                blocks.load(b[i], matrix, corner, design.b_transposed, full, ring.b[i].index(stage))
            position += 1
        job = next_job(job, shares)


@gluon.jit
def _consume(
    ring: Ring,
    work: gl.tuple,
    out: gl.tuple,
    scratch: gl.tuple,
    design: gl.constexpr,
    consumer: gl.constexpr,
) -> None:
    batch, order, shares = work
    share: gl.constexpr = consumer % design.sharers
    buffers = stores.allocate(out, design)
    job, position, count = first_job(shares), 0, 0
    while job < shares.jobs:
        tile, part, first_step, last_step = locate_job(job, shares)
        if not design.turns or count % 2 == consumer:
            matrix, row, col = _corner(tile, batch, order, design)
            slot = (tile - shares.whole_tiles) * design.sharers + share
            await_previous_kernel(True)
            if scratch is not None:
                seen = partials.glance(scratch, slot, slot >= 0)
            sums = _multiply(ring, position, last_step - first_step, count, design, consumer)
            is_last = True
            if scratch is not None and slot >= 0:
                sums, is_last = _combine(sums, scratch, slot, seen, part, shares.parts, design)
            if is_last:
                stores.store(out, buffers, matrix, row + share * design.rows, col, sums, design)
        position += last_step - first_step
        count += 1
        job = next_job(job, shares)
    stores.finish(buffers)


@gluon.jit
def _multiply(
    ring: Ring,
    position: gl.tensor,
    steps: gl.tensor,
    count: gl.tensor,
    design: gl.constexpr,
    consumer: gl.constexpr,
) -> gl.tuple:
    """This consumer's sums for the program's job number `count`, which starts at `position`."""
    sums = ()
    for i in gl.static_range(len(design.widths)):
        sums += (_zeros(design.rows, design.widths[i]),)
    if design.turns:
        # A barrier tells only odd laps from even, so we may not look at one before our turn.
        # Jobs 1 and 2 follow their barriers' lap 0, jobs 3 and 4 lap 1, and job 0 starts at once.
        mbarrier.wait(ring.turn.index(consumer), ((count + 3) // 2) % 2)

    # A step's products stay in flight while the next is issued, unless they read our registers.
    # Then the other consumers keep the tensor cores busy.
    lag: gl.constexpr = 0 if design.a_in_registers else 1
    gl.assume(steps > 0)
    for step in range(steps):
        stage, lap = _place(position + step, design)
        mbarrier.wait(ring.full.index(stage), lap)
        a = ring.a.index(stage * design.sharers + consumer % design.sharers)
        a = blocks.as_matrix(a, design.a_transposed)
        if design.a_in_registers:
            a = a.load(gl.DotOperandLayout(0, sums[0].type.layout, 2))
        issued = ()
        for i in gl.static_range(len(sums)):
            if design.a_in_registers:
                a = gl.convert_layout(a, gl.DotOperandLayout(0, sums[i].type.layout, 2))
            b = blocks.as_matrix(ring.b[i].index(stage), design.b_transposed)
            issued += (hopper.warpgroup_mma(a, b, sums[i], use_acc=step > 0, is_async=True),)
        sums = _wait(lag * len(issued), issued)
        _release(ring, position + step - lag, step >= lag, design)

    if design.turns:
        mbarrier.arrive(ring.turn.index(1 - consumer))
    if lag:
        sums = _wait(0, sums)
        _release(ring, position + steps - 1, True, design)
    return sums


@gluon.jit
def _place(position: gl.tensor, design: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The stage that a program's step number `position` uses, and whether the lap is odd."""
    lap = position.to(gl.uint32) // design.num_stages
    return position - lap.to(gl.int32) * design.num_stages, lap.to(gl.int32) & 1


@gluon.jit
def _release(ring: Ring, position: gl.tensor, valid: gl.tensor, design: gl.constexpr) -> None:
    stage, _ = _place(position, design)
    mbarrier.arrive(ring.empty.index(stage), pred=valid)


@gluon.jit
def _wait(pending: gl.constexpr, sums: gl.tuple) -> gl.tuple:
    ready = hopper.warpgroup_mma_wait(pending, deps=sums)
    if len(sums) == 1:
        return (ready,)
    else:
        return ready[0], ready[1]


@gluon.jit
def _zeros(rows: gl.constexpr, cols: gl.constexpr) -> gl.tensor:
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cols, 16])
    return gl.zeros((rows, cols), gl.float32, layout)


@gluon.jit
def _corner(
    tile: gl.tensor, batch: gl.tuple, order: gl.tuple, design: gl.constexpr
) -> tuple[gl.tuple, gl.tensor, gl.tensor]:
    """The tile's index in each batch dimension, and its first row and column."""
    number, tile_m, tile_n = locate_tile(tile, order[0], order[1], order[2], len(batch) > 0)
    return unravel(number, batch), _now(tile_m * design.block_m), _now(tile_n * design.block_n)


@gluon.jit
def _now(value: gl.tensor) -> gl.tensor:
    """Or the compiler puts the divisions off until they delay a load or a store."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def _combine(
    sums: gl.tuple,
    scratch: gl.tuple,
    slot: gl.tensor,
    seen: gl.tensor,
    part: gl.tensor,
    parts: gl.tensor,
    design: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor]:
    """`partials.combine`, with the sums in the order of their registers for 16-byte accesses."""
    flat, offsets = (), ()
    for i in gl.static_range(len(sums)):
        # In each 16x8 block a thread holds two neighbours, and the two that lie 8 rows below.
        split = sums[i].reshape(design.rows // 16, 2, 8, design.widths[i] // 8, 4, 2)
        flat += (split.permute(0, 3, 2, 4, 1, 5).reshape(sums[i].numel),)
        offsets += (i * sums[0].numel + gl.arange(0, sums[i].numel, flat[i].type.layout),)
    flat, is_last = partials.combine(
        flat, offsets, scratch, slot, seen, part, parts, design.sums_per_thread
    )
    totals = ()
    for i in gl.static_range(len(sums)):
        split = flat[i].reshape(design.rows // 16, design.widths[i] // 8, 8, 4, 2, 2)
        total = split.permute(0, 4, 2, 1, 3, 5).reshape(sums[i].shape)
        totals += (gl.convert_layout(total, sums[i].type.layout, assert_trivial=True),)
    return totals, is_last


@gluon.jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(barriers.index(i), arrivals)
    return barriers
