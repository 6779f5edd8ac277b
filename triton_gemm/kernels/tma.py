"""The persistent kernel for Hopper: the tensor memory accelerator (TMA) loads, wgmma multiplies.

TMA computes addresses and clips at the edges in hardware, so the loop has no pointers and no
masks, and registers are left for a 128x256 tile of sums. Each program stays on its SM and takes
tile after tile.
"""

import triton
import triton.language as tl

from triton_gemm.device import HOPPER, Device
from triton_gemm.kernels import costs
from triton_gemm.kernels.arithmetic import multiply_add, round_to, zero_sums
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.costs import Pace
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.launch import Argument, Constant, Descriptor, Launch, Slot
from triton_gemm.kernels.schedule import (
    Tiling,
    await_previous_kernel,
    band_rows,
    can_start_early,
    in_each_order,
    locate_tile,
)
from triton_gemm.problem import VECTOR_BYTES, Operand, Problem


@triton.jit
def tma_gemm(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    tiles: tl.tensor,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    steps: tl.tensor,
    group: tl.tensor,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    store_n: tl.constexpr,
    a_transposed: tl.constexpr,
    b_transposed: tl.constexpr,
    out_transposed: tl.constexpr,
    starts_early: tl.constexpr,
) -> None:
    batched: tl.constexpr = len(out.block_shape) == 3
    tl.assume(steps > 0)  # or flattening emits a second copy of the stores, for an empty K
    await_previous_kernel(starts_early)

    # Flattening makes the two loops one pipeline: a tile's first loads run under the stores of
    # the tile before.
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        matrix, tile_m, tile_n = locate_tile(tile, tiles_m, tiles_n, group, batched)
        row, col = tile_m * block_m, tile_n * block_n
        sums = zero_sums(block_m, block_n, a.dtype)
        for step in range(steps):
            a_block = _load(a, matrix, row, step * block_k, a_transposed)
            b_block = _load(b, matrix, step * block_k, col, b_transposed)
            sums = multiply_add(a_block, b_block, sums, tf32=False)
        _store(out, matrix, row, col, sums, store_n, out_transposed)


@triton.jit
def _load(
    source: tl.tensor_descriptor,
    matrix: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    transposed: tl.constexpr,
) -> tl.tensor:
    """A block as it lies in memory. wgmma reads 16-bit blocks either way round, so `.T` is free."""
    if transposed:
        row, col = col, row
    if len(source.block_shape) == 3:
        block = source.load([matrix, row, col])
        block = block.reshape(source.block_shape[1], source.block_shape[2])
    else:
        block = source.load([row, col])
    if transposed:
        block = block.T
    return block


@triton.jit
def _store(
    out: tl.tensor_descriptor,
    matrix: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    sums: tl.tensor,
    store_n: tl.constexpr,
    transposed: tl.constexpr,
) -> None:
    """Store `store_n` columns at a time.

    TMA stores from shared memory, and a narrower buffer there leaves room for another stage.
    """
    if sums.shape[1] > store_n:
        half: tl.constexpr = sums.shape[1] // 2
        left, right = sums.reshape(sums.shape[0], 2, half).permute(0, 2, 1).split()
        _store(out, matrix, row, col, left, store_n, transposed)
        _store(out, matrix, row, col + half, right, store_n, transposed)
    else:
        block = round_to(sums, out.dtype)
        if transposed:
            block, row, col = block.T, col, row
        if len(out.block_shape) == 3:
            out.store([matrix, row, col], block.reshape(out.block_shape))
        else:
            out.store([row, col], block)


# Rows of (block_m, block_n, block_k, num_warps, num_stages).
_SPACE = in_each_order(
    "tma",
    [
        (128, 256, 64, 8, 4),
        (128, 256, 64, 8, 3),
        (256, 128, 64, 8, 4),
        (128, 128, 64, 4, 5),
        (128, 128, 64, 4, 3),
        (64, 256, 64, 4, 5),
        (64, 128, 128, 4, 4),
        (128, 64, 64, 4, 4),
        (64, 128, 64, 4, 4),
        (64, 64, 128, 4, 6),
        (64, 64, 64, 4, 4),
        (64, 32, 256, 4, 4),
        (64, 16, 256, 4, 5),
    ],
)

_MAX_STRIDE_BYTES = 2**40
# Coordinates are signed 32-bit numbers, and the pipeline looks a few blocks past the end.
_MAX_COUNT = 2**30

# For the cost model.
_FEED_COST = 3.0  # with few results a thread, wgmma waits for shared memory
_LINE_CLOCKS = 2.8
_TILE_CLOCKS = 2000.0  # draining the pipeline and waiting for the stores


