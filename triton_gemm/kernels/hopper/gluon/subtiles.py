"""Splits a consumer's accumulators into the epilogue's subtiles, and says where each lies.

A thread keeps the elements that wgmma gave it, so an epilogue moves nothing between threads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.kernels.arithmetic import halves
from triton_gemm.kernels.epilogue import Place
from triton_gemm.kernels.hopper import edges
from triton_gemm.kernels.hopper.gluon.arguments import Buffers, Tile


@gluon.jit
def split(accumulators: gl.tuple, traits: gl.constexpr) -> gl.tuple:
    """From left to right. Each subtile is a tuple, with a tensor for each of the products."""
    pieces = ()
    for i in gl.static_range(len(accumulators)):
        pieces += _split(_products(accumulators[i], traits), traits.store.subtile_n)
    return pieces


@gluon.jit
def place(pieces: gl.tuple, i: gl.constexpr, tile: Tile, traits: gl.constexpr) -> Place:
    rows = _indices(tile.row, pieces[i][0], 0)
    cols = _indices(tile.col + i * traits.store.subtile_n, pieces[i][0], 1)
    return Place(tile.matrix, rows[:, None], cols[None, :], gl.to_tensor(True))


@gluon.jit
def buffer(buffers: Buffers, i: gl.constexpr, traits: gl.constexpr) -> gl.shared_memory_descriptor:
    """The buffer from which TMA stores subtile `i`. A narrow last subtile has its own."""
    if i < traits.store.subtiles:
        return buffers.subtiles[0].index(i % traits.store.buffers)
    else:
        return buffers.subtiles[1].index(0)


@gluon.jit
def _products(accumulator: gl.tensor, traits: gl.constexpr) -> gl.tuple:
    """With a gate, half of the accumulator is the product with each weight."""
    if traits.col_products == 2:
        return halves(accumulator)
    elif traits.row_products == 2:  # each warp has rows of one half only
        paired: gl.constexpr = gl.BlockedLayout([1, 1, 2], [32, 1, 1], [1, 4, 1], [2, 0, 1])
        pairs = accumulator.reshape(2, traits.store.rows, accumulator.shape[1]).permute(1, 2, 0)
        return gl.convert_layout(pairs, paired).split()
    else:
        return (accumulator,)


@gluon.jit
def _split(products: gl.tuple, width: gl.constexpr) -> gl.tuple:
    if products[0].shape[1] <= width:
        return (products,)
    else:
        pairs = [halves(product) for product in products]
        return _split([x[0] for x in pairs], width) + _split([x[1] for x in pairs], width)


@gluon.jit
def _indices(first: gl.tensor, subtile: gl.tensor, dim: gl.constexpr) -> gl.tensor:
    """The subtile's rows or columns. Showing the compiler their alignment widens accesses."""
    layout: gl.constexpr = gl.SliceLayout(1 - dim, subtile.type.layout)
    return first // edges.UNIT * edges.UNIT + gl.arange(0, subtile.shape[dim], layout)
