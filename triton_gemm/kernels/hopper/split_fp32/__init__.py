"""float32 on Hopper's 16-bit tensor cores, as accurate as float32 (docs/precision.md).

Its launches measure the operands and split them into fp16 halves; let the guard choose each tile's
route; split them into bf16 thirds, if any tile needs those; and multiply. The host waits for none.
"""

import functools
from dataclasses import replace

import torch

from triton_gemm.core.device import HOPPER, Device
from triton_gemm.core.operand import LINE_BYTES
from triton_gemm.core.problem import Epilogue, Problem
from triton_gemm.kernels import epilogue, names
from triton_gemm.kernels.addressing import strided
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.hopper import descriptors, gluon
from triton_gemm.kernels.hopper.gluon.traits import Design, with_streams
from triton_gemm.kernels.hopper.split_fp32.guard import guard_tiles
from triton_gemm.kernels.hopper.split_fp32.panels import Panel, cut_into_panels, panel_sides
from triton_gemm.kernels.hopper.split_fp32.scratch import Layout
from triton_gemm.kernels.hopper.split_fp32.split import (
    HALVES,
    MEASURE,
    PLANES,
    THIRDS,
    split_planes,
)
from triton_gemm.kernels.launch import Argument, Constant, Descriptor, Launch, Pointer, Slot
from triton_gemm.kernels.padded import round_up
from triton_gemm.kernels.resources import Demands
from triton_gemm.kernels.scheduler import (
    MAX_COUNT,
    Tiling,
    can_start_early,
    in_each_order,
    tile_order,
)

# Rows of (block_m, block_n, block_k, num_warps, num_stages). A stage holds one plane of each.
_SPACE = with_streams(in_each_order("planes", [(128, 128, 64, 8, 6), (128, 64, 64, 8, 8)]))
_SMALLEST = min(_SPACE, key=lambda config: config.block_m * config.block_n)
# What tensor cores drop does not grow with K. In a short sum it can be twice float32's error, and
# the fewer the results, the likelier that it is so for the worst of them.
_LEAST_K, _LEAST_K_FOR_MANY, _MANY_RESULTS = 256, 128, 2**16
_BATCH_DIMS = 2  # the planes take one of the descriptor's
_SPLIT_WARPS, _GUARD_WARPS, _GUARD_STAGES = 4, 8, 4
_THIRDS_PROGRAMS = 6  # for each SM; few, since they usually have nothing to do
_ROUTE_BYTES = 4


