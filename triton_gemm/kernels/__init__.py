"""The registry of kernel families, and which of their configs are legal for a problem."""

from dataclasses import replace
from typing import NamedTuple

from triton_gemm.core.architecture import FP8_CAPABILITY
from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import repack
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.hopper import cluster, gluon, split_fp32, tma
from triton_gemm.kernels.launch import Launch
from triton_gemm.kernels.portable import pointer, vector
from triton_gemm.kernels.scheduler import MAX_COUNT

FAMILIES: dict[str, Family] = {
    module.FAMILY.name: module.FAMILY
    for module in (pointer, tma, gluon, cluster, vector, split_fp32)
}


class Route(NamedTuple):
    """A family that takes a problem, as it is or after its operands are repacked."""

    family: Family
    problem: Problem  # as the family sees it
    repacks: int  # one of `repack.WAYS`, or 0

    def configs(self, device: Device) -> list[Config]:
        return [
            config.with_option("repack", self.repacks)
            for config in self.family.space_in_mode(self.problem, device)
            if self.family.shared_bytes(self.problem, device, config) <= device.shared_bytes
        ]


def what_is_lacking(problem: Problem, device: Device) -> str | None:
    """Why no family can run the problem. If None, at least `pointer` can."""
    if problem.arithmetic == "fp8" and not device.architecture.has_fp8:
        return (
            f"FP8 needs a GPU of sm_{FP8_CAPABILITY} or later, and {device.name} is "
            f"sm_{device.capability}. scaled_mm takes int8 operands there"
        )
    if problem.groups and getattr(problem, problem.groups.side) + problem.matrices > MAX_COUNT:
        return f"grouped_mm counts rows and groups in 32 bits, and {problem} has over 2^30"
    return None


def routes(problem: Problem, device: Device) -> list[Route]:
    forms = [(problem, 0)]
    forms += [(padded, way) for way in repack.WAYS if (padded := repack.repacked(problem, way))]
    return [
        Route(family, form, repacks)
        for form, repacks in forms
        for family in FAMILIES.values()
        if family.why_not(form, device) is None
    ]


class Lacking(str):
    """The reason for a config that this release or this Triton lacks. Another then runs."""


def why_illegal(problem: Problem, device: Device, config: Config) -> str | None:
    family = FAMILIES.get(config.kernel)
    if family is None:
        return Lacking(f"this release has no kernel {config.kernel!r}")
    if family.failure:
        return Lacking(f"the {family.name} kernel {family.failure}")
    if (way := config.option("repack")) in repack.WAYS:
        if (padded := repack.repacked(problem, way)) is None:
            if way == repack.TRANSPOSING_A:
                return "a is transposed only in TF32, where neither it nor an aligned b is K-major"
            return (
                "these operands lie as the kernels want them, or are only off 32-byte sectors and "
                f"feed under {repack.USES_FOR_A_COPY} results an element, so none is repacked"
            )
        problem, config = padded, config.with_option("repack", 0)
    if refusal := family.why_not(problem, device):
        return f"the {family.name} kernel {refusal}"
    if config not in family.space_in_mode(problem, device):
        if config in family.space(problem, device):
            return "it is not batch-invariant; tg.configs lists those that are, inside that mode"
        return Lacking(f"it is not one of the {family.name} kernel's, which tg.configs lists")
    if (needed := family.shared_bytes(problem, device, config)) > device.shared_bytes:
        return f"it needs {needed} bytes of shared memory, and there are {device.shared_bytes}"
    return None


def give_same_bits(problem: Problem, device: Device, first: Config, second: Config) -> bool:
    """Whether two legal configs are certain to give the same bits."""
    invariant = replace(problem, split_length=problem.split_length or max(problem.k, 1))
    return first == second or not any(why_illegal(invariant, device, c) for c in (first, second))


def fitted(problem: Problem, device: Device, config: Config) -> Config:
    """A legal config, with the tile that its launches have."""
    if (way := config.option("repack")) and (padded := repack.repacked(problem, way)):
        problem = padded
    return FAMILIES[config.kernel].fitted(problem, device, config) if problem.flops else config


def launches(problem: Problem, device: Device, config: Config) -> list[Launch]:
    """The launches of a legal config: any repacking, and then the family's own."""
    family = FAMILIES[config.kernel]
    if (way := config.option("repack")) and (padded := repack.repacked(problem, way)):
        return repack.launches(problem, way, device) + family.launches(padded, device, config)
    return family.launches(problem, device, config)
