"""Blocks of a matrix in shared memory or in registers, and the TMA copies that move them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from triton_gemm.internals.triton_internals import reinterpret, tma_load, tma_store
from triton_gemm.kernels.hopper import descriptors

_RAGGED_ROWS = gl.constexpr(descriptors.RAGGED_ROWS)


@gluon.jit
def allocate(
    descriptor: tma.tensor_descriptor, count: gl.constexpr, products: gl.constexpr
) -> gl.shared_memory_descriptor:
    """`count` buffers, each of which stacks `products` of the descriptor's blocks: 2 for a gate."""
    shape: gl.constexpr = _stacked(count, descriptor.block_type.shape, products)
    return gl.allocate_shared_memory(descriptor.dtype, shape, descriptor.layout)


@gluon.constexpr_function
def _stacked(count: int, shape: list[int], products: int) -> list[int]:
    *batch, rows, length = shape
    return [count, *batch, products * rows, length]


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
    return reinterpret(block, dtype, block.shape, block.layout)


@gluon.jit
def as_block_of(
    block: gl.shared_memory_descriptor, descriptor: tma.tensor_descriptor
) -> gl.shared_memory_descriptor:
    """The same memory, for a descriptor whose blocks have as many bytes."""
    return reinterpret(block, descriptor.dtype, descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def for_bytes(
    buffers: gl.shared_memory_descriptor, descriptor: tma.tensor_descriptor
) -> gl.shared_memory_descriptor:
    """16-bit buffers, as twice as many for the descriptor's 8-bit blocks."""
    shape: gl.constexpr = _stacked(2 * buffers.shape[0], descriptor.block_type.shape, 1)
    return reinterpret(buffers, descriptor.dtype, shape, descriptor.layout)


@gluon.jit
def load(
    sources: gl.tuple,
    matrix: gl.tuple,
    corner: gl.tuple,
    transposed: gl.constexpr,
    barrier: gl.shared_memory_descriptor,
    block: gl.shared_memory_descriptor,
) -> None:
    """Two sources fill half of the block's rows each, so that one wgmma multiplies by both."""
    dim: gl.constexpr = len(block.shape) - 2
    rows: gl.constexpr = block.shape[dim] // len(sources)
    for i in gl.static_range(len(sources)):
        part = block if len(sources) == 1 else block.slice(i * rows, rows, dim)
        tma_load(sources[i], _coordinates(sources[i], matrix, corner, transposed), barrier, part)


@gluon.jit
def store(
    out: tma.tensor_descriptor,
    matrix: gl.tuple,
    corner: gl.tuple,
    transposed: gl.constexpr,
    block: gl.shared_memory_descriptor,
) -> None:
    tma_store(out, _coordinates(out, matrix, corner, transposed), block)


@gluon.jit
def clip(row: gl.tensor, end: gl.tensor) -> tuple[gl.tuple, gl.tensor]:
    """The `matrix` and row, in a ragged descriptor, of a block at `row` that stops at `end`."""
    return (gl.to_tensor(_RAGGED_ROWS), end), _RAGGED_ROWS - (end - row)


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


@gluon.jit
def zero_accumulators(traits: gl.constexpr) -> gl.tuple:
    """One consumer's accumulators, in wgmma's layout."""
    accumulators = ()
    for i in gl.static_range(len(traits.widths)):
        accumulators += (_zeros(traits.rows, traits.widths[i], traits.mma.depth, traits.mma.dtype),)
    return accumulators


@gluon.jit
def _zeros(
    rows: gl.constexpr, cols: gl.constexpr, depth: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cols, depth])
    return gl.zeros((rows, cols), dtype, layout)


@gluon.jit
def compute_now(value: gl.tensor) -> gl.tensor:
    """An opaque move of 32-bit values, so the compiler must compute them here and not later."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], value.dtype, False, 1)
