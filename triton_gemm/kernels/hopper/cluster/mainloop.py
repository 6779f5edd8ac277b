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

from triton_gemm.kernels.hopper.cluster import geometry, memory, ptx, scheduler
from triton_gemm.kernels.hopper.cluster.scheduler import Member, Schedule
from triton_gemm.kernels.hopper.cluster.subtiles import PER_THREAD, ROWS, Thread, filled_with
from triton_gemm.kernels.hopper.cluster.traits import ClusterTraits

_DEPTH_BYTES = 32  # of one wgmma
_BOX_BYTES = geometry.BOX * geometry.ROW_BYTES  # also those of 64 K-major rows
_ADDRESS_MASK = gl.constexpr(2**18 - 1)  # the bits above it name the program in its cluster
# The high word of a wgmma descriptor: the stride between groups of 8 rows, and a 128-byte swizzle.
_DESCRIPTOR_HIGH = 8 * geometry.ROW_BYTES // 16 | 1 << 30

_MAINLOOP = """{{
    .reg .pred p, is_later, releases;
    .reg .b32 step, stage, phase, barrier, in_use, a_low, b_low, low;
    .reg .b64 a, b;
    mov.u32 step, 0;
    mov.u32 in_use, 0;
    mov.u32 stage, {first_stage};
    mov.u32 phase, {first_phase};
    setp.ne.u32 is_later, step, 0;
    setp.ne.u32 releases, {releases}, 0;
    {zeros}
    {jump}
    {loops}
DONE:
}}"""

