"""The family that takes every problem, on every GPU."""

import functools
import math
from typing import NamedTuple

import torch

from triton_gemm.core.device import Device
from triton_gemm.core.operand import VECTOR_BYTES
from triton_gemm.core.problem import Problem
from triton_gemm.epilogues.description import REDUCED_COLS
from triton_gemm.formats.scaled import BLOCK
from triton_gemm.kernels import groups, resources, split_k
from triton_gemm.kernels.arguments import common_arguments
from triton_gemm.kernels.arithmetic import (
    accumulator_dtype,
    adds_in_one_order,
    as_triton,
)
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.launch import Constant, Launch
from triton_gemm.kernels.packed import PackingTraits
from triton_gemm.kernels.portable import pointer_configs
from triton_gemm.kernels.portable.pointer_kernel import pointer_gemm
from triton_gemm.kernels.resources import ResourceUsage
from triton_gemm.kernels.scales import ScaleTraits, scales_argument
from triton_gemm.kernels.scheduler import MAX_COUNT, Tiling, in_each_order, uses_pdl
from triton_gemm.kernels.stream_k import StreamK, split_cost

# How many of a thread's 255 registers may go to accumulators and addresses before it spills.
# Operands wider than 16 bits pass through registers too, and more of them outside Hopper.
_REGISTERS_HALF, _REGISTERS_WIDE_ON_HOPPER, _REGISTERS_WIDE = 210, 180, 130

_NARROWEST_ASYNC_COPY = 4  # bytes
_NARROWEST_DOT = 16  # columns

_MAX_SPLIT_K_PROGRAMS = 4  # for each SM
_OTHER_REGISTERS = 48
_MOST_BESIDE_A_TILE = 64  # accumulators of a thread


