"""What the tensor memory accelerator (TMA) can address, and how an operand is described to it."""

from collections.abc import Sequence
from dataclasses import replace

from triton_gemm.core.architecture import HOPPER
from triton_gemm.core.device import Device
from triton_gemm.core.operand import VECTOR_BYTES, Operand, round_up
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.launch import Descriptor
from triton_gemm.kernels.scheduler import MAX_COUNT, Tiling

RAGGED_ROWS = 2**30
_WRAPPING_STRIDE = 2**64 // RAGGED_ROWS


def why_unloadable(
    problem: Problem, device: Device, batch_dims: int, space: Sequence[Config]
) -> str | None:
    """Why TMA cannot feed wgmma with this problem's operands."""
    if not device.architecture.has_wgmma:
        return f"needs sm_{HOPPER}, not sm_{device.capability}"
    if len(problem.batch) > batch_dims:
        return (
            f"takes {batch_dims}-dimensional batches; the strides of {problem.batch} do not merge"
        )
    if problem.flops == 0:
        return "takes no empty operand"
    if _overflows(problem, device, space):
        return "counts in 32 bits, and this product is too large"
    if cause := _why_unaddressable("a", problem.a) or _why_unaddressable("b", problem.b):
        return cause
    pitches = (stride for x in problem.operands for stride in x.strides[-2:])
    if problem.groups and max(pitches) >= _WRAPPING_STRIDE:
        return "cannot end a group of rows that lie so far apart"
    if (up := problem.up) and up.layout != problem.b.layout:
        return "needs both weights in one layout"
    return _why_unaddressable("the second weight", up) if up else None


def why_unstorable(out: Operand) -> str | None:
    if cause := _why_unaddressable("out", out):
        return cause
    if out.vector * out.dtype.itemsize < VECTOR_BYTES:
        return f"stores {VECTOR_BYTES} bytes at a time, which would pass the edge of out"
    return None


def describe(
    operand: Operand, batch: tuple[int, ...], block_rows: int, block_cols: int
) -> Descriptor:
    """A broadcast batch dimension gets size 1. If all are broadcast, the descriptor is 2-D."""
    shape, block = (operand.rows, operand.cols), (block_rows, block_cols)
    pitch = operand.row_stride
    if operand.layout == "t":
        shape, block, pitch = shape[::-1], block[::-1], operand.col_stride
    # A lone row has no stride, but the descriptor wants a valid one.
    pitch = pitch or round_up(shape[1], VECTOR_BYTES)
    matrix = Descriptor(operand.tensor, operand.dtype, shape, (pitch, 1), block, operand.offset)
    if not any(operand.batch_strides):
        return matrix
    sizes = (size if step else 1 for size, step in zip(batch, operand.batch_strides, strict=True))
    strides = (*(step or pitch for step in operand.batch_strides), pitch, 1)
    box = *[1] * len(batch), *block
    return replace(matrix, shape=(*sizes, *shape), strides=strides, block=box)


def describe_ragged(operand: Operand, block_rows: int, block_cols: int) -> Descriptor:
    """For one matrix whose rows end wherever a copy says (`blocks.clip`).

    TMA clips only at a dimension's end. So the rows' dimension is 2^30 long and a copy indexes near
    its end. A second dimension moves that end to any row, and a third wraps the address back.
    The method is that of Triton's `ragged_tma`. A base before the matrix would need no third, but
    a load that is clipped can fault if the base is not mapped.
    """
    flat = describe(operand, (), block_rows, block_cols)
    (rows, length), (pitch, _) = flat.shape, flat.strides
    shape = (RAGGED_ROWS + 1, rows + 1, RAGGED_ROWS, length)
    strides = (_WRAPPING_STRIDE - pitch, pitch, pitch, 1)
    return replace(flat, shape=shape, strides=strides, block=(1, 1, *flat.block))


def _overflows(problem: Problem, device: Device, space: Sequence[Config]) -> bool:
    """Whether a side, the tiles, or the steps of all of one program's tiles pass the limit."""
    (m, n), k = problem.sides, problem.k
    # No block has a side under 16, so most products need no closer look.
    if problem.matrices * (m // 16 + 1) * (n // 16 + 1) * (k // 16 + 1) < MAX_COUNT // 16:
        return False
    for config in {(c.block_m, c.block_n, c.block_k): c for c in space}.values():
        _, _, tiles, steps = Tiling.of(problem, config)
        if max(m, n, k, tiles, -(-tiles // device.sm_count) * steps) > MAX_COUNT:
            return True
    return False


def _why_unaddressable(name: str, operand: Operand) -> str | None:
    if operand.layout == "s" or operand.alignment < VECTOR_BYTES:
        base = "an aligned" if operand.base_aligned else "an unaligned"
        return (
            f"needs contiguous rows or columns that start on {VECTOR_BYTES} bytes, "
            f"but {name} has strides {operand.strides} from {base} address"
        )
    if operand.has_huge_stride:
        return f"cannot describe the strides {operand.strides} of {name}"
    return None
