"""A subtile is 64 rows by 32 or 8 columns of a consumer's accumulators, in wgmma's layout.

Consumers that share a partition each have 64 rows of the same tensor, but run independently.
Nothing may move elements between threads, so only elementwise operations are used on it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.kernels.hopper.cluster import ptx
from triton_gemm.kernels.resources import WGMMA_ROWS

ROWS = gl.constexpr(WGMMA_ROWS)
_FIRST_BARRIER = gl.constexpr(8)  # Triton numbers its own from 0, with one for each partition


class Thread(NamedTuple):
    consumer: Any
    warp: Any  # within the consumer
    lane: Any


@gluon.jit
def this_thread() -> Thread:
    warp = ptx.warp()  # the producers' warpgroup comes first
    return Thread((warp >> 2) - 1, warp & 3, ptx.read("%laneid"))


@gluon.jit
def sync_consumer(thread: Thread) -> None:
    ptx.run("bar.sync $1, 128;", ",r", (_FIRST_BARRIER + thread.consumer,))


@gluon.jit
def filled_with(value: gl.tensor, traits: gl.constexpr) -> gl.tensor:
    """Inline assembly takes operands of one shape, so a thread's number becomes a subtile."""
    cols: gl.constexpr = traits.subtile_n
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, cols, 16])
    return value + gl.zeros((16 * gl.num_warps(), cols), value.dtype, layout)


@gluon.jit
def own_cols(traits: gl.constexpr) -> gl.tensor:
    """The subtile's column numbers, from 0."""
    like = filled_with(gl.to_tensor(0), traits)
    return gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))


@gluon.jit
def rows_from(first: gl.tensor, traits: gl.constexpr) -> gl.tensor:
    """A column of the subtile's row numbers."""
    like = filled_with(first, traits)
    return (
        first + (gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout)) % ROWS)[:, None]
    )
