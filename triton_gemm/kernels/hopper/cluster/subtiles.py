"""A subtile is 64 rows by 32 columns of a consumer's accumulators, in wgmma's layout.

Consumers that share a partition each have 64 rows of the same tensor, but run independently.
Nothing may move elements between threads, so only elementwise operations are used on it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.kernels.hopper.cluster import geometry, ptx
from triton_gemm.kernels.resources import WGMMA_ROWS

ROWS, COLS = gl.constexpr(WGMMA_ROWS), gl.constexpr(geometry.SUBTILE_N)
PER_THREAD = ROWS * COLS // 128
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
def filled_with(value: gl.tensor) -> gl.tensor:
    """Inline assembly takes operands of one shape, so a thread's number becomes a subtile."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, COLS, 16])
    return value + gl.zeros((16 * gl.num_warps(), COLS), value.dtype, layout)


@gluon.jit
def rows_from(first: gl.tensor) -> gl.tensor:
    """A column of the subtile's row numbers."""
    like = filled_with(first)
    return (
        first + (gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout)) % ROWS)[:, None]
    )
