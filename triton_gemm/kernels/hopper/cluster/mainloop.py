"""A consumer's loop over K, written in PTX so that wgmma can be any multiple of 8 wide.

Triton's tensors have power-of-two sides, and wgmma's width is part of the instruction. So the
assembly has one short loop for each width, and jumps to the launch's. All the loops accumulate in
the same registers, of which a narrow one uses only the first.
"""

import functools
import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.kernels.hopper.cluster import (
    geometry,
    instructions,
    memory,
    packed_mainloop,
    ptx,
    scheduler,
)
from triton_gemm.kernels.hopper.cluster.instructions import Inputs
from triton_gemm.kernels.hopper.cluster.scheduler import Member, Schedule
from triton_gemm.kernels.hopper.cluster.subtiles import ROWS, Thread, filled_with
from triton_gemm.kernels.hopper.cluster.traits import ClusterTraits

_ADDRESS_MASK = gl.constexpr(2**18 - 1)  # the bits above it name the program in its cluster

_MAINLOOP = """{{
    .reg .pred p, is_later, goes_on, releases;
    .reg .b32 step, stage, phase, barrier, in_use, a_low, b_low, low;
    .reg .b64 a, b;
    mov.u32 step, 0;
    mov.u32 in_use, 0;
    mov.u32 stage, {first_stage};
    mov.u32 phase, {first_phase};
    setp.ne.u32 is_later, step, 0;
    setp.ne.u32 releases, {releases}, 0;
    {clear}
    {prologue}
    {jump}
    {loops}
DONE:
}}"""

_LOOP = """
WIDTH_{this_width}:
    .pragma "nounroll";
    {{ .reg .f32 partial<{this_width}>;
    {wait}
    mad.lo.u32 a_low, stage, {stage_size}, {a};
    mad.lo.u32 b_low, stage, {stage_size}, {b};
    {wgmmas}
    {end_of_step} }}
    {next_step}
    @goes_on bra.uni WIDTH_{this_width};

    {end_of_loop}
    bra.uni DONE;
"""

# A step's wgmmas run while the next step's are issued, and its stage is released after that.
_END_OF_STEP = """
    wgmma.wait_group.sync.aligned 1;
    and.pred p, is_later, releases;
    @p mbarrier.arrive.shared::cluster.b64 _, [in_use];
    mad.lo.u32 in_use, stage, 8, {empty};
"""
_END_OF_LOOP = """
    {pass_turn}
    wgmma.wait_group.sync.aligned 0;
    @releases mbarrier.arrive.shared::cluster.b64 _, [in_use];
"""
# Each step's FP8 sums are promoted (`scales.py`). Meanwhile another consumer has the tensor cores.
_END_OF_PROMOTED_STEP = """
    wgmma.wait_group.sync.aligned 0;
    mad.lo.u32 in_use, stage, 8, {empty};
    @releases mbarrier.arrive.shared::cluster.b64 _, [in_use];
    {additions}
"""


class _Operands(NamedTuple):
    width: Any
    steps: Any
    first_stage: Any
    first_phase: Any
    stages: Any
    stage_size: Any  # like `b`, in the units of a descriptor: 16 bytes
    b: Any  # its block in stage 0
    full: Any  # stage 0's barriers
    empty: Any  # in the neighbour that this thread signals
    releases: Any  # whether it has one
    other_turn: Any


@dataclass(frozen=True, repr=False)
class Assembly:
    text: str
    constraints: str
    results: tuple[gl.dtype, ...]

    def __repr__(self) -> str:  # Triton puts it in function names, and in its cache's key
        return hashlib.sha256(self.text.encode()).hexdigest()