class TmaFamily(Family):
    name = "tma"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if device.capability != HOPPER:
            return f"needs sm_{HOPPER}, not sm_{device.capability}"
        if problem.a.dtype.itemsize != 2:
            return f"takes fp16 and bf16, not {problem.arithmetic}"
        if len(problem.batch) > 1:
            return f"takes one batch dimension, and the strides of {problem.batch} do not merge"
        if problem.flops == 0:
            return "takes no empty operand"
        # Each program also counts its steps over all its tiles; 64x16x64 is the least block.
        tiles = problem.matrices * -(-problem.m // 64) * -(-problem.n // 16)
        steps = -(-tiles // device.sm_count) * -(-problem.k // 64)
        if max(problem.m, problem.n, problem.k, tiles, steps) > _MAX_COUNT:
            return "counts in 32 bits, and this product is too large"
        for name, operand in zip(("a", "b", "out"), problem.operands, strict=True):
            if operand.layout == "s" or operand.alignment < VECTOR_BYTES:
                base = "an aligned" if operand.base_aligned else "an unaligned"
                return (
                    f"needs contiguous rows or columns that start on {VECTOR_BYTES} bytes, "
                    f"but {name} has strides {operand.strides} from {base} address"
                )
            if max(operand.strides) * operand.dtype.itemsize >= _MAX_STRIDE_BYTES:
                return f"cannot describe the strides {operand.strides} of {name}"
        if problem.out.vector * problem.out.dtype.itemsize < VECTOR_BYTES:
            return f"stores {VECTOR_BYTES} bytes at a time, which would pass the edge of out"
        return None

    def space(self, problem: Problem, device: Device) -> list[Config]:
        return _SPACE

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        store_bytes = config.block_m * _store_n(problem, config) * problem.out.dtype.itemsize
        ring_bytes = config.num_stages * costs.stage_bytes(problem, config)
        return ring_bytes + store_bytes + costs.BARRIER_BYTES

    def pace(self, problem: Problem, device: Device, config: Config) -> Pace:
        math_clocks = costs.math_clocks(problem, device, config)
        math_clocks *= 1 + _FEED_COST / costs.results_per_thread(config)
        load_clocks = _LINE_CLOCKS * costs.step_lines(problem, config)
        store_clocks = costs.store_clocks(problem, config)
        return Pace(
            resident=self._resident(problem, device, config),
            step_busy=costs.overlapped(math_clocks, load_clocks),
            step_alone=costs.overlapped(math_clocks, costs.LOAD_LATENCY / (config.num_stages - 1)),
            tile_busy=store_clocks,
            tile_alone=store_clocks + _TILE_CLOCKS,
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        a, b, out = problem.operands
        block_m, block_n, block_k = config.block_m, config.block_n, config.block_k
        store_n = _store_n(problem, config)
        tiling = Tiling.of(problem, config)
        starts_early = can_start_early(device)
        arguments: dict[str, Argument] = {
            "a": _describe(Slot.A, a, problem.batch, block_m, block_k),
            "b": _describe(Slot.B, b, problem.batch, block_k, block_n),
            "out": _describe(Slot.OUT, out, problem.batch, block_m, store_n),
            **tiling._asdict(),
            "group": band_rows(tiling, config),
            "block_m": Constant(block_m),
            "block_n": Constant(block_n),
            "block_k": Constant(block_k),
            "store_n": Constant(store_n),
            "a_transposed": Constant(a.layout == "t"),
            "b_transposed": Constant(b.layout == "t"),
            "out_transposed": Constant(out.layout == "t"),
            "starts_early": Constant(starts_early),
        }
        # The fewest programs that need no more waves: equal shares keep them in step in L2.
        waves = -(-tiling.tiles // (device.sm_count * self._resident(problem, device, config)))
        programs = -(-tiling.tiles // waves)
        return [
            Launch(tma_gemm, programs, arguments, config.num_warps, config.num_stages, starts_early)
        ]

    def _resident(self, problem: Problem, device: Device, config: Config) -> int:
        shared_bytes = self.shared_bytes(problem, device, config)
        registers = costs.results_per_thread(config) + 64
        return costs.resident_programs(device, config, shared_bytes, registers)


def _store_n(problem: Problem, config: Config) -> int:
    """The columns of one store: half a tile of 16-bit results, or as many bytes of float32."""
    return max(16, config.block_n // problem.out.dtype.itemsize)


def _describe(
    slot: Slot, operand: Operand, batch: tuple[int, ...], block_rows: int, block_cols: int
) -> Descriptor:
    shape, block = (operand.rows, operand.cols), (block_rows, block_cols)
    pitch = operand.row_stride
    if operand.layout == "t":
        shape, block, pitch = shape[::-1], block[::-1], operand.col_stride
    # A lone row has no stride, but the descriptor wants a valid one.
    pitch = pitch or -(-shape[1] // VECTOR_BYTES) * VECTOR_BYTES
    if any(operand.batch_strides):
        strides = (*operand.batch_strides, pitch, 1)
        return Descriptor(slot, operand.dtype, (*batch, *shape), strides, (1, *block))
    return Descriptor(slot, operand.dtype, shape, (pitch, 1), block)


FAMILY = TmaFamily()