class PlanesFamily(Family):
    name = "planes"

    @property
    def failure(self) -> str | None:
        return gluon.FAMILY.failure

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.epilogue.up:
            return next(filter(None, (self.refusal(p, device) for p, _ in _passes(problem))), None)
        if problem.precision != "fp32":
            return 'takes only float32 at precision "fp32"'
        if device.capability != HOPPER:
            return f"needs sm_{HOPPER}, whose rounding its error bound rests on"
        if problem.a.zero_padded or problem.b.zero_padded:
            return "needs no repacking"
        least_k = _LEAST_K_FOR_MANY if problem.m * problem.n >= _MANY_RESULTS else _LEAST_K
        if problem.k < least_k or min(problem.m, problem.n) < 2 or not problem.flops:
            return f"needs two rows, two columns and a K of {least_k}"
        if cause := gluon.FAMILY.why_unavailable(device):
            return cause
        if panel_sides(problem, _scratch_bytes) is None:
            return "would need too much scratch"
        return descriptors.why_unloadable(_one_plane(problem), device, _BATCH_DIMS, _SPACE)

    def space(self, problem: Problem, device: Device) -> list[Config]:
        return _SPACE

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        return Design.of(_one_plane(problem), device, config).shared_bytes

    def demands(self, problem: Problem, device: Device, config: Config) -> Demands:
        one_plane = gluon.FAMILY.demands(_one_plane(problem), device, config)
        return one_plane._replace(
            path="planes",
            prefetched=config.num_stages // HALVES.value - 1,
            feed=3 * one_plane.feed,
            loads=2 * one_plane.loads,
            splits=True,
            moves=False,
            niche=False,
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        if problem.epilogue.up:
            return [
                launch.redirected(functools.partial(_renamed, slots))
                for one_pass, slots in _passes(problem)
                for launch in self.launches(one_pass, device, config)
            ]
        parts = cut_into_panels(problem, panel_sides(problem, _scratch_bytes) or [])
        if len(parts) > 1:  # the choice was made for the whole, and a panel may have few tiles
            config = config.with_option("stream", 1)
        return [launch for panel in parts for launch in self._for(panel, device, config)]

    def _for(self, panel: Panel, device: Device, config: Config) -> list[Launch]:
        problem, offsets = panel
        a_offset, b_offset, out_offset = offsets[Slot.A], offsets[Slot.B], offsets[Slot.OUT]
        a, b = _layouts(problem)
        tiling, starts_early = Tiling.of(problem, config), can_start_early(device)
        a_lines, b_lines = a.argument(Slot.A, a_offset, 0), b.argument(Slot.B, b_offset, a.bytes)
        needs_thirds = Pointer(Slot.SCRATCH, torch.int32, True, a.bytes + b.bytes)
        routes = replace(needs_thirds, offset=needs_thirds.offset + LINE_BYTES)

        # What was measured goes first, while L2 still has some of it.
        (first, first_lines), (second, second_lines) = sorted(
            ((a, a_lines), (b, b_lines)), key=lambda pair: not pair[0].block.across
        )

        def split(phase: int, jobs: int, most_programs: int = MAX_COUNT) -> list[Launch]:
            arguments: dict[str, Argument] = {
                "first": first_lines,
                "second": second_lines,
                "needs_thirds": needs_thirds,
                "first_jobs": first.jobs,
                "jobs": jobs,
                "first_block": Constant(first.block),
                "second_block": Constant(second.block),
                "phase": Constant(phase),
                "starts_early": Constant(starts_early),
            }
            programs = min(jobs, most_programs)
            launch = Launch(split_planes, programs, arguments, _SPLIT_WARPS, 1, starts_early)
            return [launch] if jobs else []

        guard: dict[str, Argument] = {
            "a": a_lines,
            "b": b_lines,
            "out": strided(Slot.OUT, problem.out, offset=out_offset, wide=False),
            **epilogue.arguments(problem, offsets),
            "routes": routes,
            "needs_thirds": needs_thirds,
            "batch": problem.batch,
            "order": tile_order(tiling, config),
            "tiles": tiling.tiles,
            "block_m": Constant(config.block_m),
            "block_n": Constant(config.block_n),
            "starts_early": Constant(starts_early),
        }
        stacked = (PLANES, *problem.batch)
        products = gluon.FAMILY.launches_from(
            _one_plane(problem),
            device,
            config,
            a=gluon.Source(Slot.SCRATCH, a.stack, stacked),
            b=gluon.Source(Slot.SCRATCH, b.stack.transposed(), stacked, a.bytes),
            label=names.label(problem, config, "fp32_planes"),
            offsets=offsets,
            scratch_start=_scratch_bytes(problem),
            planes=(routes, a_lines.notes, b_lines.notes),
        )
        guards = min(tiling.tiles, device.sm_count)
        return [
            *split(MEASURE.value, sum(x.jobs for x in (a, b) if x.block.across)),
            *split(HALVES.value, a.jobs + b.jobs),
            Launch(guard_tiles, guards, guard, _GUARD_WARPS, _GUARD_STAGES, starts_early),
            *split(THIRDS.value, a.jobs + b.jobs, _THIRDS_PROGRAMS * device.sm_count),
            *products,
        ]


def _passes(problem: Problem) -> list[tuple[Problem, dict[Slot, Slot]]]:
    """A gated product as two, each with the slots that stand in for its usual ones.

    A tile has no registers for a second set of sums. But out is float32 too, so the first product
    can wait there unrounded, for the second's epilogue to multiply by.
    """
    gated = problem.epilogue
    of_up = Epilogue(addend=gated.up_addend, keeps=gated.keeps)
    of_b = gated._replace(up=None, up_addend=None, residual=problem.out, multiplies=True)
    ups_slots = {Slot.B: Slot.UP, Slot.ADDEND: Slot.UP_ADDEND, Slot.KEPT: Slot.KEPT_UP}
    return [
        (replace(problem, b=gated.up or problem.b, epilogue=of_up), ups_slots),
        (replace(problem, epilogue=of_b), {Slot.RESIDUAL: Slot.OUT}),
    ]


def _renamed(slots: dict[Slot, Slot], argument: Pointer | Descriptor) -> Argument:
    return replace(argument, slot=slots.get(argument.slot, argument.slot))


def _one_plane(problem: Problem) -> Problem:
    """As the Gluon kernel sees it."""
    if problem.epilogue.up:
        problem, _ = _passes(problem)[-1]
    a, b = (layout.plane.operand for layout in _layouts(problem))
    return Problem(problem.batch, a, b.transposed(), problem.out, None, problem.epilogue)


@functools.lru_cache(maxsize=64)  # planning a call asks several times
def _layouts(problem: Problem) -> tuple[Layout, Layout]:
    return Layout.of(problem.a, problem.batch), Layout.of(problem.b.transposed(), problem.batch)


def _scratch_bytes(problem: Problem) -> int:
    """Both operands' planes, a line for `needs_thirds`, and a route for each of the most tiles."""
    routes = _ROUTE_BYTES * Tiling.of(problem, _SMALLEST).tiles
    return sum(x.bytes for x in _layouts(problem)) + LINE_BYTES + round_up(routes, LINE_BYTES)


FAMILY = PlanesFamily()
