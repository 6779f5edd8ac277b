"""The wgmma main loops: one accumulates all of K in the tensor cores, one promotes each block."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from triton_gemm.kernels.hopper.gluon import blocks, scale_loads
from triton_gemm.kernels.hopper.gluon.arguments import Operands, Source, Work
from triton_gemm.kernels.hopper.gluon.blocks import compute_now, zero_accumulators
from triton_gemm.kernels.hopper.gluon.pipeline import (
    Pipeline,
    a_block,
    fill,
    pass_turn,
    release,
    wait_until_empty,
    wait_until_full,
)
from triton_gemm.kernels.scales import BLOCK, promote


@gluon.jit
def load(
    pipeline: Pipeline, position: gl.tensor, operands: Operands, source: Source,
    stages: gl.tensor, args: gl.tuple, traits: gl.constexpr,
) -> None:  # fmt: skip
    stage = wait_until_empty(pipeline, position, traits)
    if len(pipeline.scales) > 0:
        full = pipeline.full.index(stage)
        scale_loads.request(pipeline.scales, args, source, stage, full, traits)
    fill(pipeline, stage, operands, source, (source.matrix, source.matrix), traits)


@gluon.jit
def multiply(
    pipeline: Pipeline, position: gl.tensor, work: Work,
    args: gl.tuple, traits: gl.constexpr, consumer: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    accumulators, steps = zero_accumulators(traits), work.last_step - work.first_step
    lag: gl.constexpr = traits.mma.steps_in_flight
    per_register: gl.constexpr = 32 // pipeline.a.dtype.primitive_bitwidth
    gl.assume(steps > 0)
    for step in range(steps):
        stage = wait_until_full(pipeline, position + step, traits)
        a = blocks.as_matrix(a_block(pipeline, stage, consumer, traits), traits.mma.a_transposed)
        if traits.mma.a_in_registers:
            a = a.load(gl.DotOperandLayout(0, accumulators[0].type.layout, per_register))
        issued = ()
        for i in gl.static_range(len(accumulators)):
            acc = accumulators[i]
            if traits.mma.a_in_registers:
                a = gl.convert_layout(a, gl.DotOperandLayout(0, acc.type.layout, per_register))
            b = blocks.as_matrix(pipeline.b[i].index(stage), traits.mma.b_transposed)
            issued += (hopper.warpgroup_mma(a, b, acc, use_acc=step > 0, is_async=True),)
        accumulators = _wait(lag * len(issued), issued)
        release(pipeline, position + step - lag, step >= lag, traits)

    pass_turn(pipeline, consumer, traits)
    if lag:
        accumulators = _wait(0, accumulators)
        release(pipeline, position + steps - 1, True, traits)
    return accumulators


@gluon.jit
def multiply_promoting(
    pipeline: Pipeline, position: gl.tensor, work: Work,
    args: gl.tuple, traits: gl.constexpr, consumer: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """While one consumer promotes an accumulator, another keeps the tensor cores busy."""
    gl.static_assert(not traits.ping_pong, "only `multiply` passes the turn on")
    totals, steps = zero_accumulators(traits), work.last_step - work.first_step
    per_step: gl.constexpr = traits.block_k // BLOCK
    dtype: gl.constexpr = gl.int32 if pipeline.a.dtype == gl.int8 else gl.float32
    gl.assume(steps > 0)
    for step in range(steps):
        stage = wait_until_full(pipeline, position + step, traits)
        for block in gl.static_range(per_step):
            a = _along_k(a_block(pipeline, stage, consumer, traits), block)
            updated = ()
            for i in gl.static_range(len(totals)):
                if i > 0:  # passes at once, but ptxas moves no wgmma up across its branch
                    wait_until_full(pipeline, position + step, traits)
                b = _along_k(pipeline.b[i].index(stage), block).permute((1, 0))
                partial = gl.zeros_like(totals[i], dtype=dtype)
                issued = hopper.warpgroup_mma(a, b, partial, use_acc=False, is_async=True)
                place = stage * per_step + block
                scale = scale_loads.of_block(pipeline.scales, place, consumer, i, totals[i], traits)
                partial = hopper.warpgroup_mma_wait(0, deps=(issued,))
                if block == per_step - 1 and i == len(totals) - 1:
                    release(pipeline, position + step, True, traits)
                # If the next wgmma started first, two partial sums would be alive, and spill.
                updated += (compute_now(promote(totals[i], partial, scale)),)
            totals = updated
    return totals


@gluon.jit
def _along_k(
    stage: gl.shared_memory_descriptor, block: gl.constexpr
) -> gl.shared_memory_descriptor:
    matrix = blocks.as_matrix(stage, False)
    if matrix.shape[1] > BLOCK:
        matrix = matrix.slice(block * BLOCK, BLOCK, 1)
    return matrix


@gluon.jit
def _wait(pending: gl.constexpr, accumulators: gl.tuple) -> gl.tuple:
    ready = hopper.warpgroup_mma_wait(pending, deps=accumulators)
    if len(accumulators) == 1:
        return (ready,)
    else:
        return ready[0], ready[1]
