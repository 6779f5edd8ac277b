"""The cluster kernel: two threads load by TMA, and one to three consumers multiply.

It is warp-specialised and persistent, like `gluon/kernel.py`. But one binary serves many tiles and
clusters, because a launch passes their sizes:

    scheduler.py   which tiles and steps a program takes
    memory.py      the stages and their barriers
    producer.py    loads, with multicast to the programs that share a block
    mainloop.py    wgmma, at the launch's width
    packed_*.py    the copies and the unpacking of a quantised weight
    epilogue.py    scales, biases and activations
    stores.py      the results' way out
    split_k.py     the sum of a split tile, through the cluster's shared memory

A product of one wave takes 5 to 30 us, so its first and last microseconds count. Each role waits
for the previous kernel inside its loop, so that its set-up overlaps that kernel's tail. The
compiler would move the set-up past a wait that stood before the loop.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from triton_gemm.kernels.epilogue import EpilogueArguments
from triton_gemm.kernels.hopper.cluster import (
    mainloop,
    memory,
    producer,
    ptx,
    scheduler,
    split_k,
    stores,
    subtiles,
)
from triton_gemm.kernels.hopper.cluster.epilogue import prefetch, starting_sums
from triton_gemm.kernels.hopper.cluster.scheduler import Schedule
from triton_gemm.kernels.scheduler import wait_for_previous_kernel


@gluon.jit(repr=lambda specialisation: specialisation.constants["name"])
def cluster_gemm(
    # `ptx.descriptor` finds these five by their position.
    a: tma.tensor_descriptor,  # unless it is a quantised weight
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    out_narrow: tma.tensor_descriptor,
    b_narrow: tma.tensor_descriptor,  # only if b comes in boxes
    out_pointers: gl.tuple,  # in place of out's descriptors, if TMA does not store it
    weights: gl.tuple,  # in place of a's descriptor, for a quantised weight
    schedule: Schedule,
    loads: gl.tuple,
    scales: gl.tuple,
    epilogue_args: EpilogueArguments,
    epilogue: gl.constexpr,
    loop: gl.constexpr,
    traits: gl.constexpr,
    name: gl.constexpr,
) -> None:
    warp, start = ptx.warp(), 0
    if ptx.is_elected():
        if warp < 2:
            start = producer.prefetch(warp, loads, weights, schedule, traits, name)
        else:
            memory.init_barriers(warp, schedule, traits)
    # The first role runs on the launch's own warps, with the registers that the others leave.
    gl.warp_specialize(
        [
            (
                _consume,
                (out_pointers, schedule, scales, epilogue_args, epilogue, loop, traits, name),
            )
            if role
            else (_produce, (warp, start, loads, weights, schedule, traits, name))
            for role in gl.tuple(traits.roles)
        ],
        traits.partitions,
        traits.registers,
    )


@gluon.jit
def _produce(
    warp: gl.tensor, start: gl.tensor, loads: gl.tuple, weights: gl.tuple,
    schedule: Schedule, traits: gl.constexpr, name: gl.constexpr,
) -> None:  # fmt: skip
    ptx.sync_cluster()  # no barrier may be signalled before its program has made it
    if ptx.is_elected():
        if warp < 2:
            producer.produce(warp, start, loads, weights, schedule, traits, name)
        elif traits.stores_by_tma:
            ptx.prefetch_descriptor(stores.descriptor(warp == 3, traits, name))
    ptx.exit_now()


@gluon.jit
def _consume(
    out: gl.tuple, schedule: Schedule, scales: gl.tuple, args: EpilogueArguments,
    epilogue: gl.constexpr, loop: gl.constexpr, traits: gl.constexpr, name: gl.constexpr,
) -> None:  # fmt: skip
    ptx.sync_cluster()
    thread, member = subtiles.this_thread(), scheduler.this_member(schedule)
    turns: gl.constexpr = 2 if traits.ping_pong else 1
    units_done, half = thread.consumer * (turns - 1), 0
    unit = scheduler.first_unit(schedule) + units_done * schedule.clusters
    tile = scheduler.locate(unit, member, schedule, traits)
    while unit < schedule.end_unit:
        wait_for_previous_kernel(True)
        row, col = scheduler.corner(tile, schedule, traits)
        corner = (row + mainloop.first_row(thread, traits), col)
        inputs = prefetch(corner, schedule.width, thread, scales, args, epilogue, traits)
        sums = starting_sums(inputs, epilogue, traits)
        totals = mainloop.multiply(sums, units_done, thread, member, schedule, loop, traits)
        if traits.may_split and schedule.splits > 1:
            split_k.add_up_and_store(
                totals, inputs, out, corner, thread, member, schedule, epilogue, traits, name
            )
        elif len(out) > 0:
            stores.store_tile_from_registers(totals, inputs, out, epilogue, traits)
        else:
            half = stores.store_tile(
                totals, inputs, corner, half, thread, schedule, epilogue, traits, name
            )
        units_done += turns
        unit += turns * schedule.clusters
        if unit < schedule.end_unit:
            tile = scheduler.locate(unit, member, schedule, traits)
    ptx.wait_for_stores()
    ptx.exit_now()
