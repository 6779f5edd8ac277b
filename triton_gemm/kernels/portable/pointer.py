"""The family that takes every problem, on every GPU."""

import functools
import math
from typing import NamedTuple

import torch

from triton_gemm.core.device import HOPPER, Device
from triton_gemm.core.operand import VECTOR_BYTES
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import epilogue, groups, names, resources, scaling, split_k
from triton_gemm.kernels.addressing import strided
from triton_gemm.kernels.arithmetic import adds_in_one_order, as_triton, sums_dtype, tf32_rounding
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.launch import Argument, Constant, Launch, Slot
from triton_gemm.kernels.portable import pointer_configs
from triton_gemm.kernels.portable.pointer_kernel import pointer_gemm
from triton_gemm.kernels.resources import Demands
from triton_gemm.kernels.scaling import Scaling
from triton_gemm.kernels.scheduler import (
    MAX_COUNT,
    Tiling,
    band_rows,
    can_start_early,
    in_each_order,
)
from triton_gemm.kernels.stream_k import Shares, cut_cost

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
        registers = _REGISTERS_HALF if problem.a.dtype.itemsize <= 2 else wide
        configs = _space(_Widths.of(problem, device), registers)
        if problem.promotes:
            return [config for config in configs if config.block_k == scaling.BLOCK.value]
        if problem.groups:
            return [config for config in configs if not config.option("split")]
        return [c for c in configs if c.block_n >= _NARROWEST_DOT * problem.epilogue.ways]

    def invariant_space(self, problem: Problem, device: Device) -> list[Config]:
        cut = problem.has_several_runs
        if adds_in_one_order(problem, device):
            return [
                c
                for c in self.space(problem, device)
                if c.block_m >= resources.WGMMA_ROWS and c.option("split") == cut
            ]
        tile = pointer_configs.INVARIANT_TILES.get(
            problem.arithmetic, pointer_configs.INVARIANT_TILE
        )
        return [config.with_option("split", cut) for config in in_each_order("pointer", [tile])]

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        # Hopper's and Blackwell's tensor cores read a stage in place; others copy it to registers
        # first, which frees its buffer.
        in_place = (
            HOPPER <= device.capability < 120
            and config.block_m >= resources.WGMMA_ROWS
            and problem.arithmetic in ("fp8", "int8", "fp16", "bf16", "tf32")
        )
        buffers = config.num_stages if in_place else max(1, config.num_stages - 1)
        # Afterwards the same memory regroups the tile, so that its stores are wide.
        tile_bytes = config.block_m * config.block_n * resources.regrouped_bytes(problem)
        return (
            max(buffers * resources.stage_bytes(problem, config), tile_bytes)
            + resources.BARRIER_BYTES
        )

    def demands(self, problem: Problem, device: Device, config: Config) -> Demands:
        a, b, out = problem.operands
        widths, results = _Widths.of(problem, device), resources.results_per_thread(config)
        side = round(math.sqrt(32 * results))  # of the square that a warp computes
        registers = widths.registers(config) + _OTHER_REGISTERS
        if widths.arithmetic == pointer_configs.WIDENED:
            registers += results + side * config.block_k / 16
        shared_bytes = self.shared_bytes(problem, device, config)
        resident = resources.resident_programs(device, config, shared_bytes, registers)
        pipelined = min(a.vector, b.vector) * a.dtype.itemsize >= _NARROWEST_ASYNC_COPY
        math_path = _math_path(problem, config, widths.arithmetic)
        return Demands(
            path=f"pointer, {math_path}",
            resident=resident,
            prefetched=config.num_stages - 1 if pipelined else 0,
            feed=resources.feed_clocks(problem, config, side, side),
            loads=widths.loads(config),
            stores=results / out.vector,
            cut_programs=config.option("split") * min(resident, _MAX_CUT_PROGRAMS),
            cut_cost=cut_cost(problem, config),
            niche=math_path == "wgmma",  # beside the Gluon kernel
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        tiling = Tiling.of(problem, config)
        starts_early, dtype = can_start_early(device), sums_dtype(problem, device)
        if problem.promotes and dtype == torch.int32:  # Triton would add int32 in the tensor core,
            dtype = torch.int64  # which saturates
        shares, workspace, up = Shares.uncut(tiling), split_k.Workspace(), problem.epilogue.up
        if config.option("split") and tiling.tiles <= MAX_COUNT // 2:
            programs = device.sm_count * self.demands(problem, device, config).cut_programs
            shares = Shares.for_problem(problem, config, programs)
            size = config.block_m * config.block_n
            workspace = split_k.workspace(shares, 1, size, dtype)
        arguments: dict[str, Argument] = {
            "a": strided(Slot.A, problem.a),
            "b": strided(Slot.B, problem.b),
            "up": strided(Slot.UP, up) if up else Constant(None),
            "out": strided(Slot.OUT, problem.out),
            **epilogue.arguments(problem),
            "label": names.label(problem, config),
            "scales": scaling.argument(problem),
            "offsets": groups.argument(problem),
            "scratch": workspace.argument,
            "batch": problem.batch,
            "tiles_m": tiling.tiles_m,
            "tiles_n": tiling.tiles_n,
            "group": band_rows(tiling, config),
            "shares": shares,
            "sums_per_thread": Constant(max(1, int(resources.results_per_thread(config)))),
            "block_m": Constant(config.block_m),
            "block_n": Constant(config.block_n),
            "block_k": Constant(config.block_k),
            "many_tiles": Constant(tiling.tiles > MAX_COUNT),
            "tf32": Constant(tf32_rounding(problem, device)),
            "sums_type": Constant(as_triton(dtype)),
            "scale": Constant(Scaling.of(problem)),
            "grouped": Constant(problem.groups.side if problem.groups else ""),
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
                workspace.scratch_bytes,
                workspace.counters,
            )
            for first_tile in range(0, shares.jobs, MAX_COUNT)
        ]


