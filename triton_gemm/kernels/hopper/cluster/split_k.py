"""Split-K within a cluster: its programs add up a tile through each other's shared memory.

The subtiles are dealt out among the programs. Each sends its partial sums to the subtile's owner,
which adds them in the order of the splits and stores the result. Nothing passes through L2, and all
the programs share the work. They may wait for each other, since a cluster always runs together.

Each program has just one tile, so its stages are free to serve as the inbox.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from triton_gemm.kernels.hopper.cluster import configs, memory, ptx, scheduler, stores, subtiles
from triton_gemm.kernels.hopper.cluster.epilogue import Inputs, finish
from triton_gemm.kernels.hopper.cluster.scheduler import Member, Schedule
from triton_gemm.kernels.hopper.cluster.subtiles import Thread, filled_with
from triton_gemm.kernels.hopper.gluon.blocks import compute_now

_COLUMN_BYTES = gl.constexpr(configs.PARTIAL_COLUMN_BYTES)

# A subtile travels in pieces of 8 columns. In each, a thread has four sums, side by side.
_FETCH = gl.constexpr("ld.shared.v4.f32 {sums}, [{0}+{offset}];")
_KEEP = gl.constexpr("st.shared.v4.f32 [{0}+{offset}], {sums};")
_SEND = gl.constexpr(  # unless the piece is past the width
    "{{ .reg .pred p; setp.gt.s32 p, {2}, {col};"
    " @p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
    " [{0}+{offset}], {sums}, [{1}]; }}"
)


@gluon.jit
def add_up_and_store(
    partials: gl.tuple, inputs: Inputs, out: gl.tuple, corner: gl.tuple, thread: Thread,
    member: Member, schedule: Schedule, epilogue: gl.constexpr, traits: gl.constexpr,
    name: gl.constexpr,
) -> None:  # fmt: skip
    gl.static_assert(traits.blocks == 1)
    # Subtile s of the whole tile belongs to split s % splits, in slot s // splits of its inbox.
    size: gl.constexpr = traits.subtile_n * _COLUMN_BYTES
    count = (schedule.width + (traits.subtile_n - 1)) // traits.subtile_n
    first = compute_now(thread.consumer * count)  # the main loop has no registers for what follows
    slot = first * schedule.splits_inverse >> 16
    owner = first - slot * schedule.splits
    _exchange(partials, owner, slot, thread, member, schedule, traits)

    is_past = (member.split < owner).to(gl.int32)
    inbox = memory.at(memory.DATA + (slot + is_past) * schedule.splits * size)
    for number in range(member.split - owner + is_past * schedule.splits, count, schedule.splits):
        ptx.keep_rolled()
        buffer, total = inbox, gl.zeros_like(partials[0])
        for _ in range(schedule.splits):
            total += _fetch(inbox + _offset(thread), traits)
            inbox += size
        result = finish(total, 0, number, inputs, epilogue, traits)
        if len(out) > 0:
            stores.from_registers(out, result, 0, number, inputs, epilogue, traits)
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
        cols = gl.minimum(schedule.width - j * traits.subtile_n, traits.subtile_n)
        if cols > 0:
            place = (slot * schedule.splits + member.split) * (traits.subtile_n * _COLUMN_BYTES)
            place = memory.at(memory.DATA + place + _offset(thread))
            if owner == member.split:
                own_cols += cols
                _move(_KEEP, partials[j], (place,), traits)
            else:
                rank = scheduler.rank_of(member.neighbour, owner, schedule)
                there = (ptx.in_peer(place, rank), ptx.in_peer(received, rank), cols)
                _move(_SEND, partials[j], there, traits)
            owner += 1
            if owner == schedule.splits:
                owner, slot = 0, slot + 1

    if thread.warp == 0 and ptx.is_elected():
        ptx.arrive_expecting(received, own_cols * _COLUMN_BYTES * (schedule.splits - 1))
    ptx.wait(received, 0)


@gluon.jit
def _fetch(place: gl.tensor, traits: gl.constexpr) -> gl.tensor:
    each: gl.constexpr = traits.per_thread
    asm: gl.constexpr = _for_each_piece(_FETCH, 0, each)
    constraints: gl.constexpr = ptx.repeated(f"{each}f", f"{each}r")
    operands = (filled_with(place, traits),)
    return gl.inline_asm_elementwise(asm, constraints, operands, gl.float32, False, each)


@gluon.jit
def _move(piece: gl.constexpr, sums: gl.tensor, numbers: gl.tuple, traits: gl.constexpr) -> None:
    """Its results are unused bytes, four to a register."""
    each: gl.constexpr = traits.per_thread
    asm: gl.constexpr = _for_each_piece(piece, each // 4, each)
    constraints: gl.constexpr = ptx.repeated(f"{each // 4}r", f"{each}f {each * len(numbers)}r")
    operands = [filled_with(x, traits) for x in numbers]
    gl.inline_asm_elementwise(asm, constraints, [sums] + operands, gl.int8, False, each)  # noqa: RUF005


@gluon.constexpr_function
def _for_each_piece(asm: str, first_sum: int, each: int) -> str:
    """The operands are the sums, and then each scalar repeated `each` times."""
    numbers = [f"${first_sum + each * i}" for i in (1, 2, 3)]

    def piece(col: int) -> str:
        sums = ", ".join(f"${first_sum + col // 2 + j}" for j in range(4))
        return asm.format(*numbers, sums=f"{{{sums}}}", offset=col * _COLUMN_BYTES.value, col=col)

    return "".join(map(piece, range(0, 2 * each, 8)))


@gluon.jit
def _offset(thread: Thread) -> gl.tensor:
    return (thread.warp * 32 + thread.lane) * 16
