"""Fetches the epilogue's inputs while the main loop runs, so that the epilogue waits for no memory.

A bias waits in spare registers. A whole matrix is staged: it comes by TMA, into the buffers through
which the same subtiles will leave. Read by pointers, in wgmma's layout, each warp would touch eight
cache lines at a time, and take shared memory's bandwidth from the other consumer's main loop.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from triton_gemm.kernels.epilogue import EpilogueArguments, load_input
from triton_gemm.kernels.hopper.gluon import blocks, subtiles
from triton_gemm.kernels.hopper.gluon.arguments import Buffers, Results, Tile


@gluon.jit
def first_biases(
    tile: Tile, args: EpilogueArguments, epilogue: gl.constexpr, traits: gl.constexpr
) -> gl.tuple:
    """The epilogue's first input, for as many subtiles as there are registers for."""
    biases = ()
    if traits.store.prefetched_biases:
        pieces = subtiles.split(blocks.zero_accumulators(traits), traits)  # for their layouts
        for i in gl.static_range(gl.constexpr(traits.store.prefetched_biases)):
            biases += (load_input(args, 0, epilogue, subtiles.place(pieces, i, tile, traits)),)
    return biases


@gluon.jit
def request_first(
    results: Results, buffers: Buffers, tile: Tile, is_ours: gl.tensor, traits: gl.constexpr
) -> None:
    """Start a load of the staged input into each buffer, if this program is to store the tile."""
    if traits.store.staged >= 0 and is_ours:
        tma.store_wait(0)
        for i in gl.static_range(gl.constexpr(traits.store.buffers)):
            _request(results, buffers, i, tile, traits)
        if traits.store.last_subtile_n:
            _request(results, buffers, traits.store.subtiles, tile, traits)


@gluon.jit
def request_next(
    results: Results, buffers: Buffers, stored: gl.constexpr, tile: Tile, traits: gl.constexpr
) -> None:
    """Once subtile `stored` has left its buffer, load the next staged subtile into that."""
    if traits.store.staged >= 0 and stored + traits.store.buffers < traits.store.subtiles:
        tma.store_wait(0)
        _request(results, buffers, stored + traits.store.buffers, tile, traits)


@gluon.jit
def take_staged(
    results: Results,
    buffers: Buffers,
    i: gl.constexpr,
    tiles_stored: gl.tensor,
    like: gl.tensor,
    traits: gl.constexpr,
) -> gl.tensor:
    mbarrier.wait(buffers.landed[i], tiles_stored & 1)
    buffer = blocks.as_matrix(_buffer_for(results, buffers, i, traits), traits.store.transposed)
    return buffer.load(like.type.layout)


@gluon.jit
def _request(
    results: Results, buffers: Buffers, i: gl.constexpr, tile: Tile, traits: gl.constexpr
) -> None:
    source = results.staged[0 if i < traits.store.subtiles else 1]
    corner = (tile.row, tile.col + i * traits.store.subtile_n)
    mbarrier.expect(buffers.landed[i], source.block_type.nbytes)
    buffer = _buffer_for(results, buffers, i, traits)
    blocks.load((source,), tile.matrix, corner, traits.store.transposed, buffers.landed[i], buffer)


@gluon.jit
def _buffer_for(
    results: Results, buffers: Buffers, i: gl.constexpr, traits: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Where subtile `i` of the staged input lands."""
    if results.staged[0].dtype != gl.int8:
        return subtiles.buffer(buffers, i, traits)
    elif i < traits.store.subtiles:
        halves = blocks.for_bytes(buffers.subtiles[0], results.staged[0])
        return halves.index(2 * (i % traits.store.buffers))
    else:
        return blocks.for_bytes(buffers.subtiles[1], results.staged[1]).index(0)
