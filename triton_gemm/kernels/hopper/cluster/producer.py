"""The producers: one thread loads a's blocks, and one in another warp loads b's.

A lone thread runs an instruction only every few clocks, and a small tile's step takes under 200.
So each operand has its own thread, and the loop has as few instructions as it can.

Programs that share an operand's blocks take the steps in turn, and multicast a whole block each.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.kernels.hopper.cluster import geometry, memory, packed_loads, ptx, scheduler
from triton_gemm.kernels.hopper.cluster.memory import BARRIER, DATA, EMPTY, FULL, ROW_BYTES
from triton_gemm.kernels.hopper.cluster.scheduler import Member, Schedule
from triton_gemm.kernels.scheduler import wait_for_previous_kernel

_BOX = gl.constexpr(geometry.BOX)


class Loads(NamedTuple):
    """How one operand is loaded."""

    step_bytes: Any
    boxes: Any  # in a step
    policy: Any  # the high half of its cache policy in L2
    readers: Any  # the programs that read each block
    prefetched_steps: Any


@gluon.jit
def prefetch(
    warp: gl.tensor, loads: gl.tuple, weights: gl.tuple,
    schedule: Schedule, traits: gl.constexpr, name: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Start the first blocks on their way to L2, and return where the first tile's begin.

    The previous kernel may still be running, but L2 is coherent, so nothing stale can be read.
    """
    sources, mine, in_boxes = _operand(warp, loads, traits, name)
    ptx.prefetch_descriptor(sources[0])
    if traits.b_in_boxes:
        ptx.prefetch_descriptor(sources[len(sources) - 1])
    member = scheduler.this_member(schedule)
    tile = scheduler.locate(scheduler.first_unit(schedule), member, schedule, traits)
    start = _start(warp, tile, schedule, traits)
    if len(weights) > 0:  # the tokens come from the previous kernel, and so are in L2 already
        if warp == 0 and tile[1] == 0 and mine.prefetched_steps > 0:
            packed_loads.prefetch(weights, start, member, mine.prefetched_steps, traits)
    else:
        step = gl.where(warp == 0, tile[1], tile[0])  # a block's readers take a step each
        while step < gl.minimum(mine.prefetched_steps, member.steps):
            x, y = _coordinates(start, (member.first_step + step) * traits.block_k, in_boxes)
            for box in gl.static_range(_most_boxes(traits)):
                if box == 0 or box < mine.boxes:
                    ptx.prefetch(sources[box], x + _BOX * box, y)
            step += mine.readers
    return start


@gluon.jit
def produce(
    warp: gl.tensor, start: gl.tensor, loads: gl.tuple, weights: gl.tuple,
    schedule: Schedule, traits: gl.constexpr, name: gl.constexpr,
) -> None:  # fmt: skip
    sources, mine, in_boxes = _operand(warp, loads, traits, name)
    member, policy = scheduler.this_member(schedule), mine.policy.to(gl.int64) << 32
    turn, others, ranks = _sharing(warp, member, schedule)

    first_full, end_full = memory.at(FULL), memory.at(FULL + BARRIER * schedule.stages)
    first_block = memory.at(DATA + warp * traits.a_bytes)
    full, block, phase = first_full, first_block, 1  # a stage's first use waits for nothing
    unit = scheduler.first_unit(schedule)
    while unit < schedule.end_unit:
        wait_for_previous_kernel(True)
        for step in range(member.first_step, member.first_step + member.steps):
            ptx.keep_rolled()
            x, y = _coordinates(start, step * traits.block_k, in_boxes)
            ptx.wait(full + (EMPTY - FULL), phase)
            if step & others == turn:
                if len(weights) == 0:
                    for box in gl.static_range(_most_boxes(traits)):
                        target, box_x = block + _BOX * ROW_BYTES * box, x + _BOX * box
                        if box == 0 or box < mine.boxes:
                            ptx.load_for_all(
                                target, sources[box], box_x, y, full, policy, others, ranks
                            )
                elif warp == 0:
                    packed_loads.load_weights(weights, start, step, block, full, policy, traits)
                else:
                    packed_loads.load_tokens(
                        sources[0], start, step, block, full, policy, others, ranks, schedule.width
                    )
            ptx.arrive_expecting(full, mine.step_bytes)
            full, block = full + BARRIER, block + schedule.stage_bytes
            if full == end_full:
                full, block, phase = first_full, first_block, phase ^ 1
        unit += schedule.clusters
        if unit < schedule.end_unit:
            tile = scheduler.locate(unit, member, schedule, traits)
            start = _start(warp, tile, schedule, traits)

    # A program must not exit while its neighbours may still signal its barriers.
    if schedule.sharing_bits > 0:
        for _ in range(schedule.stages):
            ptx.keep_rolled()
            ptx.wait(full + (EMPTY - FULL), phase)
            full += BARRIER
            if full == end_full:
                full, phase = first_full, phase ^ 1


@gluon.jit
def _sharing(warp: gl.tensor, member: Member, schedule: Schedule) -> gl.tuple:
    """The program's place among those that share the operand, how many others do, and their mask.

    Neighbours along the width share a, and those down the rows share b. At most two do the first.
    """
    down, across = scheduler.place_in_cluster(member, schedule)
    height, width = 1 << schedule.row_bits, 1 << (schedule.sharing_bits - schedule.row_bits)
    of_a = (1 | ((width - 1) << height)) << down
    of_b = ((1 << height) - 1) << (across * height)
    ranks = gl.where(warp == 0, of_a, of_b) << scheduler.rank_of(0, member.split, schedule)
    return gl.where(warp == 0, across, down), gl.where(warp == 0, width, height) - 1, ranks


@gluon.jit
def _operand(
    warp: gl.tensor, loads: gl.tuple, traits: gl.constexpr, name: gl.constexpr
) -> gl.tuple:
    """Warp 0 has a, and warp 1 has b. There is a descriptor for each box of a step."""
    a, b = loads
    mine = Loads(*[gl.where(warp == 0, a[i], b[i]) for i in (0, 1, 2, 3, 4)])
    source = gl.where(warp == 0, ptx.descriptor(name, 0), ptx.descriptor(name, traits.b_place))
    sources = ()
    for box in gl.static_range(_most_boxes(traits)):
        if traits.b_in_boxes:  # a whole last box would fetch up to 56 columns that no one uses
            narrow = ptx.descriptor(name, 4 if traits.stores_by_tma else 2)
            sources += (gl.where(warp == 1 and box >= mine.boxes - 1, narrow, source),)
        else:
            sources += (source,)
    return sources, mine, gl.where(warp == 0, traits.a_in_boxes, traits.b_in_boxes)


@gluon.jit
def _start(warp: gl.tensor, tile: gl.tuple, schedule: Schedule, traits: gl.constexpr) -> gl.tensor:
    row, col = scheduler.corner(tile, schedule, traits)
    return gl.where(warp == 0, row, col)


@gluon.jit
def _coordinates(start: gl.tensor, depth: gl.tensor, in_boxes: gl.tensor) -> gl.tuple:
    return gl.where(in_boxes, start, depth), gl.where(in_boxes, depth, start)


@gluon.constexpr_function
def _most_boxes(traits: gl.constexpr) -> int:
    longest = max(traits.block_m * traits.a_in_boxes, traits.widths[-1] * traits.b_in_boxes, 1)
    return -(-longest // _BOX.value)