class _Widths(NamedTuple):
    """All of a problem that a config's registers depend on."""

    arithmetic: str
    a_vector: int
    b_vector: int
    narrow_stores: bool
    sums: int  # registers for each result

    @classmethod
    def of(cls, problem: Problem, device: Device) -> "_Widths":
        a, b, out = problem.operands
        narrow_stores = out.vector * out.dtype.itemsize < VECTOR_BYTES
        widened = a.dtype == torch.float32 and sums_dtype(problem, device) == torch.float64
        a_vector, b_vector = a.vector, min(b.vector, (problem.epilogue.up or b).vector)
        if problem.groups and problem.groups.side == "m":  # a group starts on any element
            a_vector = a_vector if a.col_stride == 1 else 1
        elif problem.groups:
            a_vector = a_vector if a.row_stride == 1 else 1
            b_vector = b_vector if b.col_stride == 1 else 1
        sums = (
            2 if a.dtype == torch.float64 else 1 + problem.promotes * (1 if problem.scales else 2)
        )
        arithmetic = pointer_configs.WIDENED if widened else problem.arithmetic
        return cls(arithmetic, a_vector, b_vector, narrow_stores, sums)

    def loads(self, config: Config) -> float:
        """For each thread and step."""
        loads = (config.block_m / self.a_vector + config.block_n / self.b_vector) * config.block_k
        return loads / (32 * config.num_warps)

    def registers(self, config: Config) -> float:
        """For sums and addresses. Narrow accesses mean more of them, each with an address."""
        results = resources.results_per_thread(config)
        sums = self.sums * results
        per_load = 3 if self.arithmetic == "tf32" else 2  # rounding holds the value as well
        return sums + per_load * self.loads(config) + (2 * results if self.narrow_stores else 0)


@functools.cache
def _space(widths: _Widths, max_registers: int) -> list[Config]:
    configs = in_each_order("pointer", pointer_configs.TILES[widths.arithmetic])
    split = in_each_order("pointer", pointer_configs.SPLIT_TILES[widths.arithmetic])
    configs += [config.with_option("split", 1) for config in split]
    return [config for config in configs if widths.registers(config) <= max_registers]


def _math_path(problem: Problem, config: Config, arithmetic: str) -> str:
    if problem.a.dtype.itemsize <= 2:
        instruction = "wgmma" if config.block_m >= resources.WGMMA_ROWS else "mma"
        narrowest = min(problem.a.vector, problem.b.vector) * problem.a.dtype.itemsize
        turned = problem.a.dtype.itemsize == 1 and problem.a.layout + problem.b.layout != "nt"
        if narrowest < _NARROWEST_ASYNC_COPY or turned:
            return f"{instruction}, unaligned"
        return instruction if narrowest == VECTOR_BYTES else f"{instruction}, narrow copies"
    if arithmetic == "fp32" and problem.b.layout == "t":
        return "fp32, bank conflicts"
    return arithmetic


FAMILY = PointerFamily()
