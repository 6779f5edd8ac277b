"""Blocks of a matrix in shared memory, and the TMA copies that move them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from triton_gemm.kernels.hopper import descriptors

# Triton 3.9 renamed all three.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
_tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))
_RAGGED_LINES = gl.constexpr(descriptors.RAGGED_LINES)


@gluon.jit
def allocate(
    descriptor: tma.tensor_descriptor, count: gl.constexpr, ways: gl.constexpr
) -> gl.shared_memory_descriptor:
    """`count` blocks, each with the lines of `ways` of the descriptor's."""
    shape: gl.constexpr = _stacked(count, descriptor.block_type.shape, ways)
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.constexpr_function
def _stacked(count: int, shape: list[int], ways: int) -> list[int]:
    *batch, lines, length = shape
    return [count, *batch, ways * lines, length]


@gluon.jit
def rows(descriptor: tma.tensor_descriptor, transposed: gl.constexpr) -> gl.tensor:
    return descriptor.shape[len(descriptor.shape) - (1 if transposed else 2)]


@gluon.jit
def as_matrix(
    block: gl.shared_memory_descriptor, transposed: gl.constexpr
) -> gl.shared_memory_descriptor:
    """A view with no batch dimensions. wgmma reads 16-bit blocks either way round."""
    if len(block.shape) > 2:
        block = block.reshape((block.shape[-2], block.shape[-1]))
    if transposed:
        block = block.permute((1, 0))
    return block


@gluon.jit
def as_dtype(
    block: gl.shared_memory_descriptor, dtype: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The same bits, as another dtype of their width."""
    if _REINTERPRET:
        return block.reinterpret(dtype, block.shape, block.layout)
    else:
        return block._reinterpret(dtype, block.shape, block.layout)


@gluon.jit
def load(
    sources: gl.tuple,
    matrix: gl.tuple,
    corner: gl.tuple,
    transposed: gl.constexpr,
    barrier: gl.shared_memory_descriptor,
    block: gl.shared_memory_descriptor,
) -> None:
    """Two sources fill half of the block's lines each, so that one wgmma multiplies by both."""
    dim: gl.constexpr = len(block.shape) - 2
    lines: gl.constexpr = block.shape[dim] // len(sources)
    for i in gl.static_range(len(sources)):
        part = block if len(sources) == 1 else block.slice(i * lines, lines, dim)
        _tma_load(sources[i], _coordinates(sources[i], matrix, corner, transposed), barrier, part)


@gluon.jit
def store(
    out: tma.tensor_descriptor,
    matrix: gl.tuple,
    corner: gl.tuple,
    transposed: gl.constexpr,
    block: gl.shared_memory_descriptor,
) -> None:
    _tma_store(out, _coordinates(out, matrix, corner, transposed), block)


@gluon.jit
def clip(line: gl.tensor, end: gl.tensor) -> tuple[gl.tuple, gl.tensor]:
    """The `matrix` and line, in a ragged descriptor, of a block at `line` that stops at `end`."""
    return (gl.to_tensor(_RAGGED_LINES), end), _RAGGED_LINES - (end - line)


@gluon.jit
def _coordinates(
    descriptor: tma.tensor_descriptor, matrix: gl.tuple, corner: gl.tuple, transposed: gl.constexpr
) -> gl.tuple:
    coordinates = ()
    for dim in gl.static_range(len(descriptor.shape) - 2):
        # A dimension that is broadcast has one element.
        coordinates += (gl.minimum(matrix[dim], descriptor.shape[dim] - 1),)
    if transposed:
        corner = (corner[1], corner[0])
    return coordinates + corner
