"""The persistent kernel for Hopper: the tensor memory accelerator (TMA) loads, wgmma multiplies.

TMA computes addresses and clips at the edges in hardware, so the loop has no pointers and no
masks, and registers are left for a 128x256 tile of sums. Each program stays on its SM and takes
tile after tile.
"""

import triton
import triton.language as tl

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import epilogue, names, resources
from triton_gemm.kernels.arithmetic import adds_in_one_order, halves, multiply_add, round_to
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.hopper import descriptors, edges, launch_chunks
from triton_gemm.kernels.hopper.edges import move_inside
from triton_gemm.kernels.launch import Argument, Constant, Launch, Slot
from triton_gemm.kernels.resources import Demands
from triton_gemm.kernels.scheduler import (
    Tiling,
    await_previous_kernel,
    band_rows,
    can_start_early,
    even_programs,
    in_each_order,
    locate_tile,
)


@triton.jit(repr=names.labelled("tma_gemm"))
def tma_gemm(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    up: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    terms: epilogue.Terms,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    steps: tl.tensor,
    group: tl.tensor,
    edges: tl.tuple,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    store_n: tl.constexpr,
    a_transposed: tl.constexpr,
    b_transposed: tl.constexpr,
    out_transposed: tl.constexpr,
    starts_early: tl.constexpr,
    recipe: tl.constexpr,
    label: tl.constexpr,
) -> None:
    width: tl.constexpr = block_n if up is None else block_n // 2
    batched: tl.constexpr = len(out.block_shape) == 3
    tl.assume(steps > 0)  # or flattening emits a second copy of the stores, for an empty K
    await_previous_kernel(starts_early)

    # Flattening makes the two loops one pipeline: a tile's first loads run under the stores of
    # the tile before. With two accumulators, ptxas would then serialise wgmma.
    first_tile += tl.program_id(0)
    for tile in tl.range(first_tile, end_tile, tl.num_programs(0), flatten=up is None):
        matrix, tile_m, tile_n = locate_tile(tile, tiles_m, tiles_n, group, batched)
        row, col = move_inside(tile, tile_m * block_m, tile_n * width, edges)
        sums = tl.zeros((block_m, width), tl.float32)
        up_sums = sums
        for step in range(steps):
            a_block = _load(a, matrix, row, step * block_k, a_transposed)
            b_block = _load(b, matrix, step * block_k, col, b_transposed)
            sums = multiply_add(a_block, b_block, sums, tf32="")
            if up is not None:
                up_block = _load(up, matrix, step * block_k, col, b_transposed)
                up_sums = multiply_add(a_block, up_block, up_sums, tf32="")
        totals = (sums,) if up is None else (sums, up_sums)
        _store(out, matrix, row, col, totals, terms, recipe, store_n, out_transposed)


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
    sums: tl.tuple,
    terms: epilogue.Terms,
    recipe: tl.constexpr,
    store_n: tl.constexpr,
    transposed: tl.constexpr,
) -> None:
    """Store `store_n` columns at a time.

    TMA stores from shared memory, and a narrower buffer there leaves room for another stage.
    """
    width: tl.constexpr = sums[0].shape[1]
    if width > store_n:
        pairs = [halves(whole) for whole in sums]
        left, right = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        _store(out, matrix, row, col, left, terms, recipe, store_n, transposed)
        _store(out, matrix, row, col + width // 2, right, terms, recipe, store_n, transposed)
    else:
        rows = row + tl.arange(0, sums[0].shape[0])[:, None]
        cols = col + tl.arange(0, width)[None, :]
        indices = (matrix,) if len(out.block_shape) == 3 else ()
        results = epilogue.finish(sums, terms, recipe, (indices, rows, cols, True))
        block = round_to(results, out.dtype)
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
        (64, 64, 64, 4, 4),
    ],
)


class TmaFamily(Family):
    name = "tma"

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.a.dtype.itemsize != 2:
            return f"takes fp16 and bf16, not {problem.arithmetic}"
        if problem.groups:
            return "takes no groups"
        cause = descriptors.why_unloadable(problem, device, batch_dims=1, space=_SPACE)
        return cause or descriptors.why_unstorable(problem.out)

    def space(self, problem: Problem, device: Device) -> list[Config]:
        return _SPACE

    def invariant_space(self, problem: Problem, device: Device) -> list[Config]:
        is_invariant = adds_in_one_order(problem, device) and not problem.has_several_runs
        return self.space(problem, device) if is_invariant else []

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        store_bytes = config.block_m * _store_n(problem, config) * problem.out.dtype.itemsize
        if problem.epilogue.op != "mm":  # what it reads or keeps is regrouped in a second buffer
            store_bytes *= 2
        ring_bytes = config.num_stages * resources.stage_bytes(problem, config)
        return ring_bytes + store_bytes + resources.BARRIER_BYTES

    def demands(self, problem: Problem, device: Device, config: Config) -> Demands:
        return Demands(
            path="tma",
            resident=self._resident(problem, device, config),
            prefetched=config.num_stages - 1,
            feed=resources.feed_clocks(problem, config, resources.WGMMA_ROWS, config.block_n),
            loads=2,
            stores=0,
            moves=edges.may_move(problem),
            niche=True,  # beside the Gluon kernel
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        a, b, out = problem.operands
        block_m, block_n, block_k = config.block_m, config.block_n, config.block_k
        store_n, up = _store_n(problem, config), problem.epilogue.up
        batch, width = problem.batch, block_n // problem.epilogue.ways
        tiling = Tiling.of(problem, config)
        starts_early = can_start_early(device)
        arguments: dict[str, Argument] = {
            "a": descriptors.describe(Slot.A, a, batch, block_m, block_k),
            "b": descriptors.describe(Slot.B, b, batch, block_k, width),
            "up": descriptors.describe(Slot.UP, up, batch, block_k, width)
            if up
            else Constant(None),
            "out": descriptors.describe(Slot.OUT, out, batch, block_m, store_n),
            **epilogue.arguments(problem),
            "label": names.label(problem, config),
            "tiles_m": tiling.tiles_m,
            "tiles_n": tiling.tiles_n,
            "steps": tiling.steps,
            "group": band_rows(tiling, config),
            "edges": edges.argument(problem, config, tiling.tiles),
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
        launch = Launch(
            tma_gemm, programs, arguments, config.num_warps, config.num_stages, starts_early
        )
        return [
            launch.given(first_tile=leg.start, end_tile=leg.stop)
            for leg in launch_chunks.of(problem, device, config, tiling.tiles, programs)
        ]

    def _resident(self, problem: Problem, device: Device, config: Config) -> int:
        if device.limited:  # more programs than the limit would spread over the free SMs
            return 1
        shared_bytes = self.shared_bytes(problem, device, config)
        registers = resources.results_per_thread(config) + 64
        return resources.resident_programs(device, config, shared_bytes, registers)


def _store_n(problem: Problem, config: Config) -> int:
    """The columns of one store: half a tile of 16-bit results, or as many bytes of float32."""
    return config.block_n // problem.out.dtype.itemsize


FAMILY = TmaFamily()
