"""The pipeline of stages in shared memory, through which the producer feeds the consumers.

Each stage has two barriers: `full`, which TMA signals when the bytes have landed, and `empty`,
which the consumers signal when they have read them. A program counts the stages that it has used,
and that `position` gives the stage and the phase of its barriers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from triton_gemm.kernels.hopper.gluon import blocks, scale_loads
from triton_gemm.kernels.hopper.gluon.arguments import Operands, Source


class Pipeline(NamedTuple):
    a: gl.shared_memory_descriptor  # a block for each stage and each cooperating consumer
    b: gl.tuple  # for each accumulator, a block for each stage
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    turn: gl.shared_memory_descriptor  # in ping-pong, which consumer may use the tensor cores
    landed: gl.shared_memory_descriptor  # for each consumer's subtiles of a staged input
    scales: gl.tuple  # buffers for a's and b's block scales, or ()


@gluon.jit
def allocate_pipeline(operands: Operands, traits: gl.constexpr) -> Pipeline:
    staged_subtiles: gl.constexpr = traits.roles.consumers * traits.store.all_subtiles
    pipeline = Pipeline(
        blocks.allocate(operands.a[0], traits.stages * traits.cooperating, traits.row_products),
        [blocks.allocate(piece[0], traits.stages, traits.col_products) for piece in operands.b],
        _barriers(traits.stages, arrivals=1),
        _barriers(traits.stages, arrivals=traits.cooperating),
        # The compiler would give unused barriers' memory to data, which they could then overwrite.
        _barriers(2, arrivals=1) if traits.ping_pong else (),
        _barriers(staged_subtiles, arrivals=1) if traits.store.staged >= 0 else (),
        scale_loads.allocate(traits),
    )
    hopper.fence_async_shared()  # TMA must see the barriers' first state
    return pipeline


@gluon.jit
def wait_until_empty(pipeline: Pipeline, position: gl.tensor, traits: gl.constexpr) -> gl.tensor:
    stage, phase = _stage_and_phase(position, traits)
    mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)  # passes at once on a stage's first use
    return stage


@gluon.jit
def fill(
    pipeline: Pipeline,
    stage: gl.tensor,
    operands: Operands,
    source: Source,
    matrices: gl.tuple,
    traits: gl.constexpr,
) -> None:
    """Start the copies into an empty stage. `matrices` has a's batch indices and b's."""
    tile, full = source.tile, pipeline.full.index(stage)
    # TMA is slower at zeros than at data. So where the tile could not shift, a consumer whose rows
    # are all past the edge gets the last real block again, and its store drops the result.
    last_row = tile.row + (tile.end - 1 - tile.row) // traits.store.rows * traits.store.rows
    mbarrier.expect(full, traits.stage_bytes)
    for i in gl.static_range(gl.constexpr(traits.cooperating)):
        block = pipeline.a.index(stage * traits.cooperating + i)
        corner = (gl.minimum(tile.row + i * traits.store.rows, last_row), source.depth)
        blocks.load(operands.a, matrices[0], corner, traits.mma.a_transposed, full, block)
    for i in gl.static_range(len(operands.b)):
        block = pipeline.b[i].index(stage)
        corner = (source.depth, tile.col + i * (traits.widths[0] // traits.col_products))
        blocks.load(operands.b[i], matrices[1], corner, traits.mma.b_transposed, full, block)


@gluon.jit
def wait_until_full(pipeline: Pipeline, position: gl.tensor, traits: gl.constexpr) -> gl.tensor:
    stage, phase = _stage_and_phase(position, traits)
    mbarrier.wait(pipeline.full.index(stage), phase)
    return stage


@gluon.jit
def a_block(
    pipeline: Pipeline, stage: gl.tensor, consumer: gl.constexpr, traits: gl.constexpr
) -> gl.shared_memory_descriptor:
    return pipeline.a.index(stage * traits.cooperating + consumer % traits.cooperating)


@gluon.jit
def release(
    pipeline: Pipeline, position: gl.tensor, valid: gl.tensor, traits: gl.constexpr
) -> None:
    stage, _ = _stage_and_phase(position, traits)
    mbarrier.arrive(pipeline.empty.index(stage), pred=valid)


@gluon.jit
def wait_for_turn(
    pipeline: Pipeline, units_done: gl.tensor, consumer: gl.constexpr, traits: gl.constexpr
) -> None:
    """Ping-pong's order. A barrier shows only its phase's parity, so an early wait could pass."""
    if traits.ping_pong:
        # Unit 0 starts at once. Units 1 and 2 follow their barriers' phase 0, and 3 and 4 phase 1.
        mbarrier.wait(pipeline.turn.index(consumer), ((units_done + 3) // 2) % 2)


@gluon.jit
def pass_turn(pipeline: Pipeline, consumer: gl.constexpr, traits: gl.constexpr) -> None:
    if traits.ping_pong:
        mbarrier.arrive(pipeline.turn.index(1 - consumer))


@gluon.jit
def _stage_and_phase(position: gl.tensor, traits: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    rounds = position.to(gl.uint32) // traits.stages
    return position - rounds.to(gl.int32) * traits.stages, rounds.to(gl.int32) & 1


@gluon.jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(barriers.index(i), arrivals)
    return barriers
