"""How a consumer's sums reach the output: by TMA where that can address it, else by pointers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from triton_gemm.kernels.arithmetic import halves
from triton_gemm.kernels.gluon import blocks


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
        buffers += (blocks.allocate(out[0], design.store_buffers),)
        if len(out) > 1:
            buffers += (blocks.allocate(out[1], 1),)
    return buffers


@gluon.jit
def store(
    out: gl.tuple,
    buffers: gl.tuple,
    matrix: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    sums: gl.tuple,
    design: gl.constexpr,
) -> None:
    """Store in strips of columns: narrow buffers leave shared memory for another stage."""
    dtype: gl.constexpr = out[0].dtype if design.store_buffers else out[0].dtype.element_ty
    strips = ()
    for i in gl.static_range(len(sums)):
        strips += _strips(sums[i].to(dtype), design.strip_n)
    for i in gl.static_range(len(strips)):
        corner = (row, col + i * design.strip_n)
        if design.store_buffers:
            _store_by_tma(out, buffers, matrix, corner, strips, i, design)
        else:
            _store_by_pointers(out, matrix, corner, strips[i], design)


@gluon.jit
def finish(buffers: gl.tuple) -> None:
    """TMA must have read the buffers before the program gives them up."""
    if len(buffers) > 0:
        tma.store_wait(0)


@gluon.jit
def _strips(values: gl.tensor, width: gl.constexpr) -> gl.tuple:
    if values.shape[1] <= width:
        return (values,)
    else:
        left, right = halves(values)
        return _strips(left, width) + _strips(right, width)


@gluon.jit
def _store_by_tma(
    out: gl.tuple,
    buffers: gl.tuple,
    matrix: gl.tuple,
    corner: gl.tuple,
    strips: gl.tuple,
    i: gl.constexpr,
    design: gl.constexpr,
) -> None:
    narrow: gl.constexpr = 1 if strips[i].shape[1] < design.strip_n else 0
    buffer = buffers[narrow].index(0 if narrow else i % design.store_buffers)
    if i == 0:
        tma.store_wait(0)  # the tile before, long since stored
    elif i >= design.store_buffers and not narrow:
        tma.store_wait(design.store_buffers - 1)
    blocks.as_matrix(buffer, design.out_transposed).store(strips[i])
    hopper.fence_async_shared()
    blocks.store(out[narrow], matrix, corner, design.out_transposed, buffer)


@gluon.jit
def _store_by_pointers(
    out: gl.tuple, matrix: gl.tuple, corner: gl.tuple, strip: gl.tensor, design: gl.constexpr
) -> None:
    pointer, sizes, strides = out
    for dim in gl.static_range(len(matrix)):
        pointer += matrix[dim].to(gl.int64) * strides[dim]
    layout: gl.constexpr = _along_memory(strip.shape, design.out_transposed)
    rows = corner[0] + gl.arange(0, strip.shape[0], gl.SliceLayout(1, layout))[:, None]
    cols = corner[1] + gl.arange(0, strip.shape[1], gl.SliceLayout(0, layout))[None, :]
    pointers = pointer + rows.to(gl.int64) * strides[len(matrix)]
    pointers += cols.to(gl.int64) * strides[len(matrix) + 1]
    gl.store(pointers, gl.convert_layout(strip, layout), (rows < sizes[0]) & (cols < sizes[1]))


@gluon.constexpr_function
def _along_memory(shape: list[int], transposed: bool) -> gl.BlockedLayout:
    """A warp's lanes side by side in memory. In wgmma's own layout only four are."""
    if transposed:
        return gl.BlockedLayout([1, 1], [32, 1], [1, 4], [0, 1])
    lanes = min(32, shape[1])
    return gl.BlockedLayout([1, 1], [32 // lanes, lanes], [4, 1], [1, 0])
