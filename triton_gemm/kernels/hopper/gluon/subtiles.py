"""Cuts a consumer's sums into the strips that it stores, and says where each lies.

A thread keeps the elements that wgmma gave it, so an epilogue moves nothing between threads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.kernels.arithmetic import halves
from triton_gemm.kernels.hopper import edges


@gluon.jit
def cut(sums: gl.tuple, design: gl.constexpr) -> gl.tuple:
    """From left to right. Each strip is a tuple: its sums, and a gated product's second ones."""
    strips = ()
    for i in gl.static_range(len(sums)):
        strips += _cut(_ways(sums[i], design), design.strip_n)
    return strips


@gluon.jit
def place(strips: gl.tuple, i: gl.constexpr, tile: gl.tuple, design: gl.constexpr) -> gl.tuple:
    """The epilogue's `place` for strip `i`. A tile is (matrix, first row, first column)."""
    matrix, row, col = tile
    rows, cols = _count(row, strips[i][0], 0), _count(col + i * design.strip_n, strips[i][0], 1)
    return matrix, rows[:, None], cols[None, :], True


@gluon.jit
def buffer(buffers: gl.tuple, i: gl.constexpr, design: gl.constexpr) -> gl.shared_memory_descriptor:
    """Through which strip `i` leaves. A narrow one at the end has its own."""
    if i < design.strips:
        return buffers[0].index(i % design.store_buffers)
    else:
        return buffers[1].index(0)


@gluon.jit
def _ways(sums: gl.tensor, design: gl.constexpr) -> gl.tuple:
    """The sums alone, or a gated product's two halves."""
    if design.col_ways == 2:
        return halves(sums)
    elif design.row_ways == 2:  # each warp has rows of one half only
        paired: gl.constexpr = gl.BlockedLayout([1, 1, 2], [32, 1, 1], [1, 4, 1], [2, 0, 1])
        pairs = sums.reshape(2, design.out_rows, sums.shape[1]).permute(1, 2, 0)
        return gl.convert_layout(pairs, paired).split()
    else:
        return (sums,)


@gluon.jit
def _cut(ways: gl.tuple, width: gl.constexpr) -> gl.tuple:
    if ways[0].shape[1] <= width:
        return (ways,)
    else:
        pairs = [halves(way) for way in ways]
        return _cut([pair[0] for pair in pairs], width) + _cut([pair[1] for pair in pairs], width)


@gluon.jit
def _count(first: gl.tensor, strip: gl.tensor, dim: gl.constexpr) -> gl.tensor:
    """The strip's rows or columns. The compiler widens accesses if it sees the unit."""
    layout: gl.constexpr = gl.SliceLayout(1 - dim, strip.type.layout)
    return first // edges.UNIT * edges.UNIT + gl.arange(0, strip.shape[dim], layout)
