"""float32 on Hopper's 16-bit tensor cores, as accurate as float32 (docs/precision.md).

Its launches measure the operands and split them for fp16x3; let the guard choose each tile's route;
split them for bf16x6, if any tile needs that; and multiply. The host waits for none of them.
In config strings the family is called `planes`.
"""

import functools
import itertools
from dataclasses import replace

import torch

from triton_gemm.core.architecture import HOPPER
from triton_gemm.core.device import Device
from triton_gemm.core.operand import LINE_BYTES, SCRATCH, round_up
from triton_gemm.core.problem import Problem
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.kernels.addressing import strided
from triton_gemm.kernels.arguments import common_arguments, label
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.hopper import descriptors, gluon
from triton_gemm.kernels.hopper.gluon.arguments import SplitOperands
from triton_gemm.kernels.hopper.gluon.traits import traits_of, with_stream_k
from triton_gemm.kernels.hopper.split_fp32.guard import guard_tiles
from triton_gemm.kernels.hopper.split_fp32.layout import Layout
from triton_gemm.kernels.hopper.split_fp32.panels import panel_sides, panels_of
from triton_gemm.kernels.hopper.split_fp32.split import BF16X6, FP16X3, MEASURE, split_operands
from triton_gemm.kernels.launch import Argument, Constant, Launch, Pointer
from triton_gemm.kernels.resources import ResourceUsage
from triton_gemm.kernels.scheduler import MAX_COUNT, Tiling, in_each_order, uses_pdl

# Rows of (block_m, block_n, block_k, num_warps, num_stages). A stage holds one part of each.
_SPACE = with_stream_k(in_each_order("planes", [(128, 128, 64, 8, 6), (128, 64, 64, 8, 8)]))
_SMALLEST = min(_SPACE, key=lambda config: config.block_m * config.block_n)
# The tensor cores' truncation error does not grow with K, but float32's does. With a short K, ours
# can be twice as large, and the fewer the results, the likelier that is for the worst of them.
_LEAST_K, _LEAST_K_FOR_MANY, _MANY_RESULTS = 256, 128, 2**16
_BATCH_DIMS = 2  # a descriptor has three, and the parts take one
_SPLIT_WARPS, _GUARD_WARPS, _GUARD_STAGES = 4, 8, 4
_BF16X6_PROGRAMS = 6  # for each SM; few, since they usually have nothing to do
_ROUTE_BYTES = 4


