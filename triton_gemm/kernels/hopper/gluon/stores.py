"""How a consumer's results reach the output: by TMA where that can address it, else by pointers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from triton_gemm.kernels import epilogue
from triton_gemm.kernels.hopper.gluon import blocks, prefetch, subtiles

_LINES = gl.constexpr(8)  # stored at a time by pointers: addresses for a whole strip would spill


@gluon.jit
def allocate(out: gl.tuple, design: gl.constexpr) -> gl.tuple:
    """`out` is a descriptor for each width of strip, or (pointer, sizes, strides)."""
    buffers = ()
    if design.store_buffers:
        buffers += (blocks.allocate(out[0], design.store_buffers, 1),)
        if len(out) > 1:
            buffers += (blocks.allocate(out[1], 1, 1),)
    return buffers


@gluon.jit
def store(
    sums: gl.tuple,
    tile: gl.tuple,
    sink: gl.tuple,
    biases: gl.tuple,
    tiles_stored: gl.tensor,
    design: gl.constexpr,
    recipe: gl.constexpr,
) -> None:
    """Finish and store strip by strip: narrow buffers leave shared memory for another stage."""
    out, kept, buffers, terms, staging = sink
    matrix, row, col = tile
    dtype: gl.constexpr = out[0].dtype if design.store_buffers else out[0].dtype.element_ty
    pieces = subtiles.cut(sums, design)
    for i in gl.static_range(len(pieces)):
        addend = (biases[i],) if design.biases_ahead else terms[0]
        staged = ()
        if design.staged != "":
            staged = (prefetch.take(staging, buffers, i, tiles_stored, pieces[i][0], design),)
        at_hand = (
            staged if design.staged == "addend" else addend,
            terms[1],
            staged if design.staged == "residual" else terms[2],
            terms[3],
            terms[4],
        )
        place = subtiles.place(pieces, i, tile, design)
        corner = (row, col + i * design.strip_n)
        values = epilogue.add_addends(pieces[i], at_hand, recipe, place)
        if design.biases_ahead and len(biases) < len(pieces):
            biases += (prefetch.bias(terms, pieces, len(biases), tile, design, recipe),)
        for way in gl.static_range(len(kept)):
            _store_by_tma(kept[way], buffers, matrix, corner, values[way].to(dtype), i, way, design)
        if len(kept) == 0:
            epilogue.keep(values, terms, place)

        results = epilogue.activate(values, at_hand, recipe, place).to(dtype)
        if design.store_buffers:
            _store_by_tma(out, buffers, matrix, corner, results, i, len(kept), design)
        else:
            _store_by_pointers(out, matrix, corner, results, design)
        if design.staged != "":
            prefetch.request_next(staging, buffers, i, tile, design)


@gluon.jit
def up_to_row(
    end: gl.tensor, out: gl.tuple, tile: gl.tuple, design: gl.constexpr
) -> tuple[gl.tuple, gl.tuple]:
    """The `out` and `tile` for a store that leaves the next group's rows alone."""
    _, row, col = tile
    if design.store_buffers:
        matrix, row = blocks.clip(row, end)
        return out, (matrix, row, col)
    else:
        return (out[0], (end, out[1][1]), out[2]), tile


@gluon.jit
def finish(buffers: gl.tuple) -> None:
    """TMA must have read the buffers before the program gives them up."""
    if len(buffers) > 0:
        tma.store_wait(0)


@gluon.jit
def _store_by_tma(
    out: gl.tuple,
    buffers: gl.tuple,
    matrix: gl.tuple,
    corner: gl.tuple,
    strip: gl.tensor,
    i: gl.constexpr,
    way: gl.constexpr,
    design: gl.constexpr,
) -> None:
    """What is kept of strip `i` goes through its buffer first, as the ways before the result."""
    narrow: gl.constexpr = 0 if i < design.strips else 1
    buffer = subtiles.buffer(buffers, i, design)
    if way > 0:
        tma.store_wait(0)
    elif design.staged == "":  # or the buffer was free before the staged strip came into it
        if i == 0:
            tma.store_wait(0)  # the tile before, long since stored
        elif i >= design.store_buffers and not narrow:
            tma.store_wait(design.store_buffers - 1)
    blocks.as_matrix(buffer, design.out_transposed).store(strip)
    hopper.fence_async_shared()
    blocks.store(out[narrow], matrix, corner, design.out_transposed, buffer)


@gluon.jit
def _store_by_pointers(
    out: gl.tuple, matrix: gl.tuple, corner: gl.tuple, strip: gl.tensor, design: gl.constexpr
) -> None:
    """Through shared memory, so that a warp's lanes lie side by side. In wgmma's layout four do."""
    pointer, sizes, strides = out
    for dim in gl.static_range(len(matrix)):
        pointer += matrix[dim].to(gl.int64) * strides[dim]
    down: gl.constexpr = 1 if design.out_transposed else 0  # the side whose stride is long
    if design.out_transposed:
        strip = strip.T
    length: gl.constexpr = strip.shape[1]
    swizzled: gl.constexpr = gl.NVMMASharedLayout.get_default_for(strip.shape, strip.dtype)
    buffer = gl.allocate_shared_memory(strip.dtype, strip.shape, swizzled, strip)

    lanes: gl.constexpr = min(32, length)
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [32 // lanes, lanes], [4, 1], [1, 0])
    lines = corner[down] + gl.arange(0, _LINES, gl.SliceLayout(1, layout))[:, None]
    along = corner[1 - down] + gl.arange(0, length, gl.SliceLayout(0, layout))[None, :]
    pitch = gl.cast(strides[len(matrix) + down], gl.int64)
    pointers = pointer + along.to(gl.int64) * strides[len(matrix) + 1 - down] + lines * pitch
    for first in gl.static_range(0, strip.shape[0], _LINES):
        values = buffer.slice(first, _LINES).load(layout)
        gl.store(pointers, values, (lines < sizes[down] - first) & (along < sizes[1 - down]))
        pointers += _LINES * pitch
