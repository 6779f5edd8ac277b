"""The ring of stages in shared memory, through which the loader feeds the consumers.

Each stage has two barriers: `full`, which TMA signals when the bytes have landed, and `empty`,
which the consumers signal when they have read them. A program counts the stages that it has used,
and that `position` gives the stage and the lap.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from triton_gemm.kernels.hopper.gluon import blocks, scales


class Ring(NamedTuple):
    a: gl.shared_memory_descriptor  # a block for each stage and each consumer that shares it
    b: gl.tuple  # for each accumulator, a block for each stage
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    turn: gl.shared_memory_descriptor  # whose go it is, when consumers take tiles in turn
    landed: gl.shared_memory_descriptor  # for each consumer's strips of a staged matrix
    scales: gl.tuple  # of a's and b's blocks


@gluon.jit
def allocate(a: gl.tuple, b: gl.tuple, design: gl.constexpr, scale: gl.constexpr) -> Ring:
    ring = Ring(
        blocks.allocate(a[0], design.num_stages * design.sharers, design.row_ways),
        [blocks.allocate(piece[0], design.num_stages, design.col_ways) for piece in b],
        _barriers(design.num_stages, arrivals=1),
        _barriers(design.num_stages, arrivals=design.sharers),
        # The compiler would give unused barriers' memory to data, which they could then overwrite.
        _barriers(2, arrivals=1) if design.turns else (),
        _barriers(design.consumers * design.all_strips, arrivals=1) if design.staged != "" else (),
        scales.allocate(design, scale),
    )
    hopper.fence_async_shared()  # TMA must see the barriers' first state
    return ring


@gluon.jit
def landing(ring: Ring, consumer: gl.constexpr, design: gl.constexpr) -> gl.tuple:
    barriers = ()
    if design.staged != "":
        for i in gl.static_range(gl.constexpr(design.all_strips)):
            barriers += (ring.landed.index(consumer * design.all_strips + i),)
    return barriers


@gluon.jit
def wait_until_empty(ring: Ring, position: gl.tensor, design: gl.constexpr) -> gl.tensor:
    stage, lap = _place(position, design)
    mbarrier.wait(ring.empty.index(stage), lap ^ 1)  # passes at once on the first lap
    return stage


@gluon.jit
def wait_until_full(ring: Ring, position: gl.tensor, design: gl.constexpr) -> gl.tensor:
    stage, lap = _place(position, design)
    mbarrier.wait(ring.full.index(stage), lap)
    return stage


@gluon.jit
def release(ring: Ring, position: gl.tensor, valid: gl.tensor, design: gl.constexpr) -> None:
    stage, _ = _place(position, design)
    mbarrier.arrive(ring.empty.index(stage), pred=valid)


@gluon.jit
def _place(position: gl.tensor, design: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The stage, and whether the lap is odd."""
    lap = position.to(gl.uint32) // design.num_stages
    return position - lap.to(gl.int32) * design.num_stages, lap.to(gl.int32) & 1


@gluon.jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(barriers.index(i), arrivals)
    return barriers
