"""The kernel that takes every problem: one tile a program, masked loads through pointers.

Triton turns the loads into a ring of `num_stages` asynchronous copies (cp.async) wherever it
can prove that a thread's access is at least 4 bytes wide. The launch tells it how wide.
"""

import functools
import math
from typing import NamedTuple

import triton
import triton.language as tl

from triton_gemm.device import HOPPER, Device
from triton_gemm.kernels import costs
from triton_gemm.kernels.arithmetic import multiply_add, round_to, zero_sums
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.costs import Pace
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.launch import Argument, Constant, Launch, Multiple, Pointer, Slot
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
def pointer_gemm(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    batch: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    out_strides: tl.tuple,
    first_tile: tl.tensor,
    tiles_m: tl.tensor,
    tiles_n: tl.tensor,
    steps: tl.tensor,
    group: tl.tensor,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    many_tiles: tl.constexpr,
    tf32: tl.constexpr,
    starts_early: tl.constexpr,
) -> None:
    tile = first_tile + tl.program_id(0)
    if many_tiles:  # 64-bit division is slow, so only where 32 bits cannot number the tiles
        tile, tiles_m, tiles_n = tile.to(tl.int64), tiles_m.to(tl.int64), tiles_n.to(tl.int64)
    matrix, tile_m, tile_n = locate_tile(tile, tiles_m, tiles_n, group, len(batch) > 0)
    rows = tile_m.to(tl.int64) * block_m + tl.arange(0, block_m)[:, None]
    cols = tile_n.to(tl.int64) * block_n + tl.arange(0, block_n)[None, :]
    depth = tl.arange(0, block_k)

    a_pointers = a + _offsets(matrix, rows, depth[None, :], batch, a_strides)
    b_pointers = b + _offsets(matrix, depth[:, None], cols, batch, b_strides)
    a_step = tl.cast(a_strides[len(batch) + 1], tl.int64) * block_k
    b_step = tl.cast(b_strides[len(batch)], tl.int64) * block_k

    await_previous_kernel(starts_early)
    sums = zero_sums(block_m, block_n, a.dtype.element_ty)
    for step in range(steps):
        # Past K both blocks must read as zero: zero times a stray NaN would still be NaN.
        in_k = depth < k - tl.cast(step, k.dtype) * block_k
        a_block = tl.load(a_pointers, mask=(rows < m) & in_k[None, :], other=0.0)
        b_block = tl.load(b_pointers, mask=in_k[:, None] & (cols < n), other=0.0)
        sums = multiply_add(a_block, b_block, sums, tf32)
        a_pointers += a_step
        b_pointers += b_step

    out_pointers = out + _offsets(matrix, rows, cols, batch, out_strides)
    tl.store(out_pointers, round_to(sums, out.dtype.element_ty), mask=(rows < m) & (cols < n))


@triton.jit
def _offsets(
    matrix: tl.tensor, rows: tl.tensor, cols: tl.tensor, batch: tl.tuple, strides: tl.tuple
) -> tl.tensor:
    """Element offsets, in 64 bits: a small view can have strides that overflow 32."""
    start = tl.cast(0, tl.int64)
    for dim in tl.static_range(len(batch) - 1, -1, -1):
        start += (matrix % batch[dim]).to(tl.int64) * strides[dim]
        matrix = matrix // batch[dim]
    row_offsets = start + rows.to(tl.int64) * strides[len(batch)]
    return row_offsets + cols.to(tl.int64) * strides[len(batch) + 1]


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
    "tf32": _TF32_TILES,
    "fp64": _FP64_TILES,
}

# How many of a thread's 255 registers may go to sums and addresses before it spills. Operands
# wider than 16 bits pass through registers too, and more of them outside Hopper.
_REGISTERS_HALF, _REGISTERS_WIDE_ON_HOPPER, _REGISTERS_WIDE = 210, 180, 130

# A grid holds under 2^31 programs.
_MAX_PROGRAMS = 2**30

_NARROWEST_ASYNC_COPY = 4  # bytes

# For the cost model. A step's math takes (first + second / results a thread) times its time at
# peak, since fewer results mean more operand reads for each, and stalls for the third in clocks.
_MATH_COSTS = {
    "half": (1.0, 29.0, 59.0),
    "half, few rows": (2.2, 30.0, 340.0),
    "fp32": (1.3, 5.6, 290.0),
    "fp32, bank conflicts": (1.6, 83.0, 64.0),
    "tf32": (3.3, 110.0, 480.0),
    "fp64": (1.0, 4.3, 120.0),
}
_LINE_CLOCKS = 2.0
_ISSUE_CLOCKS = 3.0
_LOAD_STALL_CLOCKS = 13.0
_STORE_CLOCKS = 11.0
_FILL_COST = 1.9
_OTHER_REGISTERS = 48


