"""The launches of one panel, and where in scratch they leave things for each other."""

import functools
import itertools
from dataclasses import replace

import torch

from triton_gemm.core.device import Device
from triton_gemm.core.operand import LINE_BYTES, SCRATCH, round_up
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.addressing import strided
from triton_gemm.kernels.arguments import common_arguments, label
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.hopper.gluon.arguments import SplitOperands
from triton_gemm.kernels.hopper.split_fp32 import guard, refused
from triton_gemm.kernels.hopper.split_fp32.guard import Verdicts, guard_tiles
from triton_gemm.kernels.hopper.split_fp32.layout import Layout
from triton_gemm.kernels.hopper.split_fp32.split import FP16X3, MEASURE, Rows, split_operands
from triton_gemm.kernels.launch import Argument, Constant, Launch, Pointer
from triton_gemm.kernels.panels import Needs
from triton_gemm.kernels.scheduler import Tiling, uses_pdl

_GUARD_WARPS, _REFUSED_STAGES = 8, 3
_REFUSED_PROGRAMS, _REFUSED_REGISTERS = 2, 128  # on each SM, and for each of their threads
_REFUSED_DEPTH, _DEPTH_BESIDE_M_MAJOR = 2048, 4096  # of a K-major block
_TILE_M, _NARROWEST_TILE_N = 128, 64


def needs(problem: Problem) -> Needs:
    """Beside the partial sums. b's parts are a's if the product is symmetric."""
    a, b = layouts(problem)
    return Needs(a.bytes, 0 if problem.symmetric else b.bytes, sum(_verdict_bytes(problem)))


@functools.lru_cache(maxsize=64)  # planning a call asks several times
def layouts(problem: Problem) -> tuple[Layout, Layout]:
    a = Layout.of(problem.a, problem.batch)
    b = a if problem.symmetric else Layout.of(problem.b.transposed(), problem.batch)
    if a.block.m_major or b.block.m_major:
        return a.no_deeper_than(_DEPTH_BESIDE_M_MAJOR), b.no_deeper_than(_DEPTH_BESIDE_M_MAJOR)
    return a, b


def one_part(problem: Problem) -> Problem:
    """The 16-bit product of one part of each operand, which is what the Gluon kernel sees."""
    a, b = (layout.part.operand for layout in layouts(problem))
    return replace(problem, a=a, b=b.transposed(), precision=None)


def of_panel(
    panel: Problem, before: Problem | None, largest: Problem, device: Device, config: Config
) -> list[Launch]:
    """All panels lay scratch out as the largest does, so that parts can outlast a panel."""
    from triton_gemm.kernels.hopper.gluon.launches import launches

    (a, b), (a_bytes, b_bytes, _) = layouts(panel), needs(largest)
    b_start = 0 if panel.symmetric else a_bytes
    *starts, end = itertools.accumulate(_verdict_bytes(largest), initial=a_bytes + b_bytes)
    verdicts = Verdicts(*(Pointer(SCRATCH, torch.int32, True, start) for start in starts))
    a_rows, b_rows = a.argument(0), b.argument(b_start)

    kept = layouts(before) if before else (None, None)
    is_new = a != kept[0], b != kept[1] and not panel.symmetric
    tiles, pdl = Tiling.of(panel, config).tiles, uses_pdl(device)
    arguments = common_arguments(panel, device, config)
    arguments |= {"verdicts": verdicts, "tiles": tiles, "k": panel.k}
    tables = {"a": a_rows._replace(source=()), "b": b_rows._replace(source=())}
    guards = min(tiles, device.sm_count)

    parts = replace(one_part(panel), a=a.stack(0), b=b.stack(b_start).transposed())
    statistics = SplitOperands(verdicts.routes, a_rows.statistics, b_rows.statistics)
    name = label(panel, config, "fp32_split")
    return [
        *_splitting([(a, a_rows, is_new[0]), (b, b_rows, is_new[1])], verdicts, pdl),
        Launch(guard_tiles, guards, arguments | tables, _GUARD_WARPS, 1, pdl),
        _serving_refused(panel, arguments, b_start, end, device),
        *launches(replace(parts, scratch_bytes=end), device, config, name, statistics),
    ]


def _splitting(
    operands: list[tuple[Layout, Rows, bool]], verdicts: Verdicts, pdl: bool
) -> list[Launch]:
    """Of the operands that the panel before did not have. Only M-major ones are measured first."""
    # An operand that was measured is split first, while L2 still has some of it.
    first, second = operands = sorted(operands, key=lambda each: not each[0].block.m_major)

    def launch(phase: int, units: list[int]) -> Launch:
        arguments: dict[str, Argument] = {
            "first": first[1],
            "second": second[1],
            "counts": verdicts.counts,
            "first_units": units[0],
            "units": sum(units),
            "first_block": Constant(first[0].block),
            "second_block": Constant(second[0].block),
            "phase": Constant(phase),
        }
        warps = first[0].block.warps
        return Launch(split_operands, max(sum(units), 1), arguments, warps, 1, pdl)

    to_split = [x.units * is_new for x, _, is_new in operands]
    to_measure = [x.units * (is_new and x.block.m_major) for x, _, is_new in operands]
    return [launch(MEASURE.value, to_measure)] * any(to_measure) + [launch(FP16X3.value, to_split)]


def _serving_refused(
    panel: Problem, arguments: dict[str, Argument], b_start: int, free: int, device: Device
) -> Launch:
    """Its partial sums lie at byte `free` of scratch, as the Gluon kernel's do after it."""
    a, b = (layout.no_deeper_than(_REFUSED_DEPTH) for layout in layouts(panel))
    programs = min(_REFUSED_PROGRAMS * device.sm_count, guard.MOST_ARRIVALS.value)
    most_pieces = _most_tiles(panel) * (_TILE_M // refused.PIECE.value) ** 2
    saved = min(programs, most_pieces * refused.MOST_SPLITS.value) * refused.PIECE.value**2
    arguments = arguments | {
        "a": a.argument(0),
        "b": b.argument(b_start),
        "out": strided(panel.out, wide=False),
        "partial_sums": Pointer(SCRATCH, torch.float64, True, free),
        "a_units": a.units,
        "units": a.units + b.units * (not panel.symmetric),
        "a_block": Constant(a.block),
        "b_block": Constant(b.block),
    }
    settings = refused.WARPS, _REFUSED_STAGES, uses_pdl(device)
    memory = free + saved * torch.float64.itemsize, 0, _REFUSED_REGISTERS
    return Launch(refused.serve_refused_tiles, programs, arguments, *settings, *memory)


def _most_tiles(problem: Problem) -> int:
    return problem.matrices * -(-problem.m // _TILE_M) * -(-problem.n // _NARROWEST_TILE_N)


def _verdict_bytes(problem: Problem) -> list[int]:
    """Of each of `Verdicts`, whatever the config."""
    tiles = _most_tiles(problem)
    counts = Verdicts(counts=2, routes=tiles, unsplit=tiles, arrivals=guard.MOST_ARRIVALS.value)
    return [round_up(count * torch.int32.itemsize, LINE_BYTES) for count in counts]
