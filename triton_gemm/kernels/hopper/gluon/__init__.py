"""The warp-specialised family for Hopper, in Gluon, Triton's lower-level language.

Gluon is experimental, so nothing here imports it until a product might use it.
"""

import functools
import warnings
from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

import triton

from triton_gemm.core.device import Device
from triton_gemm.core.operand import Operand
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import epilogue, groups, names, resources, scaling, split_k
from triton_gemm.kernels.addressing import strided
from triton_gemm.kernels.arithmetic import adds_in_one_order, sums_dtype
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.hopper import descriptors, edges, launch_chunks
from triton_gemm.kernels.hopper.gluon import configs
from triton_gemm.kernels.hopper.gluon.traits import WARPGROUP, Design, can_stream
from triton_gemm.kernels.launch import Argument, Constant, Launch, Slot
from triton_gemm.kernels.resources import Demands
from triton_gemm.kernels.scheduler import (
    MAX_COUNT,
    Tiling,
    can_start_early,
    even_programs,
    tile_order,
)
from triton_gemm.kernels.stream_k import Shares, cut_cost

_MULTIPLIED = (Slot.A, Slot.B, Slot.UP)
_RAGGED = {"": (), "m": (Slot.OUT,), "k": (Slot.A, Slot.B)}  # by the side that offsets cut
_BATCH_DIMS = 3  # a descriptor has at most five
_USUAL_SUMS = 128  # for a thread


class Source(NamedTuple):
    """Where the loader finds an operand."""

    slot: Slot
    operand: Operand
    batch: tuple[int, ...]
    offset: int = 0


