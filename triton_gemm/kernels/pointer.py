"""The kernel that takes every problem: one tile a program, masked loads through pointers.

Triton turns the loads into a ring of `num_stages` asynchronous copies (cp.async) wherever it
can prove that a thread's access is at least 4 bytes wide. The launch tells it how wide.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_gemm.device import HOPPER, Device
from triton_gemm.kernels import costs, epilogue, names, partials
from triton_gemm.kernels.addressing import Strided, inside, pointers_to, strided, unravel
from triton_gemm.kernels.arithmetic import adds_in_one_order, multiply_add, round_to, sums_dtype
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.costs import Demands
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.launch import Argument, Constant, Launch, Slot
from triton_gemm.kernels.schedule import (
    MAX_COUNT,
    Tiling,
    await_previous_kernel,
    band_rows,
    can_start_early,
    in_each_order,
    locate_tile,
)
from triton_gemm.kernels.shares import Shares, locate_job
from triton_gemm.problem import VECTOR_BYTES, Problem


@triton.jit(repr=names.labelled("pointer_gemm"))
def pointer_gemm(
    a: Strided,
    b: Strided,
    up: Strided,
    out: Strided,
    terms: epilogue.Terms,
    scratch: tl.tuple,
    batch: tl.tuple,
    first_tile: tl.tensor,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    group: tl.tensor,
    shares: Shares,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    sums_per_thread: tl.constexpr,
    many_tiles: tl.constexpr,
    tf32: tl.constexpr,
    wide_sums: tl.constexpr,
    starts_early: tl.constexpr,
    recipe: tl.constexpr,
    label: tl.constexpr,
) -> None:
    """With `up`, the tile has two sums for each result, and so half as many columns."""
    width: tl.constexpr = block_n if up is None else block_n // 2
    tile, first_step, last_step = first_tile + tl.program_id(0), 0, shares.steps
    if scratch is not None:
        tile, part, first_step, last_step = locate_job(tile, shares)
    if many_tiles:  # 64-bit division is slow, so only where 32 bits cannot number the tiles
        tile, tiles_m, tiles_n = tile.to(tl.int64), tiles_m.to(tl.int64), tiles_n.to(tl.int64)
    matrix, tile_m, tile_n = locate_tile(tile, tiles_m, tiles_n, group, len(batch) > 0)
    rows = tile_m.to(tl.int64) * block_m + tl.arange(0, block_m)[:, None]
    cols = tile_n.to(tl.int64) * width + tl.arange(0, width)[None, :]
    depth = tl.arange(0, block_k)

    start = tl.cast(first_step, tl.int64) * block_k
    a_pointers = pointers_to(a, batch, matrix, rows, start + depth[None, :])
    b_pointers = pointers_to(b, batch, matrix, start + depth[:, None], cols)
    a_step = tl.cast(a.strides[len(batch) + 1], tl.int64) * block_k
    b_step = tl.cast(b.strides[len(batch)], tl.int64) * block_k
    if up is not None:
        up_pointers = pointers_to(up, batch, matrix, start + depth[:, None], cols)
    m, a_k = a.sizes

    await_previous_kernel(starts_early)
    if scratch is not None:
        slot = tile - shares.whole_tiles
        seen = partials.glance(scratch, slot, slot >= 0)
    sums = tl.zeros((block_m, width), tl.float64 if wide_sums else tl.float32)
    up_sums = sums
    tl.assume(first_step < last_step)  # or ptxas may serialise wgmma
    for step in range(first_step, last_step):
        # Past K both blocks must read as zero: zero times a stray NaN would still be NaN.
        done = tl.cast(step, a_k.dtype) * block_k
        a_block = tl.load(a_pointers, (rows < m) & (depth < a_k - done)[None, :], 0.0)
        sums = multiply_add(a_block, _load(b_pointers, b, done, depth, cols), sums, tf32)
        a_pointers += a_step
        b_pointers += b_step
        if up is not None:
            up_sums = multiply_add(
                a_block, _load(up_pointers, up, done, depth, cols), up_sums, tf32
            )
            up_pointers += tl.cast(up.strides[len(batch)], tl.int64) * block_k

    totals, is_last = (sums,) if up is None else (sums, up_sums), True
    if scratch is not None and slot >= 0:
        places = tl.arange(0, block_m)[:, None] * width + tl.arange(0, width)[None, :]
        offsets = (places,) if up is None else (places, places + block_m * width)
        totals, is_last = partials.combine(
            totals, offsets, scratch, slot, seen, part, shares.parts, sums_per_thread
        )
    results = epilogue.finish(totals, terms, recipe, (unravel(matrix, batch), rows, cols, is_last))
    results = round_to(results, out.pointer.dtype.element_ty)
    tl.store(
        pointers_to(out, batch, matrix, rows, cols), results, inside(out, rows, cols) & is_last
    )


@triton.jit
def _load(
    pointers: tl.tensor, b: Strided, done: tl.tensor, depth: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    k, n = b.sizes
    return tl.load(pointers, (depth < k - done)[:, None] & (cols < n), 0.0)


_WIDENED = "fp32 in fp64"

# Rows of (block_m, block_n, block_k, num_warps, num_stages).
_HALF_TILES = [
    (128, 256, 64, 8, 3),
    (256, 128, 64, 8, 3),
    (128, 256, 32, 8, 4),
    (128, 128, 64, 8, 3),
    (128, 128, 32, 4, 4),
    (128, 64, 64, 4, 4),
    (64, 128, 64, 4, 4),
    (128, 64, 32, 4, 3),
    (64, 128, 32, 8, 3),
    (64, 64, 128, 4, 4),
    (64, 64, 64, 4, 3),
    (64, 64, 32, 4, 3),
    (64, 32, 128, 4, 5),
    (64, 16, 128, 4, 5),
    (32, 64, 64, 4, 3),
    (32, 32, 128, 4, 5),
    (32, 32, 32, 2, 2),
    (16, 128, 128, 4, 4),
    (16, 64, 128, 4, 4),
    (16, 64, 64, 4, 3),
    (16, 32, 256, 4, 5),
    (16, 16, 256, 4, 5),
    (16, 16, 16, 1, 2),
]
_FP32_TILES = [
    (128, 128, 32, 8, 3),
    *((128, 128, 16, 8, stages) for stages in (1, 2, 3, 4)),  # the tile of the CUDA ladder's rung 9
    (128, 64, 32, 4, 3),
    (64, 128, 32, 4, 3),
    (64, 64, 32, 4, 3),
    (32, 128, 32, 4, 3),
    (32, 64, 32, 4, 3),
    (32, 32, 32, 4, 4),
    (16, 128, 32, 4, 4),
    (16, 32, 64, 4, 4),
    (16, 16, 16, 1, 2),
]
_WIDENED_TILES = [*_FP32_TILES, (64, 64, 16, 4, 3), (32, 32, 64, 2, 4), (16, 16, 64, 2, 4)]
_TF32_TILES = [
    (256, 128, 32, 8, 3),
    (128, 128, 32, 8, 3),
    (128, 64, 32, 4, 3),
    (64, 32, 64, 4, 4),
    (32, 32, 64, 4, 4),
    (16, 32, 128, 4, 4),
    (16, 16, 16, 1, 2),
]
_FP64_TILES = [
    (128, 64, 16, 4, 3),
    (64, 64, 16, 4, 3),
    (32, 32, 32, 4, 3),
    (16, 32, 64, 4, 3),
    (16, 16, 16, 1, 2),
]
_TILES = {
    "fp16": _HALF_TILES,
    "bf16": _HALF_TILES,
    "fp32": _FP32_TILES,
    _WIDENED: _WIDENED_TILES,
    "tf32": _TF32_TILES,
    "fp64": _FP64_TILES,
}
_HALF_SPLIT_TILES = [
    (64, 64, 64, 4, 3),
    (64, 16, 128, 4, 3),
    (32, 32, 64, 4, 3),
    (16, 64, 128, 4, 3),
    (16, 16, 128, 4, 3),
]
_WIDE_SPLIT_TILES = [(64, 64, 32, 4, 3), (32, 32, 32, 4, 3), (16, 32, 64, 4, 3)]
_SPLIT_TILES = {
    "fp16": _HALF_SPLIT_TILES,
    "bf16": _HALF_SPLIT_TILES,
    "fp32": _WIDE_SPLIT_TILES,
    _WIDENED: [*_WIDE_SPLIT_TILES, (32, 32, 64, 2, 4), (16, 16, 128, 2, 4)],
    "tf32": _WIDE_SPLIT_TILES,
    "fp64": _WIDE_SPLIT_TILES[1:],
}

# Elsewhere than in 16-bit wgmma, only one tile for every M makes sure of one order of summation.
# With fewer than 64 rows, TF32 takes the same instruction in every layout.
_INVARIANT_TILE = (64, 64, 32, 4, 3)
_INVARIANT_TILES = {"tf32": (32, 64, 32, 4, 3), "fp64": (64, 64, 16, 4, 3)}
_WGMMA_ROWS = 64

# How many of a thread's 255 registers may go to sums and addresses before it spills. Operands
# wider than 16 bits pass through registers too, and more of them outside Hopper.
_REGISTERS_HALF, _REGISTERS_WIDE_ON_HOPPER, _REGISTERS_WIDE = 210, 180, 130

_NARROWEST_ASYNC_COPY = 4  # bytes
_NARROWEST_DOT = 16  # columns

_MAX_CUT_PROGRAMS = 4  # for each SM
_OTHER_REGISTERS = 48


class PointerFamily(Family):
    name = "pointer"

    def refusal(self, problem: Problem, device: Device) -> None:
        return None

    def space(self, problem: Problem, device: Device) -> list[Config]:
        wide = _REGISTERS_WIDE_ON_HOPPER if device.capability == HOPPER else _REGISTERS_WIDE
        registers = _REGISTERS_HALF if problem.a.dtype.itemsize == 2 else wide
        configs = _space(_Widths.of(problem, device), registers)
        return [c for c in configs if c.block_n >= _NARROWEST_DOT * problem.epilogue.ways]

    def invariant_space(self, problem: Problem, device: Device) -> list[Config]:
        cut = problem.has_several_runs
        if adds_in_one_order(problem, device):
            return [
                c
                for c in self.space(problem, device)
                if c.block_m >= _WGMMA_ROWS and c.option("split") == cut
            ]
        tile = _INVARIANT_TILES.get(problem.arithmetic, _INVARIANT_TILE)
        return [config.with_option("split", cut) for config in in_each_order("pointer", [tile])]

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        # Hopper's and Blackwell's tensor cores read a stage in place; others copy it to registers
        # first, which frees its buffer.
        in_place = (
            HOPPER <= device.capability < 120
            and config.block_m >= _WGMMA_ROWS
            and problem.arithmetic in ("fp16", "bf16", "tf32")
        )
        buffers = config.num_stages if in_place else max(1, config.num_stages - 1)
        # Afterwards the same memory regroups the tile, so that its stores are wide.
        tile_bytes = config.block_m * config.block_n * costs.regrouped_bytes(problem)
        return max(buffers * costs.stage_bytes(problem, config), tile_bytes) + costs.BARRIER_BYTES

    def demands(self, problem: Problem, device: Device, config: Config) -> Demands:
        a, b, out = problem.operands
        widths, results = _Widths.of(problem, device), costs.results_per_thread(config)
        side = round(math.sqrt(32 * results))  # of the square that a warp computes
        registers = widths.registers(config) + _OTHER_REGISTERS
        if widths.arithmetic == _WIDENED:
            registers += results + side * config.block_k / 16
        shared_bytes = self.shared_bytes(problem, device, config)
        resident = costs.resident_programs(device, config, shared_bytes, registers)
        pipelined = min(a.vector, b.vector) * a.dtype.itemsize >= _NARROWEST_ASYNC_COPY
        math_path = _math_path(problem, config, widths.arithmetic)
        return Demands(
            path=f"pointer, {math_path}",
            resident=resident,
            prefetched=config.num_stages - 1 if pipelined else 0,
            feed=costs.feed_clocks(problem, config, side, side),
            loads=widths.loads(config),
            stores=results / out.vector,
            cut_programs=config.option("split") * min(resident, _MAX_CUT_PROGRAMS),
            niche=math_path == "wgmma",  # beside the Gluon kernel
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        tiling = Tiling.of(problem, config)
        starts_early, dtype = can_start_early(device), sums_dtype(problem, device)
        scratch: Argument = Constant(None)
        shares, scratch_bytes, up = Shares.of(tiling, config, programs=0), 0, problem.epilogue.up
        if config.option("split") and tiling.tiles <= MAX_COUNT // 2:
            programs = device.sm_count * self.demands(problem, device, config).cut_programs
            shares = Shares.for_problem(problem, config, programs)
            size = config.block_m * config.block_n
            scratch, scratch_bytes = partials.scratch(shares, 1, size, dtype)
        arguments: dict[str, Argument] = {
            "a": strided(Slot.A, problem.a),
            "b": strided(Slot.B, problem.b),
            "up": strided(Slot.UP, up) if up else Constant(None),
            "out": strided(Slot.OUT, problem.out),
            **epilogue.arguments(problem),
            "label": names.label(problem, config),
            "scratch": scratch,
            "batch": problem.batch,
            "tiles_m": tiling.tiles_m,
            "tiles_n": tiling.tiles_n,
            "group": band_rows(tiling, config),
            "shares": shares,
            "sums_per_thread": Constant(max(1, int(costs.results_per_thread(config)))),
            "block_m": Constant(config.block_m),
            "block_n": Constant(config.block_n),
            "block_k": Constant(config.block_k),
            "many_tiles": Constant(tiling.tiles > MAX_COUNT),
            "tf32": Constant(problem.precision == "tf32"),
            "wide_sums": Constant(dtype == torch.float64),
            "starts_early": Constant(starts_early),
        }
        return [
            Launch(
                pointer_gemm,
                min(shares.jobs - first_tile, MAX_COUNT),
                arguments | {"first_tile": first_tile},
                config.num_warps,
                config.num_stages,
                starts_early,
                scratch_bytes,
            )
            for first_tile in range(0, shares.jobs, MAX_COUNT)
        ]


class _Widths(NamedTuple):
    """All of a problem that a config's registers depend on."""

    arithmetic: str
    a_vector: int
    b_vector: int
    narrow_stores: bool

    @classmethod
    def of(cls, problem: Problem, device: Device) -> "_Widths":
        a, b, out = problem.operands
        narrow_stores = out.vector * out.dtype.itemsize < VECTOR_BYTES
        widened = a.dtype == torch.float32 and sums_dtype(problem, device) == torch.float64
        b_vector = min(b.vector, (problem.epilogue.up or b).vector)
        return cls(_WIDENED if widened else problem.arithmetic, a.vector, b_vector, narrow_stores)

    def loads(self, config: Config) -> float:
        """For each thread and step."""
        loads = (config.block_m / self.a_vector + config.block_n / self.b_vector) * config.block_k
        return loads / (32 * config.num_warps)

    def registers(self, config: Config) -> float:
        """For sums and addresses. Narrow accesses mean more of them, each with an address."""
        results = costs.results_per_thread(config)
        sums = 2 * results if self.arithmetic == "fp64" else results
        per_load = 3 if self.arithmetic == "tf32" else 2  # rounding holds the value as well
        return sums + per_load * self.loads(config) + (2 * results if self.narrow_stores else 0)


@functools.cache
def _space(widths: _Widths, max_registers: int) -> list[Config]:
    configs = in_each_order("pointer", _TILES[widths.arithmetic])
    split = in_each_order("pointer", _SPLIT_TILES[widths.arithmetic])
    configs += [config.with_option("split", 1) for config in split]
    return [config for config in configs if widths.registers(config) <= max_registers]


def _math_path(problem: Problem, config: Config, arithmetic: str) -> str:
    if problem.a.dtype.itemsize == 2:
        instruction = "wgmma" if config.block_m >= _WGMMA_ROWS else "mma"
        narrowest = min(problem.a.vector, problem.b.vector)
        return instruction + {8: "", 1: ", unaligned"}.get(narrowest, ", narrow copies")
    if arithmetic == "fp32" and problem.b.layout == "t":
        return "fp32, bank conflicts"
    return arithmetic


FAMILY = PointerFamily()
