"""The persistent kernel for Hopper: the tensor memory accelerator (TMA) loads, wgmma multiplies.

TMA computes addresses and clips at the edges in hardware, so the loop has no pointers and no
masks, and registers are left for a 128x256 tile of sums. Each program stays on its SM and takes
tile after tile.
"""

import triton
import triton.language as tl

from triton_gemm.device import Device
from triton_gemm.kernels import costs, descriptors
from triton_gemm.kernels.arithmetic import halves, multiply_add, round_to
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.costs import Demands
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.launch import Argument, Constant, Launch, Slot
from triton_gemm.kernels.schedule import (
    Tiling,
    await_previous_kernel,
    band_rows,
    can_start_early,
    even_programs,
    in_each_order,
    locate_tile,
)
from triton_gemm.problem import Problem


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
        sums = tl.zeros((block_m, block_n), tl.float32)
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
        left, right = halves(sums)
        _store(out, matrix, row, col, left, store_n, transposed)
        _store(out, matrix, row, col + left.shape[1], right, store_n, transposed)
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


class TmaFamily(Family):
    name = "tma"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.a.dtype.itemsize != 2:
            return f"takes fp16 and bf16, not {problem.arithmetic}"
        cause = descriptors.why_unloadable(problem, device, batch_dims=1, space=_SPACE)
        return cause or descriptors.why_unstorable(problem.out)

    def space(self, problem: Problem, device: Device) -> list[Config]:
        return _SPACE

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        store_bytes = config.block_m * _store_n(problem, config) * problem.out.dtype.itemsize
        ring_bytes = config.num_stages * costs.stage_bytes(problem, config)
        return ring_bytes + store_bytes + costs.BARRIER_BYTES

    def demands(self, problem: Problem, device: Device, config: Config) -> Demands:
        return Demands(
            path="tma",
            resident=self._resident(problem, device, config),
            prefetched=config.num_stages - 1,
            feed=costs.feed_clocks(problem, config, 64, config.block_n),
            loads=2,
            stores=0,
            niche=True,  # beside the Gluon kernel
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        a, b, out = problem.operands
        block_m, block_n, block_k = config.block_m, config.block_n, config.block_k
        store_n = _store_n(problem, config)
        tiling = Tiling.of(problem, config)
        starts_early = can_start_early(device)
        arguments: dict[str, Argument] = {
            "a": descriptors.describe(Slot.A, a, problem.batch, block_m, block_k),
            "b": descriptors.describe(Slot.B, b, problem.batch, block_k, block_n),
            "out": descriptors.describe(Slot.OUT, out, problem.batch, block_m, store_n),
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
        fit = device.sm_count * self._resident(problem, device, config)
        programs = even_programs(tiling.tiles, fit)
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


FAMILY = TmaFamily()
