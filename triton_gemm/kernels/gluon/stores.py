"""How a consumer's results reach the output: by TMA where that can address it, else by pointers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from triton_gemm.kernels.gluon import blocks, strips

_LINES = gl.constexpr(8)  # stored at a time by pointers: addresses for a whole strip would spill


@gluon.jit
def output(
    wide: tma.tensor_descriptor, narrow: tma.tensor_descriptor, strided: gl.tuple
) -> gl.tuple:
    """Descriptors for each width of strip, or (pointer, sizes, strides)."""
    if wide is None:
        return strided
    elif narrow is None:
        return (wide,)
    else:
        return wide, narrow


@gluon.jit
def allocate(out: gl.tuple, design: gl.constexpr) -> gl.tuple:
    buffers = ()
    if design.store_buffers:
        buffers += (blocks.allocate(out[0], design.store_buffers, 1),)
        if len(out) > 1:
            buffers += (blocks.allocate(out[1], 1, 1),)
    return buffers


@gluon.jit
def store(
    out: gl.tuple,
    buffers: gl.tuple,
    matrix: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    sums: gl.tuple,
    terms: gl.tuple,
    design: gl.constexpr,
    recipe: gl.constexpr,
) -> None:
    """Store in strips of columns: narrow buffers leave shared memory for another stage."""
    dtype: gl.constexpr = out[0].dtype if design.store_buffers else out[0].dtype.element_ty
    width: gl.constexpr = design.finish_n
    pieces = strips.cut(sums, design)
    for i in gl.static_range(len(pieces)):
        corner = (row, col + i * design.strip_n)
        strip = strips.finish(pieces[i], terms, recipe, matrix, corner, dtype, width)
        if design.store_buffers:
            _store_by_tma(out, buffers, matrix, corner, strip, i, design)
        else:
            _store_by_pointers(out, matrix, corner, strip, design)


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
    design: gl.constexpr,
) -> None:
    narrow: gl.constexpr = 1 if strip.shape[1] < design.strip_n else 0
    buffer = buffers[narrow].index(0 if narrow else i % design.store_buffers)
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