_LOOP = """
WIDTH_{this_width}:
    .pragma "nounroll";
    {{ .reg .f32 partial<{this_width}>;
    mad.lo.u32 barrier, stage, 8, {full};
    {wait}
    mad.lo.u32 a_low, stage, {stage_size}, {a};
    mad.lo.u32 b_low, stage, {stage_size}, {b};
    wgmma.fence.sync.aligned;
    {wgmmas}
    wgmma.commit_group.sync.aligned;
    {end_of_step} }}

    add.u32 stage, stage, 1;
    setp.eq.u32 p, stage, {stages};
    selp.u32 stage, 0, stage, p;
    @p xor.b32 phase, phase, 1;
    add.u32 step, step, 1;
    setp.ne.u32 is_later, step, 0;
    setp.ne.u32 p, step, {steps};
    @p bra.uni WIDTH_{this_width};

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


class _Inputs(NamedTuple):
    width: Any
    steps: Any
    first_stage: Any
    first_phase: Any
    stages: Any
    stage_size: Any  # like `a` and `b`, in the units of a descriptor: 16 bytes
    a: Any  # the consumer's block in stage 0
    b: Any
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
    units_done: gl.tensor, thread: Thread, member: Member,
    schedule: Schedule, loop: gl.constexpr, traits: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The accumulators, as subtiles: from left to right, for each block of 64 rows."""
    position = units_done * member.steps
    rounds = (position.to(gl.uint32) // schedule.stages.to(gl.uint32)).to(gl.int32)
    stage_0 = memory.at(memory.DATA) & _ADDRESS_MASK
    # A wgmma is the whole warpgroup's, so one thread can tell each neighbour that it has ended.
    releases = (thread.lane == 0 and thread.warp < 1 << schedule.sharing_bits).to(gl.int32)
    neighbour = scheduler.rank_of(thread.warp * releases, member.split, schedule)
    inputs = _Inputs(
        schedule.width, member.steps, position - rounds * schedule.stages, rounds & 1,
        schedule.stages, schedule.stage_bytes >> 4,
        stage_0 + first_row(thread, traits) * memory.ROW_BYTES >> 4,
        stage_0 + traits.block_m * memory.ROW_BYTES >> 4,
        memory.at(memory.FULL), ptx.in_peer(memory.at(memory.EMPTY), neighbour), releases,
        memory.at(memory.TURN + memory.BARRIER * (1 - thread.consumer)),
    )  # fmt: skip
    if traits.ping_pong:
        # Unit 0 starts at once. Units 1 and 2 follow their barriers' phase 0, and 3 and 4 phase 1.
        turn = memory.at(memory.TURN + memory.BARRIER * thread.consumer)
        ptx.wait(turn, (units_done + 3) >> 1 & 1)
    return gl.inline_asm_elementwise(
        loop.text,
        loop.constraints,
        [filled_with(x) for x in inputs],
        _results(loop),
        False,
        PER_THREAD,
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
    subtiles, each = traits.blocks * traits.across, PER_THREAD.value
    inputs = {name: f"${(subtiles + i) * each}" for i, name in enumerate(_Inputs._fields)}
    text = _MAINLOOP.format(
        # Even where the first wgmma ignores them: ptxas would serialise if they were undefined.
        zeros="".join(f"mov.f32 ${i}, 0f00000000;" for i in range(subtiles * each)),
        jump=_jump(traits.widths, inputs["width"]),
        loops="".join(_loop(width, inputs, traits) for width in traits.widths),
        **inputs,
    )
    constraints = ptx.repeated(f"{subtiles * each}f", f"{len(inputs) * each}r")
    return Assembly(text, constraints, (gl.float32,) * subtiles)


def _loop(width: int, inputs: dict[str, str], traits: ClusterTraits) -> str:
    if traits.scaling.promotes:
        additions = "".join(f"add.rn.f32 ${i}, ${i}, partial{i};" for i in range(width // 2))
        end_of_step, end_of_loop = _END_OF_PROMOTED_STEP.format(additions=additions, **inputs), ""
    else:
        pass_turn = f"mbarrier.arrive.shared::cta.b64 _, [{inputs['other_turn']}];"
        end_of_step = _END_OF_STEP.format(**inputs)
        end_of_loop = _END_OF_LOOP.format(pass_turn=pass_turn * traits.ping_pong)
    depths = range(0, geometry.ROW_BYTES, _DEPTH_BYTES)
    wgmmas = (_wgmma(width, block, k, traits) for k in depths for block in range(traits.blocks))
    return _LOOP.format(
        this_width=width, wait=ptx.waiting("barrier", "phase"), wgmmas="".join(wgmmas),
        end_of_step=end_of_step, end_of_loop=end_of_loop, **inputs,
    )  # fmt: skip


def _wgmma(width: int, block: int, k_bytes: int, traits: ClusterTraits) -> str:
    depth = traits.block_k * _DEPTH_BYTES // geometry.ROW_BYTES
    accumulates = "1" if k_bytes else "0" if traits.scaling.promotes else "is_later"
    targets = ", ".join(_targets(width, block, traits))
    # Only 16-bit operands can be transposed.
    transposes = f", {traits.a_in_boxes:d}, {traits.b_in_boxes:d}" * (depth == 16)
    return (
        _descriptor("a", block * _BOX_BYTES, k_bytes, traits.a_in_boxes)
        + _descriptor("b", 0, k_bytes, traits.b_in_boxes)
        + f"wgmma.mma_async.sync.aligned.m64n{width}k{depth}.f32.{traits.operand_types}"
        + f" {{{targets}}}, a, b, {accumulates}, 1, 1{transposes};\n"
    )


def _targets(width: int, block: int, traits: ClusterTraits) -> list[str]:
    """The registers that a wgmma writes."""
    if traits.scaling.promotes:
        return [f"partial{i}" for i in range(width // 2)]
    return [f"${block * traits.across * PER_THREAD.value + i}" for i in range(width // 2)]


def _descriptor(name: str, offset: int, k_bytes: int, in_boxes: bool) -> str:
    """The low word has the address, and above it the stride from one box to the next."""
    if in_boxes:  # each element of K is a row
        low = (offset + k_bytes // 2 * geometry.ROW_BYTES) // 16 | _BOX_BYTES // 16 << 16
    else:
        low = (offset + k_bytes) // 16
    return f"add.u32 low, {name}_low, {low}; mov.b64 {name}, {{low, {_DESCRIPTOR_HIGH}}};\n"


def _jump(widths: range, width: str) -> str:
    """A binary search for the loop."""
    if len(widths) == 1:
        return f"bra.uni WIDTH_{widths[0]};\n"
    narrow, wide = widths[: len(widths) // 2], widths[len(widths) // 2 :]
    test = f"setp.ge.u32 p, {width}, {wide[0]}; @p bra.uni FROM_{wide[0]};\n"
    return f"{test}{_jump(narrow, width)}FROM_{wide[0]}: {_jump(wide, width)}"