class GluonFamily(Family):
    name = "gluon"

    @property
    def failure(self) -> str | None:
        return _import_failure()

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.arithmetic == "fp32":
            return "takes float32 only as tf32"
        if problem.arithmetic == "fp64" and (problem.epilogue.activation or problem.epilogue.up):
            return "has no registers for an activation or a gate in float64"
        layouts = problem.a.layout + problem.b.layout
        if problem.a.dtype.itemsize == 1 and layouts != "nt":
            return "needs 8-bit operands to be contiguous along K"
        if problem.scales and problem.scales.span(problem.m, problem.n, problem.k) > MAX_COUNT:
            return "finds scales by 32-bit offsets, and these lie too far apart"
        if problem.groups and not layouts.startswith("n" if problem.groups.side == "m" else "tn"):
            return "needs operands that are not contiguous along the side that offsets cut"
        if problem.precision == "tf32" and (problem.a.layout, problem.b.layout) == ("t", "n"):
            return "needs one tf32 operand that is contiguous along K"
        if problem.epilogue.up and problem.b.layout != "t":
            return "needs a gated product's weights to be contiguous along K"
        space = self.space(problem, device)
        cause = descriptors.why_unloadable(problem, device, _BATCH_DIMS, space)
        return cause or self.why_unavailable(device)

    def why_unavailable(self, device: Device) -> str | None:
        return "does not run in Triton's interpreter" if device.interpreted else self.failure

    def space(self, problem: Problem, device: Device) -> list[Config]:
        return configs.space(problem)

    def invariant_space(self, problem: Problem, device: Device) -> list[Config]:
        configs = self.space(problem, device) if adds_in_one_order(problem, device) else []
        return [config for config in configs if config.option("stream") == problem.has_several_runs]

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        problem, config = _oriented(problem, config)
        return Design.of(problem, device, config).shared_bytes

    def demands(self, problem: Problem, device: Device, config: Config) -> Demands:
        problem, config = _oriented(problem, config)
        design = Design.of(problem, device, config)
        a_reads = 1 if design.a_in_registers else len(design.widths)
        rows = resources.WGMMA_ROWS // (WARPGROUP if problem.arithmetic == "fp64" else 1)
        return Demands(
            path=f"gluon, {_path(problem, design)}",
            resident=2 if design.turns else 1,
            prefetched=config.num_stages - 1,
            feed=resources.feed_clocks(problem, config, rows, config.block_n // a_reads),
            loads=design.sharers + len(design.widths),
            stores=0 if design.store_buffers else resources.results_per_thread(config),
            cut_programs=config.option("stream"),
            cut_cost=cut_cost(problem, config),
            moves=edges.may_move(problem),
            niche=problem.arithmetic != "fp64"
            and (config.block_m, config.block_n, design.turns) in configs.NICHES,
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        a_slot, b_slot = (Slot.B, Slot.A) if _is_swapped(problem, config) else (Slot.A, Slot.B)
        label = names.label(problem, config)
        problem, config = _oriented(problem, config)
        a, b = Source(a_slot, problem.a, problem.batch), Source(b_slot, problem.b, problem.batch)
        return self.launches_from(problem, device, config, a, b, label)

    def launches_from(
        self,
        problem: Problem,
        device: Device,
        config: Config,
        a: Source,
        b: Source,
        label: Constant,
        *,
        offsets: dict[Slot, int] | None = None,
        scratch_start: int = 0,
        planes: Argument | None = None,
    ) -> list[Launch]:
        """For a problem and a config as the kernel sees them. `offsets` are those of a panel."""
        design, tiling = Design.of(problem, device, config), Tiling.of(problem, config)
        shares = Shares.for_problem(problem, config, device.sm_count * config.option("stream"))
        sums = sums_dtype(problem, device)
        workspace = split_k.workspace(
            shares, design.sharers, design.rows * design.block_n, sums, scratch_start
        )
        absent, extras = Constant(None), problem.epilogue

        def source(slot: Slot, operand: Operand | None) -> Source | None:
            offset = offsets.get(slot, 0) if offsets else 0
            return None if operand is None else Source(slot, operand, problem.batch, offset)

        def blocks(source: Source | None, rows: int, cols: int) -> Argument:
            if not (source and cols):
                return absent
            if source.slot in _RAGGED[design.grouped]:
                return descriptors.describe_ragged(source.slot, source.operand, rows, cols)
            descriptor = descriptors.describe(source.slot, source.operand, source.batch, rows, cols)
            rounds = problem.precision == "tf32" and source.slot in _MULTIPLIED
            if source.offset or rounds:
                return replace(descriptor, offset=source.offset, rounds_to_tf32=rounds)
            return descriptor

        def strips(name: str, source: Source | None) -> dict[str, Argument]:
            return {
                f"{name}_wide": blocks(source, design.out_rows, design.strip_n),
                f"{name}_narrow": blocks(source, design.out_rows, design.last_strip_n),
            }

        up = source(Slot.UP, extras.up)
        a_up, b_up = (up, None) if extras.up_is_left else (None, up)
        out = source(Slot.OUT, problem.out) if design.store_buffers else None
        staged = (
            source(Slot[design.staged.upper()], getattr(extras, design.staged))
            if design.staged
            else None
        )
        kept_ways = extras.keeps * extras.ways if out else 0
        wide = design.widths[0] // design.col_ways
        narrow = design.block_n // design.col_ways - wide
        out_offset = offsets[Slot.OUT] if offsets else 0
        arguments: dict[str, Argument] = {
            "a": blocks(a, design.out_rows, design.block_k),
            "a_up": blocks(a_up, design.out_rows, design.block_k),
            "b_wide": blocks(b, design.block_k, wide),
            "b_narrow": blocks(b, design.block_k, narrow),
            "up_wide": blocks(b_up, design.block_k, wide),
            "up_narrow": blocks(b_up, design.block_k, narrow),
            **strips("out", out),
            "out_strided": absent
            if out
            else strided(Slot.OUT, problem.out, offset=out_offset, wide=False),
            **strips("kept", source(Slot.KEPT, problem.out) if kept_ways > 0 else None),
            **strips("kept_up", source(Slot.KEPT_UP, problem.out) if kept_ways > 1 else None),
            **strips("staged", staged),
            "scales": scaling.argument(problem),
            "scale": Constant(scaling.Scaling.of(problem)),
            "offsets": groups.argument(problem),
            "scratch": workspace.argument if can_stream(config) and not problem.groups else absent,
            "planes": planes or absent,
            "batch": problem.batch,
            "order": tile_order(tiling, config),
            # Tiles of planes may take different routes, and so differ in their last bits.
            "edges": () if planes else edges.argument(problem, config, shares.whole_tiles),
            "design": Constant(design),
            **epilogue.arguments(problem, offsets),
            "label": label,
        }
        programs = min(device.sm_count, shares.jobs)
        if shares.parts == 1 and not problem.groups:
            programs = even_programs(tiling.tiles, programs)
        from triton_gemm.kernels.hopper.gluon.kernel import gluon_gemm

        launch = Launch(
            gluon_gemm,
            programs,
            arguments,
            num_warps=WARPGROUP,
            num_stages=1,
            starts_early=can_start_early(device),
            scratch_bytes=workspace.scratch_bytes,
            counters=workspace.counters,
            max_registers=design.starting_registers,
        )
        return [
            launch.given(shares=shares.up_to(leg.stop), first_tile=leg.start)
            for leg in launch_chunks.of(problem, device, config, shares.whole_tiles, programs)
        ]


@functools.cache
def _import_failure() -> str | None:
    try:
        import_module(f"{__name__}.kernel")
    except (ImportError, AttributeError, TypeError) as error:
        failure = f"does not import under Triton {triton.__version__} ({error})"
        warnings.warn(f"triton_gemm's gluon kernel {failure}; slower ones are used", stacklevel=2)
        return failure
    return None


def _path(problem: Problem, design: Design) -> str:
    if problem.a.dtype.itemsize > 2:
        return problem.arithmetic
    if design.turns:
        return "in turn"
    return f"{design.consumers} consumers" + ", outsize" * (design.sum_registers > _USUAL_SUMS)


def _is_swapped(problem: Problem, config: Config) -> bool:
    """wgmma takes 64 rows at a time but as few as 8 columns, so few rows become the columns.

    It reads TF32 from shared memory only along K, and only its first operand from registers.
    """
    must = problem.precision == "tf32" and problem.b.layout != "t"
    return must or config.block_m % resources.WGMMA_ROWS != 0


def _oriented(problem: Problem, config: Config) -> tuple[Problem, Config]:
    if not _is_swapped(problem, config):
        return problem, config
    return problem.transposed(), replace(config, block_m=config.block_n, block_n=config.block_m)


FAMILY = GluonFamily()
