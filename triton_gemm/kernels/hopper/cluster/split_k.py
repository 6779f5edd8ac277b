"""Split-K within a cluster: its programs add up a tile through each other's shared memory.

The subtiles are dealt out among the programs. Each sends its partial sums to the subtile's owner,
which adds them in the order of the splits and stores the result. Nothing passes through L2, and all
the programs share the work. They may wait for each other, since a cluster always runs together.

Each program has just one tile, so its stages are free to serve as the inbox.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from triton_gemm.kernels.epilogue import store
from triton_gemm.kernels.hopper.cluster import geometry, memory, ptx, scheduler, stores, subtiles
from triton_gemm.kernels.hopper.cluster.epilogue import Inputs, finish, place_of
from triton_gemm.kernels.hopper.cluster.scheduler import Member, Schedule
from triton_gemm.kernels.hopper.cluster.subtiles import COLS, PER_THREAD, Thread, filled_with

_PARTIAL_BYTES = gl.constexpr(geometry.PARTIAL_BYTES)

# A subtile travels as four quarters of 8 columns. In each, a thread has four sums, side by side.
_QUARTER_BYTES = geometry.PARTIAL_BYTES // 4


def _each_quarter(asm: str, first_sum: int) -> gl.constexpr:
    def quarter(i: int) -> str:
        sums = ", ".join(f"${first_sum + 4 * i + j}" for j in range(4))
        return asm.format(sums=f"{{{sums}}}", offset=i * _QUARTER_BYTES, col=8 * i)

    return gl.constexpr("".join(map(quarter, range(4))))


# The operands are the results, and then each input 16 times. Quarters past the width are not sent.
_KEEP = _each_quarter("st.shared.v4.f32 [$20+{offset}], {sums};", 4)
_SEND = _each_quarter(
    "{{ .reg .pred p; setp.gt.s32 p, $52, {col};"
    " @p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
    " [$20+{offset}], {sums}, [$36]; }}",
    4,
)
_FETCH = _each_quarter("ld.shared.v4.f32 {sums}, [$16+{offset}];", 0)


@gluon.jit
def add_up_and_store(
    partials: gl.tuple, inputs: Inputs, out: gl.tuple, corner: gl.tuple, thread: Thread,
    member: Member, schedule: Schedule, epilogue: gl.constexpr, traits: gl.constexpr,
    name: gl.constexpr,
) -> None:  # fmt: skip
    gl.static_assert(traits.blocks == 1)
    # Subtile s of the whole tile belongs to split s % splits, in slot s // splits of its inbox.
    count = (schedule.width + (COLS - 1)) // COLS
    slot = thread.consumer * count // schedule.splits
    owner = thread.consumer * count - slot * schedule.splits
    _exchange(partials, owner, slot, thread, member, schedule, traits)

    is_past = (member.split < owner).to(gl.int32)
    inbox = memory.at(memory.DATA + (slot + is_past) * schedule.splits * _PARTIAL_BYTES)
    for number in range(member.split - owner + is_past * schedule.splits, count, schedule.splits):
        ptx.keep_rolled()
        buffer, total = inbox, gl.zeros_like(partials[0])
        for _ in range(schedule.splits):
            place = (filled_with(inbox + _offset(thread)),)
            constraints: gl.constexpr = ptx.repeated("16f", "16r")
            total += gl.inline_asm_elementwise(_FETCH, constraints, place, gl.float32, False, 16)
            inbox += _PARTIAL_BYTES
        result = finish(total, 0, number, inputs, epilogue)
        if len(out) > 0:
            store(out, result, place_of(0, number, inputs, epilogue))
        else:
            subtiles.sync_consumer(thread)  # the result overwrites the first split's sums
            stores.to_shared(result, number, buffer, thread, schedule.width, traits)
            hopper.fence_async_shared()
            subtiles.sync_consumer(thread)
            if thread.warp == 0:
                stores.to_global(number, buffer, corner, schedule.width, traits, name)


@gluon.jit
def _exchange(
    partials: gl.tuple, owner: gl.tensor, slot: gl.tensor, thread: Thread, member: Member,
    schedule: Schedule, traits: gl.constexpr,
) -> None:  # fmt: skip
    """`owner` and `slot` are those of the consumer's first subtile."""
    drained = memory.at(memory.DRAINED)
    received = memory.at(memory.RECEIVED + memory.BARRIER * thread.consumer)
    if thread.lane < schedule.splits:
        ptx.arrive_in_peer(drained, scheduler.rank_of(member.neighbour, thread.lane, schedule))
    ptx.wait(drained, 0)

    own_cols = 0
    for j in gl.static_range(gl.constexpr(traits.across)):
        cols = gl.minimum(schedule.width - j * COLS, COLS)
        if cols > 0:
            place = (slot * schedule.splits + member.split) * _PARTIAL_BYTES + _offset(thread)
            place = memory.at(memory.DATA + place)
            if owner == member.split:
                own_cols += cols
                _move(_KEEP, "16f 16r", partials[j], (place,))
            else:
                rank = scheduler.rank_of(member.neighbour, owner, schedule)
                there = (ptx.in_peer(place, rank), ptx.in_peer(received, rank), cols)
                _move(_SEND, "16f 48r", partials[j], there)
            owner += 1
            if owner == schedule.splits:
                owner, slot = 0, slot + 1

    if thread.warp == 0 and ptx.is_elected():
        ptx.arrive_expecting(received, own_cols * (_PARTIAL_BYTES // COLS) * (schedule.splits - 1))
    ptx.wait(received, 0)


@gluon.jit
def _move(asm: gl.constexpr, inputs: gl.constexpr, sums: gl.tensor, numbers: gl.tuple) -> None:
    operands = [filled_with(x) for x in numbers]
    constraints: gl.constexpr = ptx.repeated("4r", inputs)
    gl.inline_asm_elementwise(asm, constraints, [sums] + operands, gl.int8, False, PER_THREAD)  # noqa: RUF005


@gluon.jit
def _offset(thread: Thread) -> gl.tensor:
    return (thread.warp * 32 + thread.lane) * 16
