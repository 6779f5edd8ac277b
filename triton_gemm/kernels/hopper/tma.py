"""The persistent kernel for Hopper: the tensor memory accelerator (TMA) loads, wgmma multiplies.

TMA computes addresses and clips at the edges in hardware, so the loop has no pointers and no
masks, and registers are left for a 128x256 accumulator. Each program stays on its SM and takes
tile after tile.
"""

import triton
import triton.language as tl

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import resources
from triton_gemm.kernels.arguments import common_arguments, labelled
from triton_gemm.kernels.arithmetic import adds_in_one_order, halves, multiply_add, round_to
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.epilogue import EpilogueArguments, Place, run_epilogue
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.hopper import descriptors, edges, launch_chunks
from triton_gemm.kernels.hopper.edges import shift_inside
from triton_gemm.kernels.launch import ABSENT, Constant, Launch
from triton_gemm.kernels.resources import ResourceUsage
from triton_gemm.kernels.scheduler import (
    Tiling,
    even_programs,
    in_each_order,
    locate_tile,
    uses_pdl,
    wait_for_previous_kernel,
)


@triton.jit(repr=labelled("tma_gemm"))
def tma_gemm(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    up: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    epilogue_args: EpilogueArguments,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    order: tl.tuple,
    steps: tl.tensor,
    edges: tl.tuple,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    store_n: tl.constexpr,
    a_transposed: tl.constexpr,
    b_transposed: tl.constexpr,
    out_transposed: tl.constexpr,
    pdl: tl.constexpr,
    epilogue: tl.constexpr,
    label: tl.constexpr,
) -> None:
    width: tl.constexpr = block_n if up is None else block_n // 2
    batched: tl.constexpr = len(out.block_shape) == 3
    tl.assume(steps > 0)  # or flattening emits a second copy of the stores, for an empty K
    wait_for_previous_kernel(pdl)

    # Flattening makes the two loops one pipeline: a tile's first loads run under the stores of
    # the tile before. With two accumulators, ptxas would then serialise wgmma.
    first_tile += tl.program_id(0)
    for tile in tl.range(first_tile, end_tile, tl.num_programs(0), flatten=up is None):
        matrix, tile_m, tile_n = locate_tile(tile, order, batched)
        row, col = shift_inside(tile, tile_m * block_m, tile_n * width, edges)
        acc = tl.zeros((block_m, width), tl.float32)
        up_acc = acc
        for step in range(steps):
            a_block = _load(a, matrix, row, step * block_k, a_transposed)
            b_block = _load(b, matrix, step * block_k, col, b_transposed)
            acc = multiply_add(a_block, b_block, acc, tf32="")
            if up is not None:
                up_block = _load(up, matrix, step * block_k, col, b_transposed)
                up_acc = multiply_add(a_block, up_block, up_acc, tf32="")
        totals = (acc,) if up is None else (acc, up_acc)
        _store(out, matrix, row, col, totals, epilogue_args, epilogue, store_n, out_transposed)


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
    acc: tl.tuple,
    epilogue_args: EpilogueArguments,
    epilogue: tl.constexpr,
    store_n: tl.constexpr,
    transposed: tl.constexpr,
) -> None:
    """Store `store_n` columns at a time.

    TMA stores from shared memory, and a narrower buffer there leaves room for another stage.
    """
    width: tl.constexpr = acc[0].shape[1]
    if width > store_n:
        pairs = [halves(whole) for whole in acc]
        left, right = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        _store(out, matrix, row, col, left, epilogue_args, epilogue, store_n, transposed)
        _store(
            out, matrix, row, col + width // 2, right, epilogue_args, epilogue, store_n, transposed
        )
    else:
        rows = row + tl.arange(0, acc[0].shape[0])[:, None]
        cols = col + tl.arange(0, width)[None, :]
        indices = (matrix,) if len(out.block_shape) == 3 else ()
        results = run_epilogue(acc, epilogue_args, epilogue, Place(indices, rows, cols, True))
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
        is_invariant = adds_in_one_order(problem, device) and not problem.has_fixed_splits
        return self.space(problem, device) if is_invariant else []

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        store_bytes = config.block_m * _store_n(problem, config) * problem.out.dtype.itemsize
        if problem.op != "mm":  # converting the layout of the epilogue's tensors takes a buffer
            store_bytes *= 2
        pipeline_bytes = config.num_stages * resources.stage_bytes(problem, config)
        return pipeline_bytes + store_bytes + resources.BARRIER_BYTES

    def usage(self, problem: Problem, device: Device, config: Config) -> ResourceUsage:
        return ResourceUsage(
            path="tma",
            resident=self._resident(problem, device, config),
            prefetched=config.num_stages - 1,
            feed=resources.feed_clocks(problem, config, resources.WGMMA_ROWS, config.block_n),
            loads=2,
            stores=0,
            shifts_edges=edges.may_shift(problem),
            niche=True,  # the Gluon kernel takes the same problems
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        a, b, out = problem.operands
        block_m, block_n, block_k = config.block_m, config.block_n, config.block_k
        store_n, up = _store_n(problem, config), problem.up
        batch, width = problem.batch, block_n // problem.products
        tiling, pdl = Tiling.of(problem, config), uses_pdl(device)
        arguments = common_arguments(problem, device, config) | {
            "a": descriptors.describe(a, batch, block_m, block_k),
            "b": descriptors.describe(b, batch, block_k, width),
            "up": descriptors.describe(up, batch, block_k, width) if up else ABSENT,
            "out": descriptors.describe(out, batch, block_m, store_n),
            "edges": edges.argument(problem, config, tiling.tiles),
            "store_n": Constant(store_n),
            **{
                f"{x}_transposed": Constant(getattr(problem, x).layout == "t")
                for x in ("a", "b", "out")
            },
        }
        fit = device.sm_count * self._resident(problem, device, config)
        programs = even_programs(tiling.tiles, fit)
        launch = Launch(tma_gemm, programs, arguments, config.num_warps, config.num_stages, pdl)
        return [
            launch.given(first_tile=chunk.start, end_tile=chunk.stop)
            for chunk in launch_chunks.of(problem, device, config, tiling.tiles, programs)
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
