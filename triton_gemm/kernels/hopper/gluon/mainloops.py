"""What a main loop is, and which one each problem gets."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.core.problem import Problem
from triton_gemm.internals.triton_internals import FunctionTable
from triton_gemm.kernels.hopper.gluon import (
    mainloop_fp32,
    mainloop_fp64,
    mainloop_wgmma,
    scale_loads,
)
from triton_gemm.kernels.hopper.gluon.arguments import Tile, Work


@gluon.jit
def _one_stage(args: gl.tuple, work: Work) -> gl.tensor:
    return work.exists


@gluon.jit
def _nothing(args: gl.tuple, tile: Tile, traits: gl.constexpr) -> gl.tuple:
    return ()


@gluon.jit
def _unchanged(
    accumulators: gl.tuple, prefetched: gl.tuple, args: gl.tuple,
    tile: Tile, stages: gl.tensor, traits: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    return accumulators


@dataclass(frozen=True, eq=False, repr=False)
class Mainloop(FunctionTable):
    """`args` is the kernel's `mainloop_args`: the operands' scales, or `SplitOperands`."""

    # A consumer's loop over K: (pipeline, position, work, args, traits, consumer) -> accumulators.
    multiply: Any
    # The producer's, for one step: (pipeline, position, operands, source, stages, args, traits).
    load: Any = mainloop_wgmma.load
    stages_per_step: Any = _one_stage  # (args, work) -> the stages of a step; 0 skips the tile
    prefetch: Any = _nothing  # runs before `multiply`, and loads what `finish` will need
    finish: Any = _unchanged  # runs once on a whole tile's accumulators, before the epilogue


_WGMMA, _PROMOTING = Mainloop(mainloop_wgmma.multiply), Mainloop(mainloop_wgmma.multiply_promoting)
_ROW_SCALED = {
    plain: replace(plain, prefetch=scale_loads.of_tile, finish=scale_loads.apply)
    for plain in (_WGMMA, _PROMOTING)
}
_FP64 = Mainloop(mainloop_fp64.multiply)
SPLIT_FP32 = Mainloop(
    mainloop_fp32.multiply,
    mainloop_fp32.load,
    mainloop_fp32.stages_per_step,
    finish=mainloop_fp32.unscale,
)


def mainloop_for(problem: Problem) -> Mainloop:
    if problem.a.dtype == torch.float64:
        return _FP64
    plain = _PROMOTING if problem.promotes else _WGMMA
    return plain if problem.a.scales is None or problem.has_block_scales else _ROW_SCALED[plain]