@gluon.jit
def multiply(
    sums: gl.tuple, units_done: gl.tensor, thread: Thread, member: Member,
    schedule: Schedule, loop: gl.constexpr, traits: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The accumulators, as subtiles: from left to right, for each block of 64 rows.

    They start as `sums`, if there are any.
    """
    position = units_done * member.steps
    rounds = (position.to(gl.uint32) // schedule.stages.to(gl.uint32)).to(gl.int32)
    stage_0 = memory.at(memory.DATA) & _ADDRESS_MASK
    # A wgmma is the whole warpgroup's, so one thread can tell each neighbour that it has ended.
    releases = (thread.lane == 0 and thread.warp < 1 << schedule.sharing_bits).to(gl.int32)
    neighbour = scheduler.rank_of(thread.warp * releases, member.split, schedule)
    inputs = _Operands(
        schedule.width, member.steps, position - rounds * schedule.stages, rounds & 1,
        schedule.stages, schedule.stage_bytes >> 4,
        stage_0 + traits.a_bytes >> 4,
        memory.at(memory.FULL), ptx.in_peer(memory.at(memory.EMPTY), neighbour), releases,
        memory.at(memory.TURN + memory.BARRIER * (1 - thread.consumer)),
    )  # fmt: skip
    if traits.packing is None:  # a's descriptor
        of_a = (stage_0 + first_row(thread, traits) * memory.ROW_BYTES >> 4,)
    else:
        of_a = packed_mainloop.operands(thread, schedule.stage_bytes, traits)
    if traits.ping_pong:
        # Unit 0 starts at once. Units 1 and 2 follow their barriers' phase 0, and 3 and 4 phase 1.
        turn = memory.at(memory.TURN + memory.BARRIER * thread.consumer)
        ptx.wait(turn, (units_done + 3) >> 1 & 1)
    return gl.inline_asm_elementwise(
        loop.text,
        loop.constraints,
        [filled_with(x, traits) for x in inputs] + [filled_with(x, traits) for x in of_a] + sums,
        _results(loop),
        False,
        traits.per_thread,
    )


@gluon.jit
def first_row(thread: Thread, traits: gl.constexpr) -> gl.tensor:
    """Of the consumer's part of a tile."""
    return thread.consumer * (0 if traits.ping_pong else traits.blocks * ROWS)


@gluon.constexpr_function
def _results(loop: Assembly) -> tuple[gl.dtype, ...]:
    return loop.results


@functools.cache
def assembly(traits: ClusterTraits) -> Assembly:
    # The operands are the accumulators, and then each input once for each element of a subtile.
    # Any starting sums come last.
    subtiles, each = traits.blocks * traits.across, traits.per_thread
    names = _Operands._fields + (packed_mainloop.INPUTS if traits.packing else ("a",))
    inputs = {name: f"${(subtiles + i) * each}" for i, name in enumerate(names)}
    count, first_sum = subtiles * each, (subtiles + len(names)) * each
    starts = [
        f"${first_sum + i}" if traits.starts_from_addend else "0f00000000" for i in range(count)
    ]
    loop = packed_mainloop.loop if traits.packing else _loop
    text = _MAINLOOP.format(
        prologue=packed_mainloop.prologue(inputs, traits) if traits.packing else "",
        # Even where the first wgmma ignores them: ptxas would serialise if they were undefined.
        clear="".join(f"mov.f32 ${i}, {x};" for i, x in enumerate(starts)),
        jump=_jump(traits.widths, inputs["width"]),
        loops="".join(loop(width, inputs, traits) for width in traits.widths),
        **inputs,
    )
    given = f"{len(inputs) * each}r" + f" {count}f" * traits.starts_from_addend
    constraints = ptx.repeated(f"{count}f", given)
    return Assembly(text, constraints, (gl.float32,) * subtiles)


def _loop(width: int, inputs: Inputs, traits: ClusterTraits) -> str:
    if traits.scaling.promotes:
        additions = "".join(f"add.rn.f32 ${i}, ${i}, partial{i};" for i in range(width // 2))
        end_of_step, end_of_loop = _END_OF_PROMOTED_STEP.format(additions=additions, **inputs), ""
    else:
        pass_turn = f"mbarrier.arrive.shared::cta.b64 _, [{inputs['other_turn']}];"
        end_of_step = _END_OF_STEP.format(**inputs)
        end_of_loop = _END_OF_LOOP.format(pass_turn=pass_turn * traits.ping_pong)
    wgmmas = "".join(
        instructions.descriptor("a", block * instructions.BOX_BYTES, k_bytes, traits.a_in_boxes)
        + instructions.descriptor("b", 0, k_bytes, traits.b_in_boxes)
        + instructions.wgmma(width, block, "a", k_bytes == 0, traits)
        for k_bytes in range(0, geometry.ROW_BYTES, instructions.DEPTH_BYTES)
        for block in range(traits.blocks)
    )
    return _LOOP.format(
        this_width=width, wait=instructions.wait_until_full(inputs),
        wgmmas=instructions.as_a_group(wgmmas), end_of_step=end_of_step,
        next_step=instructions.next_step(inputs), end_of_loop=end_of_loop, **inputs,
    )  # fmt: skip


def _jump(widths: range, width: str) -> str:
    """A binary search for the loop."""
    if len(widths) == 1:
        return f"bra.uni WIDTH_{widths[0]};\n"
    narrow, wide = widths[: len(widths) // 2], widths[len(widths) // 2 :]
    test = f"setp.ge.u32 p, {width}, {wide[0]}; @p bra.uni FROM_{wide[0]};\n"
    return f"{test}{_jump(narrow, width)}FROM_{wide[0]}: {_jump(wide, width)}"
