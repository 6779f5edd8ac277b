"""Stores a consumer's share of a symmetric product twice: as it is, and transposed.

Both copies come from the same accumulators, so the product is exactly symmetric. Each runs the
epilogue for itself, since an addend need not be. The transposition is free: `stmatrix` does it on
the way to shared memory.

A subtile that crosses the diagonal also holds elements whose mirror images are computed elsewhere.
If both are summed in one order, they have the same bits, and TMA may store them twice. If not, the
subtile leaves by pointers, which have a mask, and that takes microseconds longer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from triton_gemm.kernels.epilogue import EpilogueArguments, in_triangle, run_epilogue
from triton_gemm.kernels.hopper.gluon import blocks, stores, subtiles
from triton_gemm.kernels.hopper.gluon.arguments import Buffers, Results, Tile


@gluon.jit
def store_tile(
    totals: gl.tuple, tile: Tile, results: Results, buffers: Buffers, is_k_split: gl.tensor,
    args: EpilogueArguments, epilogue: gl.constexpr, traits: gl.constexpr,
) -> None:  # fmt: skip
    pieces = subtiles.split(totals, traits)
    if traits.may_store_twice and traits.block_n % traits.store.rows != 0:
        needs_mask = is_k_split  # another tile has some of the mirror images
    else:
        needs_mask: gl.constexpr = not traits.may_store_twice  # type: ignore[no-redef]
    for i in gl.static_range(len(pieces)):
        if tile.col + i * traits.store.subtile_n < tile.row + traits.store.rows:
            for is_mirrored in gl.static_range(2):
                _store_subtile(
                    pieces, i, is_mirrored, needs_mask, tile, results, buffers,
                    args, epilogue, traits,
                )  # fmt: skip


@gluon.jit
def _store_subtile(
    pieces: gl.tuple, i: gl.constexpr, is_mirrored: gl.constexpr, needs_mask: gl.tensor,
    tile: Tile, results: Results, buffers: Buffers,
    args: EpilogueArguments, epilogue: gl.constexpr, traits: gl.constexpr,
) -> None:  # fmt: skip
    triangle: gl.constexpr = "upper" if is_mirrored else "lower"
    out, corner = results.strided, (tile.row, tile.col + i * traits.store.subtile_n)
    target = (corner[1], corner[0]) if is_mirrored else corner
    place = in_triangle(subtiles.place(pieces, i, tile, traits), is_mirrored, len(args.outputs) > 0)
    result = run_epilogue(pieces[i], args, epilogue, place).to(out[0].dtype.element_ty)

    if not traits.store.buffers:
        result = result.T if is_mirrored else result
        stores.store_by_pointers(out, tile.matrix, target, result, triangle, traits)
    else:
        narrow: gl.constexpr = 0 if i < traits.store.subtiles else 1
        transposed: gl.constexpr = traits.store.transposed != is_mirrored
        descriptor = results.mirror[narrow] if is_mirrored else results.out[narrow]
        buffer = blocks.as_block_of(_free_buffer(buffers, 2 * i + is_mirrored, traits), descriptor)
        blocks.as_matrix(buffer, transposed).store(result)
        if not needs_mask or corner[1] + result.shape[1] <= corner[0]:
            hopper.fence_async_shared()
            blocks.store(descriptor, tile.matrix, corner, transposed, buffer)
        else:
            tma.store_wait(0)  # `_free_buffer` counts on each buffer's having gone by TMA
            block = blocks.as_matrix(buffer, False)
            stores.copy_out(out, tile.matrix, target, block, triangle, traits)


@gluon.jit
def _free_buffer(
    buffers: Buffers, earlier: gl.constexpr, traits: gl.constexpr
) -> gl.shared_memory_descriptor:
    """For the store that follows `earlier` others of this tile. A narrow subtile has its own."""
    is_narrow: gl.constexpr = earlier >= 2 * traits.store.subtiles
    if earlier == 0 or (is_narrow and earlier % 2 == 1):
        tma.store_wait(0)
    elif earlier >= traits.store.buffers and not is_narrow:
        tma.store_wait(traits.store.buffers - 1)
    if is_narrow:
        return buffers.subtiles[1].index(0)
    else:
        return buffers.subtiles[0].index(earlier % traits.store.buffers)
