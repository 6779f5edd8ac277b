"""The warp-specialised kernel: a producer warp loads, and one to three consumers multiply.

Each consumer is a warpgroup. The producer fills a pipeline of stages by TMA. It waits only for an
empty stage, so it runs ahead into the next tile while this one is stored. Three things vary:

    scheduler   which tiles a program takes, and where each lies        (schedulers.py)
    mainloop    how a step along K is loaded and multiplied             (mainloops.py)
    epilogue    what happens to the accumulators before they are stored (stores.py, mirror.py)

Triton's tensors have power-of-two sides, so other tiles are put together from pieces: rows come
from the number of consumers, and columns from a wide accumulator and a narrow one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from triton_gemm.kernels import split_k
from triton_gemm.kernels.arguments import labelled
from triton_gemm.kernels.epilogue import EpilogueArguments
from triton_gemm.kernels.hopper.gluon import mirror, prefetch, stores
from triton_gemm.kernels.hopper.gluon.arguments import Operands, Results, Schedule, Tile
from triton_gemm.kernels.hopper.gluon.pipeline import Pipeline, allocate_pipeline, wait_for_turn
from triton_gemm.kernels.scheduler import wait_for_previous_kernel
from triton_gemm.kernels.stream_k import first_unit, next_unit


@gluon.jit(repr=labelled("gluon_gemm"))
def gluon_gemm(
    # TMA descriptors, which a launch cannot pass in a tuple. Any that is not needed is None.
    a: tma.tensor_descriptor,
    a_up: tma.tensor_descriptor,
    b_wide: tma.tensor_descriptor,
    b_narrow: tma.tensor_descriptor,
    up_wide: tma.tensor_descriptor,
    up_narrow: tma.tensor_descriptor,
    out_wide: tma.tensor_descriptor,
    out_narrow: tma.tensor_descriptor,
    output0_wide: tma.tensor_descriptor,
    output0_narrow: tma.tensor_descriptor,
    output1_wide: tma.tensor_descriptor,
    output1_narrow: tma.tensor_descriptor,
    staged_wide: tma.tensor_descriptor,
    staged_narrow: tma.tensor_descriptor,
    mirror_wide: tma.tensor_descriptor,
    mirror_narrow: tma.tensor_descriptor,
    out_strided: gl.tuple,
    workspace: gl.tuple,
    scheduler: gl.constexpr,
    schedule: Schedule,
    mainloop: gl.constexpr,
    mainloop_args: gl.tuple,
    epilogue: gl.constexpr,
    epilogue_args: EpilogueArguments,
    traits: gl.constexpr,
    label: gl.constexpr,
) -> None:
    operands = Operands(_pair(a, a_up), _pairs(b_wide, up_wide, b_narrow, up_narrow))
    results = Results(
        out_strided if out_wide is None else _pair(out_wide, out_narrow),
        _pairs(output0_wide, output0_narrow, output1_wide, output1_narrow),
        _pair(staged_wide, staged_narrow),
        () if workspace is None else workspace,
        _pair(mirror_wide, mirror_narrow),
        out_strided if traits.mirrors else (),
    )
    pipeline = allocate_pipeline(operands, traits)
    # The first role runs on the launch's own warps, with the registers that the others leave.
    # The arguments go straight in: stored in a tuple, a constant stride would become a variable.
    gl.warp_specialize(
        [
            (_consume, (
                pipeline, results, scheduler, schedule, mainloop, mainloop_args,
                epilogue, epilogue_args, traits, role,
            ))
            if role < traits.roles.consumers
            else (_produce, (
                pipeline, operands, scheduler, schedule, mainloop, mainloop_args, traits,
            ))
            for role in gl.tuple(traits.roles.numbers)
        ],
        traits.roles.warps,
        traits.roles.registers,
    )  # fmt: skip


@gluon.jit
def _produce(
    pipeline: Pipeline,
    operands: Operands,
    scheduler: gl.constexpr,
    schedule: Schedule,
    mainloop: gl.constexpr,
    mainloop_args: gl.tuple,
    traits: gl.constexpr,
) -> None:
    unit, state = first_unit(schedule.stream_k, schedule.first_tile), scheduler.start(1)
    position = 0
    while unit < schedule.stream_k.units:
        state, work = scheduler.locate(unit, state, schedule, traits)
        tile = scheduler.place(work, schedule, traits)
        wait_for_previous_kernel(True)
        stages = mainloop.stages_per_step(mainloop_args, work)
        if stages > 0:
            gl.assume(work.first_step < work.last_step)
            for step in range(work.first_step, work.last_step):
                source = scheduler.source(work, tile, step, traits)
                mainloop.load(pipeline, position, operands, source, stages, mainloop_args, traits)
                position += stages
        unit = next_unit(unit, schedule.stream_k, schedule.first_tile)


@gluon.jit
def _consume(
    pipeline: Pipeline,
    results: Results,
    scheduler: gl.constexpr,
    schedule: Schedule,
    mainloop: gl.constexpr,
    mainloop_args: gl.tuple,
    epilogue: gl.constexpr,
    epilogue_args: EpilogueArguments,
    traits: gl.constexpr,
    consumer: gl.constexpr,
) -> None:
    member: gl.constexpr = consumer % traits.cooperating  # among those that share a tile
    buffers = stores.allocate_buffers(results, pipeline, consumer, traits)
    unit, state = first_unit(schedule.stream_k, schedule.first_tile), scheduler.start(4)
    position, units_done, tiles_stored = 0, 0, 0
    while unit < schedule.stream_k.units:
        state, work = scheduler.locate(unit, state, schedule, traits)
        stages = mainloop.stages_per_step(mainloop_args, work)
        if stages > 0 and (not traits.ping_pong or units_done % 2 == consumer):
            whole = scheduler.place(work, schedule, traits)
            tile = Tile(whole.matrix, whole.row + member * traits.store.rows, whole.col, whole.end)
            slot = (work.tile - schedule.stream_k.whole_tiles) * traits.cooperating + member

            # Prefetch what is needed after the main loop, so that it arrives in the meantime.
            wait_for_previous_kernel(True)
            biases = prefetch.first_biases(tile, epilogue_args, epilogue, traits)
            prefetched = mainloop.prefetch(mainloop_args, tile, traits)
            prefetch.request_first(results, buffers, tile, slot < 0, traits)

            wait_for_turn(pipeline, units_done, consumer, traits)
            accumulators = mainloop.multiply(
                pipeline, position, work, mainloop_args, traits, consumer
            )

            # Of the programs that share a split tile, the last to finish adds it up and stores it.
            is_ours = True
            if len(results.workspace) > 0 and slot >= 0:
                accumulators, is_ours = _fix_up(accumulators, results, slot, work, schedule, traits)
                prefetch.request_first(results, buffers, tile, is_ours, traits)
            if is_ours:
                totals = mainloop.finish(
                    accumulators, prefetched, mainloop_args, tile, stages, traits
                )
                totals, out, target = scheduler.clip(totals, results.out, tile, schedule, traits)
                if traits.mirrors:
                    mirror.store_tile(
                        totals, target, results, buffers, schedule.stream_k.splits > 1,
                        epilogue_args, epilogue, traits,
                    )  # fmt: skip
                else:
                    stores.store_tile(
                        totals, out, target, results, buffers, biases, tiles_stored,
                        epilogue_args, epilogue, traits,
                    )  # fmt: skip
                tiles_stored += 1
        position += (work.last_step - work.first_step) * stages
        units_done += 1
        unit = next_unit(unit, schedule.stream_k, schedule.first_tile)
    stores.wait_until_stored(buffers)


@gluon.jit
def _fix_up(
    accumulators: gl.tuple,
    results: Results,
    slot: gl.tensor,
    work: gl.tuple,
    schedule: Schedule,
    traits: gl.constexpr,
) -> tuple[gl.tuple, gl.tensor]:
    """`split_k.fix_up`, with the elements in the order of their registers for 16-byte accesses."""
    flat, offsets = (), ()
    for i in gl.static_range(len(accumulators)):
        # In each 16x8 block a thread holds two neighbours, and the two that lie 8 rows below.
        blocks = accumulators[i].reshape(traits.rows // 16, 2, 8, traits.widths[i] // 8, 4, 2)
        flat += (blocks.permute(0, 3, 2, 4, 1, 5).reshape(blocks.numel),)
        offsets += (i * flat[0].numel + gl.arange(0, blocks.numel, flat[i].type.layout),)
    flat, is_last = split_k.fix_up(
        flat, offsets, results.workspace, slot, work.split, schedule.stream_k.splits,
        traits.mma.registers,
    )  # fmt: skip
    totals = ()
    for i in gl.static_range(len(accumulators)):
        blocks = flat[i].reshape(traits.rows // 16, traits.widths[i] // 8, 8, 4, 2, 2)
        total = blocks.permute(0, 4, 2, 1, 3, 5).reshape(accumulators[i].shape)
        totals += (gl.convert_layout(total, accumulators[i].type.layout, assert_trivial=True),)
    return totals, is_last


@gluon.jit
def _pair(first: tma.tensor_descriptor, second: tma.tensor_descriptor) -> gl.tuple:
    """Those that are not None."""
    if first is None:
        return ()
    elif second is None:
        return (first,)
    else:
        return first, second


@gluon.jit
def _pairs(w: gl.tensor, x: gl.tensor, y: gl.tensor, z: gl.tensor) -> gl.tuple:
    if w is None:
        return ()
    elif y is None:
        return (_pair(w, x),)
    else:
        return _pair(w, x), _pair(y, z)
