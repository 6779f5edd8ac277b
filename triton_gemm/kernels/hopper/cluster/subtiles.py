"""A subtile is 64 rows by 8, 32 or 64 columns of a consumer's accumulators, in wgmma's layout.

Consumers that share a partition each have 64 rows of the same tensor, but run independently.
Nothing may move elements between warps, so it takes only elementwise steps and row reductions.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.kernels.arithmetic import halves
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
    shape: gl.constexpr = (16 * gl.num_warps(), traits.subtile_n)
    return value + gl.zeros(shape, value.dtype, _layout(gl.num_warps(), traits.subtile_n))


@gluon.jit
def in_pieces(subtile: gl.tensor, cols: gl.constexpr) -> gl.tuple:
    """Of so many columns each. Every element stays in its register."""
    if subtile.shape[1] == cols:
        return (subtile,)
    else:
        return [gl.convert_layout(x, _layout(gl.num_warps(), cols), True) for x in halves(subtile)]


@gluon.constexpr_function
def _layout(warps: int, cols: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, cols, 16])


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
