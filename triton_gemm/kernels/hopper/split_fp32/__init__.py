"""float32 on Hopper's 16-bit tensor cores, as accurate as float32 (docs/precision.md).

Its launches measure the operands and split them for fp16x3; let the guard choose each tile's route;
serve the tiles that it refused, if there are any; and multiply. The host waits for none of them.
In config strings the family is called `planes`.
"""

import functools
from dataclasses import replace

from triton_gemm.core.architecture import HOPPER
from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.kernels import panels
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.hopper import descriptors, gluon
from triton_gemm.kernels.hopper.gluon.traits import traits_of, with_stream_k
from triton_gemm.kernels.hopper.split_fp32.launches import needs, of_panel, one_part
from triton_gemm.kernels.hopper.split_fp32.split import FP16X3
from triton_gemm.kernels.launch import Launch
from triton_gemm.kernels.padded import scratch_limit
from triton_gemm.kernels.resources import ResourceUsage
from triton_gemm.kernels.scheduler import in_each_order

# Rows of (block_m, block_n, block_k, num_warps, num_stages). A stage holds one part of each.
_SPACE = with_stream_k(in_each_order("planes", [(128, 128, 64, 8, 6), (128, 64, 64, 8, 8)]))
# The tensor cores' truncation error does not grow with K, but float32's does. With a short K, ours
# can be twice as large, and the fewer the results, the likelier that is for the worst of them.
_LEAST_K, _LEAST_K_FOR_MANY, _MANY_RESULTS = 256, 128, 2**16
_BATCH_DIMS = 2  # a descriptor has three, and the parts take one
_PARTIAL_SUMS = 20 * 2**20  # bytes: two splits of a tile for each SM
_LEAST_PANEL_SIDE = 512  # or splitting again for each panel would take longer than multiplying
# A layer's long operand is among a model's largest tensors, so scratch for all of it would show in
# the peak of memory. Two panels cost little there, since the short operand is split only once.
_LARGE_SCRATCH, _LONG_SIDE, _LONG_OVER_SHORT = 128 * 2**20, 4096, 4


class SplitFamily(Family):
    name = "planes"
    mirrors = reads_complex = True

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
        if not (parts := panels_of(problem)):
            return "would need too much scratch"
        return descriptors.why_unloadable(one_part(parts[0]), device, _BATCH_DIMS, _SPACE)

    def space(self, problem: Problem, device: Device) -> list[Config]:
        return _SPACE

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        return traits_of(_one_part(problem), device, config).shared_bytes

    def usage(self, problem: Problem, device: Device, config: Config) -> ResourceUsage:
        usage = gluon.FAMILY.usage(_one_part(problem), device, config)
        return usage._replace(
            path="planes",
            prefetched=config.num_stages // FP16X3.value - 1,
            feed=3 * usage.feed,
            loads=2 * usage.loads,
            splits_operands=True,
            shifts_edges=False,
            niche=False,
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        if problem.up:
            return [x for each in _passes(problem) for x in self.launches(each, device, config)]
        if len(parts := panels_of(problem)) > 1:  # a panel may have fewer tiles than the whole
            config = config.with_option("stream", 1)
        return [
            launch
            for before, panel in zip([None, *parts], parts, strict=False)
            for launch in of_panel(panel, before, parts[0], device, config)
        ]


@functools.lru_cache(maxsize=16)
def panels_of(problem: Problem) -> list[Problem]:
    """Empty if they would be too small to gain."""
    room, (short, long) = scratch_limit(problem) - _PARTIAL_SUMS, sorted(problem.sides)
    rooms, is_long = [room], long >= max(_LONG_SIDE, _LONG_OVER_SHORT * short)
    if is_long and (undivided := sum(needs(problem))) > _LARGE_SCRATCH:
        rooms.insert(0, min(room, 0.75 * undivided))  # only halving the long operand saves that
    attempts = (panels.divided(problem, each, needs, _LEAST_PANEL_SIDE) for each in rooms)
    return next(filter(None, attempts), [])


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
    return one_part(_passes(problem)[-1] if problem.up else problem)


FAMILY = SplitFamily()
