"""The family for Hopper that fits its tile to each product, and has clusters.

wgmma takes 64 rows, but any multiple of 8 columns. The side that lies along those columns is the
tile's *width*. Each launch chooses it so that the waves come out full (`geometry.py`).
"""

import triton

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.internals import triton_internals
from triton_gemm.kernels import scales
from triton_gemm.kernels.arithmetic import adds_in_one_order
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.hopper import descriptors, gluon
from triton_gemm.kernels.hopper.cluster import configs
from triton_gemm.kernels.hopper.cluster.geometry import Arrangement, Geometry
from triton_gemm.kernels.launch import Launch
from triton_gemm.kernels.resources import ResourceUsage

PACKED_PATH = f"{configs.NAME}, packed"


class ClusterFamily(Family):
    name = configs.NAME
    unpacks = reduces = adds_to_out = sums_alike = True

    @property
    def failure(self) -> str | None:
        if not triton_internals.is_known_release():
            return f"needs the direct launcher, which does not know Triton {triton.__version__}"
        return gluon.FAMILY.failure

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.arithmetic not in ("fp16", "bf16", "fp8", "tf32"):
            return "takes fp16, bf16, FP8 and TF32"
        if problem.arithmetic == "fp8" and not configs.stores_by_tma(problem):
            return "gives FP8 products only a 16-bit result"
        if problem.arithmetic == "tf32" and problem.a.layout + problem.b.layout != "nt":
            return "needs both TF32 operands to be contiguous along K"
        if problem.has_block_scales:
            return "takes no scales for blocks"
        if cause := scales.why_unreadable(problem):
            return cause
        if problem.batch or problem.groups:
            return "takes one matrix"
        if problem.packing:
            if problem.a.layout + problem.out.layout != "nn":
                return "needs contiguous rows of x and of the result, with a quantised weight"
        elif (
            problem.up
            or problem.outputs
            or problem.matrices_read > configs.starts_from_addend(problem)
        ):
            return "takes no epilogue that reads or writes a second matrix"
        cause = descriptors.why_unloadable(problem, device, 0, configs.SMALLEST_TILE)
        if configs.stores_by_tma(problem) and not problem.packing:
            cause = cause or descriptors.why_unstorable(problem.out)
        elif problem.out.layout == "s":
            cause = cause or "needs a result with contiguous rows or columns"
        if not (cause or self.space(problem, device)):
            return "takes biases along one side only, which for float32 is the contiguous one"
        return cause or gluon.FAMILY.why_unavailable(device) or self.failure

    def space(self, problem: Problem, device: Device) -> list[Config]:
        return configs.space(problem, device)

    def invariant_space(self, problem: Problem, device: Device) -> list[Config]:
        reduces = problem.epilogue.reductions  # another family might do so in another order
        if problem.has_fixed_splits or reduces or not adds_in_one_order(problem, device):
            return []
        return [config for config in self.space(problem, device) if not config.option("cluster_k")]

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        return device.shared_bytes  # a launch takes as many stages as fit

    def usage(self, problem: Problem, device: Device, config: Config) -> ResourceUsage:
        """Its formula counts a step's work from the arrangement, once the tile is fitted."""
        return ResourceUsage(
            PACKED_PATH if problem.packing else self.name,
            resident=1, prefetched=0, feed=0, loads=0, stores=0,
            niche=configs.niche(config), arrangement=Arrangement.of(problem, config),
        )  # fmt: skip

    def fitted(self, problem: Problem, device: Device, config: Config) -> Config:
        width = Geometry.of(Arrangement.of(problem, config), problem, device).width
        return configs.with_width(config, width)

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        from triton_gemm.kernels.hopper.cluster.launches import launches

        return launches(problem, device, config)


FAMILY = ClusterFamily()