class PointerFamily(Family):
    name = "pointer"
    unpacks = reduces = adds_to_out = mirrors = reads_complex = True

    def refusal(self, problem: Problem, device: Device) -> None:
        return None

    def space(self, problem: Problem, device: Device) -> list[Config]:
        wide = _REGISTERS_WIDE_ON_HOPPER if device.architecture.has_wgmma else _REGISTERS_WIDE
        registers = _REGISTERS_HALF if problem.a.dtype.itemsize <= 2 else wide
        configs = _space(_Widths.of(problem, device), registers, bool(problem.batch))
        if problem.promotes:
            return [config for config in configs if config.block_k == BLOCK]
        if problem.groups:
            return [config for config in configs if not config.option("split")]
        if problem.epilogue.adds_to_out or problem.has_unstaged_input:  # it takes registers too
            configs = [c for c in configs if resources.results_per_thread(c) <= _MOST_BESIDE_A_TILE]
        narrowest = REDUCED_COLS if problem.epilogue.is_by_blocks else _NARROWEST_DOT
        return [c for c in configs if c.block_n >= narrowest * problem.products]

    def invariant_space(self, problem: Problem, device: Device) -> list[Config]:
        splits = problem.has_fixed_splits
        if adds_in_one_order(problem, device) and not problem.epilogue.reductions:
            return [
                c
                for c in self.space(problem, device)
                if c.block_m >= resources.WGMMA_ROWS and c.option("split") == splits
            ]
        tile = pointer_configs.TILES[_tiles_for(problem)].invariant
        return [config.with_option("split", splits) for config in in_each_order("pointer", [tile])]

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        # Hopper's and Blackwell's tensor cores read a stage in place; others copy it to registers
        # first, which frees its buffer.
        in_place = (
            device.architecture.multiplies_from_shared
            and config.block_m >= resources.WGMMA_ROWS
            and problem.arithmetic in ("fp8", "int8", "fp16", "bf16", "tf32")
        )
        buffers = config.num_stages if in_place else max(1, config.num_stages - 1)
        # Afterwards the same memory converts the tile's layout, so that its stores are wide.
        tile_bytes = config.block_m * config.block_n * resources.regrouped_bytes(problem)
        pipeline_bytes = buffers * resources.stage_bytes(problem, config)
        if problem.packing:  # the unpacked block changes its layout there, as words
            pipeline_bytes += 4 * config.block_n * config.block_k
        return max(pipeline_bytes, tile_bytes) + resources.BARRIER_BYTES

    def usage(self, problem: Problem, device: Device, config: Config) -> ResourceUsage:
        a, b, out = problem.operands
        widths, results = _Widths.of(problem, device), resources.results_per_thread(config)
        side = round(math.sqrt(32 * results))  # of the square that a warp computes
        registers = widths.registers(config) + _OTHER_REGISTERS
        if widths.arithmetic == pointer_configs.FP32_IN_FP64:
            registers += results + side * config.block_k / 16
        shared_bytes = self.shared_bytes(problem, device, config)
        resident = resources.resident_programs(device, config, shared_bytes, registers)
        pipelined = min(a.vector, b.vector) * a.dtype.itemsize >= _NARROWEST_ASYNC_COPY
        math_path = _math_path(problem, config, widths.arithmetic)
        return ResourceUsage(
            path=f"pointer, {math_path}",
            resident=resident,
            prefetched=config.num_stages - 1 if pipelined else 0,
            feed=resources.feed_clocks(problem, config, side, side),
            loads=widths.loads(config),
            stores=results / out.vector,
            split_programs=config.option("split") * min(resident, _MAX_SPLIT_K_PROGRAMS),
            split_cost=split_cost(problem, config),
            mirrors=problem.symmetric,
            niche=math_path == "wgmma",  # the Gluon kernel usually serves these problems
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        tiling, dtype = Tiling.of(problem, config), accumulator_dtype(problem, device)
        if problem.promotes and dtype == torch.int32:  # Triton would add int32 in the tensor core,
            dtype = torch.int64  # which saturates
        stream_k, workspace = StreamK.unsplit(tiling), split_k.Workspace()
        if config.option("split") and tiling.tiles <= MAX_COUNT // 2:
            programs = device.sm_count * self.usage(problem, device, config).split_programs
            stream_k = StreamK.for_problem(problem, config, programs)
            size = config.block_m * config.block_n
            workspace = split_k.workspace(problem, stream_k, 1, size, dtype)
        arguments = common_arguments(problem, device, config) | {
            "scales": scales_argument(problem),
            "offsets": groups.argument(problem),
            "workspace": workspace.argument,
            "stream_k": stream_k,
            "acc_per_thread": Constant(max(1, int(resources.results_per_thread(config)))),
            "many_tiles": Constant(tiling.tiles > MAX_COUNT),
            "acc_type": Constant(as_triton(dtype)),
            "scaling": Constant(ScaleTraits.of(problem)),
            "packing": Constant(
                problem.packing and PackingTraits.of(problem.packing, problem.a.dtype)
            ),
            "grouped": Constant(problem.groups.side if problem.groups else ""),
        }
        memory = workspace.scratch_bytes, workspace.counters
        settings = config.num_warps, config.num_stages, uses_pdl(device), *memory
        return [
            Launch(pointer_gemm, len(units), arguments | {"first_tile": units.start}, *settings)
            for first in range(0, stream_k.units, MAX_COUNT)
            for units in [range(first, min(first + MAX_COUNT, stream_k.units))]
        ]


class _Widths(NamedTuple):
    """All of a problem that a config's registers depend on."""

    arithmetic: str
    a_vector: int
    b_vector: int
    narrow_stores: bool
    accumulator: int  # registers for each result

    @classmethod
    def of(cls, problem: Problem, device: Device) -> "_Widths":
        a, b, out = problem.operands
        narrow_stores = out.vector * out.dtype.itemsize < VECTOR_BYTES or problem.symmetric
        widened = a.dtype == torch.float32 and accumulator_dtype(problem, device) == torch.float64
        a_vector, b_vector = a.vector, min(b.vector, (problem.up or b).vector)
        if problem.groups and problem.groups.side == "m":  # a group starts on any element
            a_vector = a_vector if a.col_stride == 1 else 1
        elif problem.groups:
            a_vector = a_vector if a.row_stride == 1 else 1
            b_vector = b_vector if b.col_stride == 1 else 1
        beside = problem.promotes * (1 if a.scales else 2)  # the totals; unscaled ones are int64
        accumulator = 2 if a.dtype == torch.float64 else 1 + beside
        arithmetic = pointer_configs.FP32_IN_FP64 if widened else _tiles_for(problem)
        return cls(arithmetic, a_vector, b_vector, narrow_stores, accumulator)

    def loads(self, config: Config) -> float:
        """Load instructions for each thread and step."""
        loads = (config.block_m / self.a_vector + config.block_n / self.b_vector) * config.block_k
        return loads / (32 * config.num_warps)

    def registers(self, config: Config) -> float:
        """For accumulators and addresses. Each narrow access needs an address of its own."""
        results = resources.results_per_thread(config)
        per_load = 3 if self.arithmetic == "tf32" else 2  # rounding holds the value as well
        return (self.accumulator + 2 * self.narrow_stores) * results + per_load * self.loads(config)


@functools.cache
def _space(widths: _Widths, max_registers: int, is_batch: bool) -> list[Config]:
    tiles = pointer_configs.TILES[widths.arithmetic]
    configs = in_each_order("pointer", [*tiles.whole, *(tiles.batched if is_batch else ())])
    configs += [config.with_option("split", 1) for config in in_each_order("pointer", tiles.split)]
    return [config for config in configs if widths.registers(config) <= max_registers]


def _tiles_for(problem: Problem) -> str:
    return pointer_configs.PACKED if problem.packing else problem.arithmetic


def _math_path(problem: Problem, config: Config, arithmetic: str) -> str:
    if problem.a.dtype.itemsize <= 2 and not problem.packing:
        instruction = "wgmma" if config.block_m >= resources.WGMMA_ROWS else "mma"
        narrowest = min(problem.a.vector, problem.b.vector) * problem.a.dtype.itemsize
        is_k_major = problem.a.layout + problem.b.layout == "nt"
        if narrowest < _NARROWEST_ASYNC_COPY or (problem.a.dtype.itemsize == 1 and not is_k_major):
            return f"{instruction}, unaligned"
        return instruction if narrowest == VECTOR_BYTES else f"{instruction}, narrow copies"
    if arithmetic == "fp32" and problem.b.layout == "t":
        return "fp32, bank conflicts"
    return arithmetic


FAMILY = PointerFamily()
