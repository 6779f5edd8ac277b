"""Fetches what the epilogue adds while the products run, so that it waits for no memory.

A bias waits in spare registers. A whole matrix comes by TMA, into the buffers through which the
same strips will leave: read by pointers, in wgmma's layout, each warp would touch eight cache lines
at a time, and take shared memory's bandwidth from the other consumer's products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from triton_gemm.kernels import epilogue
from triton_gemm.kernels.hopper.gluon import blocks, mainloop, subtiles


@gluon.jit
def first_biases(
    terms: gl.tuple, tile: gl.tuple, design: gl.constexpr, recipe: gl.constexpr
) -> gl.tuple:
    biases = ()
    if design.biases_ahead:
        pieces = subtiles.cut(mainloop.zeros(design), design)  # for their layouts
        for i in gl.static_range(gl.constexpr(design.biases_ahead)):
            biases += (bias(terms, pieces, i, tile, design, recipe),)
    return biases


@gluon.jit
def bias(
    terms: gl.tuple,
    pieces: gl.tuple,
    i: gl.constexpr,
    tile: gl.tuple,
    design: gl.constexpr,
    recipe: gl.constexpr,
) -> gl.tensor:
    form: gl.constexpr = recipe.addend
    return epilogue.load(terms[0], form, subtiles.place(pieces, i, tile, design))


@gluon.jit
def request_first(
    staging: gl.tuple, buffers: gl.tuple, tile: gl.tuple, design: gl.constexpr
) -> None:
    """A strip for each buffer. `staging` is the descriptors, and a barrier for each strip."""
    tma.store_wait(0)
    for i in gl.static_range(gl.constexpr(design.store_buffers)):
        _request(staging, buffers, i, tile, design)
    if design.last_strip_n:
        _request(staging, buffers, gl.constexpr(design.strips), tile, design)


@gluon.jit
def request_next(
    staging: gl.tuple, buffers: gl.tuple, stored: gl.constexpr, tile: gl.tuple, design: gl.constexpr
) -> None:
    """The strip that follows strip `stored` into its buffer."""
    if stored + design.store_buffers < design.strips:
        tma.store_wait(0)
        _request(staging, buffers, stored + design.store_buffers, tile, design)


@gluon.jit
def take(
    staging: gl.tuple,
    buffers: gl.tuple,
    i: gl.constexpr,
    tiles_stored: gl.tensor,
    like: gl.tensor,
    design: gl.constexpr,
) -> gl.tensor:
    mbarrier.wait(staging[1][i], tiles_stored & 1)
    buffer = blocks.as_matrix(subtiles.buffer(buffers, i, design), design.out_transposed)
    return buffer.load(like.type.layout)


@gluon.jit
def _request(
    staging: gl.tuple, buffers: gl.tuple, i: gl.constexpr, tile: gl.tuple, design: gl.constexpr
) -> None:
    sources, landed = staging
    matrix, row, col = tile
    source, corner = sources[0 if i < design.strips else 1], (row, col + i * design.strip_n)
    mbarrier.expect(landed[i], source.block_type.nbytes)
    buffer = subtiles.buffer(buffers, i, design)
    blocks.load((source,), matrix, corner, design.out_transposed, landed[i], buffer)
