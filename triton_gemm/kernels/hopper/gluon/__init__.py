"""The warp-specialised family for Hopper, in Gluon, Triton's lower-level language.

Gluon is experimental, so nothing here imports it until a product might use it.
"""

import functools
import warnings
from dataclasses import replace
from importlib import import_module

import triton

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import resources, scales
from triton_gemm.kernels.arguments import label
from triton_gemm.kernels.arithmetic import adds_in_one_order
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.hopper import descriptors, edges
from triton_gemm.kernels.hopper.gluon import configs
from triton_gemm.kernels.hopper.gluon.traits import WARPGROUP, KernelTraits, traits_of
from triton_gemm.kernels.launch import Launch
from triton_gemm.kernels.resources import ResourceUsage
from triton_gemm.kernels.stream_k import split_cost

_BATCH_DIMS = 3  # a descriptor has at most five
_USUAL_ACCUMULATOR = 128  # registers of a thread


class GluonFamily(Family):
    name = "gluon"
    mirrors = True

    @property
    def failure(self) -> str | None:
        return _import_failure()

    def refusal(self, problem: Problem, device: Device) -> str | None:
        if problem.arithmetic == "fp32":
            return "takes float32 only as tf32"
        if problem.arithmetic == "fp64" and (problem.epilogue.activation_name or problem.up):
            return "has no registers for an activation or a gate in float64"
        if len(problem.outputs) > 2:
            return "has descriptors for only two of an epilogue's outputs"
        if cause := scales.why_unreadable(problem):
            return cause
        layouts = problem.a.layout + problem.b.layout
        if problem.groups and not layouts.startswith("n" if problem.groups.side == "m" else "tn"):
            return "needs operands that are not contiguous along the side that offsets divide"
        if problem.precision == "tf32" and (problem.a.layout, problem.b.layout) == ("t", "n"):
            return "needs one tf32 operand that is contiguous along K"
        if problem.up and problem.b.layout != "t":
            return "needs a gated product's weights to be contiguous along K"
        space = self.space(problem, device)
        cause = descriptors.why_unloadable(problem, device, _BATCH_DIMS, space)
        return cause or self.why_unavailable(device)

    def why_unavailable(self, device: Device) -> str | None:
        return "does not run in Triton's interpreter" if device.interpreted else self.failure

    def space(self, problem: Problem, device: Device) -> list[Config]:
        return configs.space(problem)

    def invariant_space(self, problem: Problem, device: Device) -> list[Config]:
        space = self.space(problem, device) if adds_in_one_order(problem, device) else []
        return [config for config in space if config.option("stream") == problem.has_fixed_splits]

    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        problem, config = _oriented(problem, config)
        return traits_of(problem, device, config).shared_bytes

    def usage(self, problem: Problem, device: Device, config: Config) -> ResourceUsage:
        problem, config = _oriented(problem, config)
        traits = traits_of(problem, device, config)
        a_reads = 1 if traits.mma.a_in_registers else len(traits.widths)
        rows = resources.WGMMA_ROWS // (WARPGROUP if problem.arithmetic == "fp64" else 1)
        return ResourceUsage(
            path=f"gluon, {_path(problem, traits)}",
            resident=2 if traits.ping_pong else 1,
            prefetched=config.num_stages - 1,
            feed=resources.feed_clocks(problem, config, rows, config.block_n // a_reads),
            loads=traits.cooperating + len(traits.widths),
            stores=0 if traits.store.buffers else resources.results_per_thread(config),
            split_programs=config.option("stream"),
            split_cost=split_cost(problem, config),
            shifts_edges=edges.may_shift(problem),
            mirrors=problem.symmetric,
            niche=problem.arithmetic != "fp64"
            and (config.block_m, config.block_n, traits.ping_pong) in configs.NICHES,
        )

    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]:
        from triton_gemm.kernels.hopper.gluon.launches import launches

        oriented, seen = _oriented(problem, config)
        return launches(oriented, device, seen, label(problem, config))


@functools.cache
def _import_failure() -> str | None:
    """All that uses Gluon is imported together, so that its sources are hashed in one order."""
    try:
        for family in ("gluon", "cluster"):
            import_module(f"triton_gemm.kernels.hopper.{family}.launches")
    except (ImportError, AttributeError, TypeError) as error:
        failure = f"does not import under Triton {triton.__version__} ({error})"
        warnings.warn(f"triton_gemm's gluon kernel {failure}; slower ones are used", stacklevel=2)
        return failure
    return None


def _path(problem: Problem, traits: KernelTraits) -> str:
    if problem.a.dtype.itemsize > 2:
        return problem.arithmetic
    if traits.ping_pong:
        return "ping-pong"
    is_outsize = traits.mma.registers > _USUAL_ACCUMULATOR
    return f"{traits.roles.consumers} consumers" + ", outsize" * is_outsize


def _is_swapped(problem: Problem, config: Config) -> bool:
    """wgmma takes 64 rows at a time but as few as 8 columns, so few rows become the columns.

    TF32 in shared memory must be K-major, and only the first operand can come from registers.
    """
    must = problem.precision == "tf32" and problem.b.layout != "t"
    return must or config.block_m % resources.WGMMA_ROWS != 0


def _oriented(problem: Problem, config: Config) -> tuple[Problem, Config]:
    if not _is_swapped(problem, config):
        return problem, config
    return problem.transposed(), replace(config, block_m=config.block_n, block_n=config.block_m)


FAMILY = GluonFamily()
