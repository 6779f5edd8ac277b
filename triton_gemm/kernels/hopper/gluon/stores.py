"""Runs the epilogue and stores a consumer's results: by TMA where it can, else by pointers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from triton_gemm.kernels.epilogue import EpilogueArguments, evaluate, load_input, store_outputs
from triton_gemm.kernels.hopper.gluon import blocks, prefetch, subtiles
from triton_gemm.kernels.hopper.gluon.arguments import Buffers, Results, Tile
from triton_gemm.kernels.hopper.gluon.pipeline import Pipeline

_ROWS = gl.constexpr(8)  # stored at a time by pointers: addresses for a whole subtile would spill


@gluon.jit
def allocate_buffers(
    results: Results, pipeline: Pipeline, consumer: gl.constexpr, traits: gl.constexpr
) -> Buffers:
    by_width, landed = (), ()
    if traits.store.buffers:
        by_width += (blocks.allocate(results.out[0], traits.store.buffers, 1),)
        if len(results.out) > 1:
            by_width += (blocks.allocate(results.out[1], 1, 1),)
    if traits.store.staged >= 0:
        for i in gl.static_range(gl.constexpr(traits.store.all_subtiles)):
            landed += (pipeline.landed.index(consumer * traits.store.all_subtiles + i),)
    return Buffers(by_width, landed)


@gluon.jit
def store_tile(
    totals: gl.tuple, out: gl.tuple, tile: Tile, results: Results, buffers: Buffers,
    biases: gl.tuple, tiles_stored: gl.tensor,
    args: EpilogueArguments, epilogue: gl.constexpr, traits: gl.constexpr,
) -> None:  # fmt: skip
    """Subtile by subtile: narrow buffers leave shared memory for another stage."""
    dtype: gl.constexpr = out[0].dtype if traits.store.buffers else out[0].dtype.element_ty
    pieces = subtiles.split(totals, traits)
    for i in gl.static_range(len(pieces)):
        place, inputs = subtiles.place(pieces, i, tile, traits), ()
        for j in gl.static_range(len(args.inputs)):
            if j == traits.store.staged:
                inputs += (
                    prefetch.take_staged(results, buffers, i, tiles_stored, pieces[i][0], traits),
                )
            elif j == 0 and traits.store.prefetched_biases:
                inputs += (biases[i],)
            else:
                inputs += (load_input(args, j, epilogue, place),)
        if traits.store.prefetched_biases and len(biases) < len(pieces):
            ahead = subtiles.place(pieces, len(biases), tile, traits)
            biases += (load_input(args, 0, epilogue, ahead),)

        values = evaluate(pieces[i], inputs, args, epilogue)
        for j in gl.static_range(len(results.outputs)):
            _store_by_tma(results.outputs[j], buffers, tile, values[1 + j].to(dtype), i, j, traits)
        if len(results.outputs) == 0:
            store_outputs(values, args, place)

        # Evaluated anew, so that the activation is computed while TMA drains those outputs.
        result = evaluate(pieces[i], inputs, args, epilogue)[0].to(dtype)
        if traits.store.buffers:
            _store_by_tma(out, buffers, tile, result, i, len(results.outputs), traits)
        else:
            corner = (tile.row, tile.col + i * traits.store.subtile_n)
            store_by_pointers(out, tile.matrix, corner, result, "", traits)
        prefetch.request_next(results, buffers, i, tile, traits)


@gluon.jit
def wait_until_stored(buffers: Buffers) -> None:
    """TMA must have read the buffers before the program gives them up."""
    if len(buffers.subtiles) > 0:
        tma.store_wait(0)


@gluon.jit
def _store_by_tma(
    out: gl.tuple, buffers: Buffers, tile: Tile, subtile: gl.tensor,
    i: gl.constexpr, earlier: gl.constexpr, traits: gl.constexpr,
) -> None:  # fmt: skip
    """`earlier` outputs of subtile `i` have gone through its buffer already."""
    narrow: gl.constexpr = 0 if i < traits.store.subtiles else 1
    buffer = subtiles.buffer(buffers, i, traits)
    if earlier > 0:
        tma.store_wait(0)
    elif traits.store.staged < 0:  # or the buffer was free before the staged input came into it
        if i == 0:
            tma.store_wait(0)  # the tile before, long since stored
        elif i >= traits.store.buffers and not narrow:
            tma.store_wait(traits.store.buffers - 1)
    blocks.as_matrix(buffer, traits.store.transposed).store(subtile)
    hopper.fence_async_shared()
    corner = (tile.row, tile.col + i * traits.store.subtile_n)
    blocks.store(out[narrow], tile.matrix, corner, traits.store.transposed, buffer)


@gluon.jit
def store_by_pointers(
    out: gl.tuple, matrix: gl.tuple, corner: gl.tuple, subtile: gl.tensor,
    triangle: gl.constexpr, traits: gl.constexpr,
) -> None:  # fmt: skip
    """Through shared memory, to coalesce stores: in wgmma's layout only four lanes share a row."""
    if traits.store.transposed:
        subtile = subtile.T
    swizzled: gl.constexpr = gl.NVMMASharedLayout.get_default_for(subtile.shape, subtile.dtype)
    buffer = gl.allocate_shared_memory(subtile.dtype, subtile.shape, swizzled, subtile)
    copy_out(out, matrix, corner, buffer, triangle, traits)


@gluon.jit
def copy_out(
    out: gl.tuple, matrix: gl.tuple, corner: gl.tuple, buffer: gl.shared_memory_descriptor,
    triangle: gl.constexpr, traits: gl.constexpr,
) -> None:  # fmt: skip
    """`buffer` lies as out does. `triangle` is "", or "lower" or "upper" to store only that."""
    pointer, sizes, strides = out
    for dim in gl.static_range(len(matrix)):
        pointer += matrix[dim].to(gl.int64) * strides[dim]
    down: gl.constexpr = 1 if traits.store.transposed else 0  # the side whose stride is long
    length: gl.constexpr = buffer.shape[1]
    lanes: gl.constexpr = min(32, length)
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [32 // lanes, lanes], [4, 1], [1, 0])
    rows = corner[down] + gl.arange(0, _ROWS, gl.SliceLayout(1, layout))[:, None]
    along = corner[1 - down] + gl.arange(0, length, gl.SliceLayout(0, layout))[None, :]
    pitch = gl.cast(strides[len(matrix) + down], gl.int64)
    pointers = pointer + along.to(gl.int64) * strides[len(matrix) + 1 - down] + rows * pitch
    for first in gl.static_range(0, gl.constexpr(buffer.shape[0]), _ROWS):
        mask = (rows < sizes[down] - first) & (along < sizes[1 - down])
        if triangle != "":
            below = along - (rows + first) if down else rows + first - along
            mask &= below >= 0 if triangle == "lower" else below < 0
        gl.store(pointers, buffer.slice(first, _ROWS).load(layout), mask)
        pointers += _ROWS * pitch