class SplitFamily(Family):
    name = "planes"

    @property
    def failure(self) -> str | None:
        return gluon.FAMILY.failure

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.up:
            return next(filter(None, (self.refusal(p, device) for p in _passes(problem))), None)
        if problem.precision != "fp32":
            return 'takes only float32 at precision "fp32"'
        if not device.architecture.has_wgmma:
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
        return descriptors.why_unloadable(_one_part(problem), device, _BATCH_DIMS, _SPACE)

    def space(self, problem: Problem, device: Device) -> list[Config]:
        return _SPACE

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        return traits_of(_one_part(problem), device, config).shared_bytes

    def usage(self, problem: Problem, device: Device, config: Config) -> ResourceUsage:
        one_part = gluon.FAMILY.usage(_one_part(problem), device, config)
        return one_part._replace(
            path="planes",
            prefetched=config.num_stages // FP16X3.value - 1,
            feed=3 * one_part.feed,
            loads=2 * one_part.loads,
            splits_operands=True,
            shifts_edges=False,
            niche=False,
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        if problem.up:
            return [x for each in _passes(problem) for x in self.launches(each, device, config)]
        panels = panels_of(problem, panel_sides(problem, _scratch_bytes) or [])
        if len(panels) > 1:  # the choice was made for the whole, and a panel may have few tiles
            config = config.with_option("stream", 1)
        return [
            launch
            for before, panel in zip([None, *panels], panels, strict=False)
            for launch in self._for(panel, before, panels[0], device, config)
        ]

    def _for(
        self, problem: Problem, before: Problem | None, first_panel: Problem,
        device: Device, config: Config,
    ) -> list[Launch]:  # fmt: skip
        """All panels use the layout of the first and largest, so parts can outlast a panel."""
        from triton_gemm.kernels.hopper.gluon.launches import launches

        a, b = _layouts(problem)
        tiling, pdl = Tiling.of(problem, config), uses_pdl(device)
        b_start, end = itertools.accumulate(x.bytes for x in _layouts(first_panel))
        a_rows, b_rows = a.argument(0), b.argument(b_start)
        needs_bf16 = Pointer(SCRATCH, torch.int32, True, end)
        routes = replace(needs_bf16, offset=needs_bf16.offset + LINE_BYTES)

        # An operand that the measuring launch read is split first, while L2 still has some of it.
        (first, first_rows), (second, second_rows) = sorted(
            ((a, a_rows), (b, b_rows)), key=lambda pair: not pair[0].block.m_major
        )

        already_split = _layouts(before) if before else ()

        def split(phase: int, most_programs: int = MAX_COUNT) -> list[Launch]:
            first_units, second_units = (_units(x, phase, already_split) for x in (first, second))
            arguments: dict[str, Argument] = {
                "first": first_rows,
                "second": second_rows,
                "needs_bf16": needs_bf16,
                "first_units": first_units,
                "units": (units := first_units + second_units),
                "first_block": Constant(first.block),
                "second_block": Constant(second.block),
                "phase": Constant(phase),
            }
            programs = min(units, most_programs)
            launch = Launch(split_operands, programs, arguments, _SPLIT_WARPS, 1, pdl)
            return [launch] if units else []

        guard: dict[str, Argument] = common_arguments(problem, device, config) | {
            "a": a_rows,
            "b": b_rows,
            "out": strided(problem.out, wide=False),
            "routes": routes,
            "needs_bf16": needs_bf16,
            "tiles": tiling.tiles,
        }
        parts = replace(_one_part(problem), a=a.stack(0), b=b.stack(b_start).transposed())
        parts = replace(parts, scratch_bytes=_scratch_bytes(first_panel))
        statistics = SplitOperands(routes, a_rows.statistics, b_rows.statistics)
        products = launches(parts, device, config, label(problem, config, "fp32_split"), statistics)
        guards = min(tiling.tiles, device.sm_count)
        return [
            *split(MEASURE.value),
            *split(FP16X3.value),
            Launch(guard_tiles, guards, guard, _GUARD_WARPS, _GUARD_STAGES, pdl),
            *split(BF16X6.value, _BF16X6_PROGRAMS * device.sm_count),
            *products,
        ]


def _units(x: Layout, phase: int, already_split: tuple[Layout, ...]) -> int:
    """An operand's work in one phase. The panel before may have needed no bf16 parts."""
    if phase == BF16X6.value:
        return x.units
    is_needed = x not in already_split and (phase == FP16X3.value or x.block.m_major)
    return x.units * is_needed


def _passes(problem: Problem) -> list[Problem]:
    """A gated product as two. A tile has no registers for a second accumulator.

    But out is float32 too, so the product with `up` can wait there unrounded, as an input of the
    second pass's epilogue.
    """
    gated, named = problem.epilogue, {x.tensor: x for x in problem.inputs}
    up_bias, bias = ((named[name],) if name in named else () for name in ("up_addend", "addend"))
    of_up = PLAIN.but(inputs=("addend",) * len(up_bias), outputs=gated.outputs[1:])
    inputs = ("up", "addend")[: 1 + len(bias)]
    of_b = gated.but(weights=(), inputs=inputs, outputs=gated.outputs[:1])
    return [
        replace(problem, b=problem.up or problem.b, up=None, epilogue=of_up, inputs=up_bias),
        replace(problem, up=None, epilogue=of_b, inputs=(problem.out, *bias)),
    ]


def _one_part(problem: Problem) -> Problem:
    """The 16-bit product of one part of each operand, which is what the Gluon kernel sees."""
    if problem.up:
        problem = _passes(problem)[-1]
    a, b = (layout.part.operand for layout in _layouts(problem))
    return replace(problem, a=a, b=b.transposed(), precision=None)


@functools.lru_cache(maxsize=64)  # planning a call asks several times
def _layouts(problem: Problem) -> tuple[Layout, Layout]:
    return Layout.of(problem.a, problem.batch), Layout.of(problem.b.transposed(), problem.batch)


def _scratch_bytes(problem: Problem) -> int:
    """Both operands' parts, a cache line for `needs_bf16`, and a route for each tile."""
    routes = _ROUTE_BYTES * Tiling.of(problem, _SMALLEST).tiles
    return sum(x.bytes for x in _layouts(problem)) + LINE_BYTES + round_up(routes, LINE_BYTES)


FAMILY = SplitFamily()
