"""The producers' copies for a quantised weight: warp 0 has the weight, and warp 1 the tokens.

A stage holds one block of each of the tile's panels, and then two boxes of tokens. With a gate, its
two blocks are the same panel of both weights.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.kernels.hopper.cluster import ptx
from triton_gemm.kernels.hopper.cluster.memory import ROW_BYTES
from triton_gemm.kernels.hopper.cluster.scheduler import Member
from triton_gemm.kernels.packed import DEPTH, PANEL


class Weights(NamedTuple):
    pointers: Any  # two with a gate
    last_panel: Any
    steps: Any  # the blocks of a panel


@gluon.jit
def prefetch(
    weights: Weights, start: gl.tensor, member: Member, steps: gl.tensor, traits: gl.constexpr
) -> None:
    """A panel's blocks are contiguous, so one instruction asks for many steps."""
    size = gl.minimum(steps, member.steps) * traits.packing.block_bytes
    for panel in gl.static_range(traits.block_m // PANEL):
        ptx.prefetch_bytes(_block(weights, start, panel, member.first_step, traits), size)


@gluon.jit
def load_weights(
    weights: Weights, start: gl.tensor, step: gl.tensor, stage: gl.tensor, full: gl.tensor,
    policy: gl.tensor, traits: gl.constexpr,
) -> None:  # fmt: skip
    size: gl.constexpr = traits.packing.block_bytes
    for panel in gl.static_range(traits.block_m // PANEL):
        source = _block(weights, start, panel, step, traits)
        ptx.load_bytes(stage + panel * size, source, gl.to_tensor(size), full, policy)


@gluon.jit
def load_tokens(
    source: gl.tensor, start: gl.tensor, step: gl.tensor, block: gl.tensor, full: gl.tensor,
    policy: gl.tensor, others: gl.tensor, ranks: gl.tensor, width: gl.tensor,
) -> None:  # fmt: skip
    for box in gl.static_range(2):
        target, x = block + box * width * ROW_BYTES, step * DEPTH + box * (DEPTH // 2)
        ptx.load_for_all(target, source, x, start, full, policy, others, ranks)


@gluon.jit
def _block(
    weights: Weights, start: gl.tensor, panel: gl.constexpr, step: gl.tensor, traits: gl.constexpr
) -> gl.tensor:
    """A bulk copy is not clipped, so a panel past the edge reads the last one again."""
    count: gl.constexpr = len(weights.pointers)
    number = gl.minimum(start // (PANEL * count) + panel // count, weights.last_panel)
    blocks = number.to(gl.int64) * weights.steps + step
    return weights.pointers[panel % count].to(gl.int64) + blocks * traits.packing.block_bytes