class PointerFamily(Family):
    name = "pointer"

    def refusal(self, problem: Problem, device: Device) -> None:
        return None

    def space(self, problem: Problem, device: Device) -> list[Config]:
        wide = _REGISTERS_WIDE_ON_HOPPER if device.capability == HOPPER else _REGISTERS_WIDE
        return _space(
            _Widths.of(problem), _REGISTERS_HALF if problem.a.dtype.itemsize == 2 else wide
        )

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        # Hopper's and Blackwell's tensor cores read a stage in place; others copy it to registers
        # first, which frees its buffer.
        in_place = (
            HOPPER <= device.capability < 120
            and config.block_m >= 64
            and problem.arithmetic in ("fp16", "bf16", "tf32")
        )
        buffers = config.num_stages if in_place else max(1, config.num_stages - 1)
        # Afterwards the same memory regroups the tile, so that its stores are wide.
        tile_bytes = config.block_m * config.block_n * problem.out.dtype.itemsize
        return max(buffers * costs.stage_bytes(problem, config), tile_bytes) + costs.BARRIER_BYTES

    def pace(self, problem: Problem, device: Device, config: Config) -> Pace:
        a, b, out = problem.operands
        widths = _Widths.of(problem)
        results, loads = costs.results_per_thread(config), widths.loads(config)
        math_cost, feed_cost, stall_clocks = _MATH_COSTS[_math_path(problem, config)]
        math_clocks = costs.math_clocks(problem, device, config) * (math_cost + feed_cost / results)
        load_clocks = (
            _LINE_CLOCKS * costs.step_lines(problem, config) * _share_inside(problem, config)
        )
        issue_clocks = _ISSUE_CLOCKS * config.num_warps * loads

        step_alone = math_clocks + stall_clocks + _LOAD_STALL_CLOCKS * loads
        tile_clocks = costs.store_clocks(problem, config)
        tile_clocks += _STORE_CLOCKS * config.num_warps * results / out.vector
        copy_bytes = min(a.vector, b.vector) * a.dtype.itemsize
        if config.num_stages == 1 or copy_bytes < _NARROWEST_ASYNC_COPY:
            step_alone += costs.LOAD_LATENCY
        else:
            step_alone = costs.overlapped(step_alone, costs.LOAD_LATENCY / (config.num_stages - 1))
            tile_clocks += _FILL_COST * (config.num_stages - 1) * issue_clocks

        registers = widths.registers(config) + _OTHER_REGISTERS
        shared_bytes = self.shared_bytes(problem, device, config)
        return Pace(
            resident=costs.resident_programs(device, config, shared_bytes, registers),
            step_busy=costs.overlapped(math_clocks + issue_clocks, load_clocks),
            step_alone=step_alone,
            tile_busy=tile_clocks,
            tile_alone=tile_clocks,
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        a, b, out = problem.operands
        tiling = Tiling.of(problem, config)
        starts_early = can_start_early(device)
        arguments: dict[str, Argument] = {
            "a": Pointer(Slot.A, a.dtype, a.base_aligned),
            "b": Pointer(Slot.B, b.dtype, b.base_aligned),
            "out": Pointer(Slot.OUT, out.dtype, out.base_aligned),
            "m": _size(problem.m, (a, a.row_stride), (out, out.row_stride)),
            "n": _size(problem.n, (b, b.col_stride), (out, out.col_stride)),
            "k": _size(problem.k, (a, a.col_stride), (b, b.row_stride)),
            "batch": problem.batch,
            "a_strides": _strides(a),
            "b_strides": _strides(b),
            "out_strides": _strides(out),
            "tiles_m": tiling.tiles_m,
            "tiles_n": tiling.tiles_n,
            "steps": tiling.steps,
            "group": band_rows(tiling, config),
            "block_m": Constant(config.block_m),
            "block_n": Constant(config.block_n),
            "block_k": Constant(config.block_k),
            "many_tiles": Constant(tiling.tiles > _MAX_PROGRAMS),
            "tf32": Constant(problem.precision == "tf32"),
            "starts_early": Constant(starts_early),
        }
        return [
            Launch(
                pointer_gemm,
                min(tiling.tiles - first_tile, _MAX_PROGRAMS),
                arguments | {"first_tile": first_tile},
                config.num_warps,
                config.num_stages,
                starts_early,
            )
            for first_tile in range(0, tiling.tiles, _MAX_PROGRAMS)
        ]


class _Widths(NamedTuple):
    """All of a problem that a config's registers depend on."""

    arithmetic: str
    a_vector: int
    b_vector: int
    narrow_stores: bool

    @classmethod
    def of(cls, problem: Problem) -> "_Widths":
        a, b, out = problem.operands
        narrow_stores = out.vector * out.dtype.itemsize < VECTOR_BYTES
        return cls(problem.arithmetic, a.vector, b.vector, narrow_stores)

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
    return [config for config in configs if widths.registers(config) <= max_registers]


def _math_path(problem: Problem, config: Config) -> str:
    if problem.a.dtype.itemsize == 2:
        return "half" if config.block_m >= 64 else "half, few rows"
    if problem.arithmetic == "fp32" and problem.b.layout == "t":
        return "fp32, bank conflicts"
    return problem.arithmetic


def _share_inside(problem: Problem, config: Config) -> float:
    """Of a step's loads, those that are not masked off."""
    inside = min(config.block_m, problem.m) + min(config.block_n, problem.n)
    return inside / (config.block_m + config.block_n) * min(1, problem.k / config.block_k)


def _size(size: int, *users: tuple[Operand, int]) -> Multiple:
    """A vector needs one mask for all its elements, so the size along it must be a multiple."""
    widest = max(operand.vector if stride == 1 else 1 for operand, stride in users)
    return Multiple(size, math.gcd(size, widest))


def _strides(operand: Operand) -> tuple[Argument, ...]:
    vector = operand.vector
    return tuple(
        Constant(1) if stride == 1 else Multiple(stride, vector) for stride in operand.strides
    )


FAMILY = PointerFamily()
