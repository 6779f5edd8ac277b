"""The registry of kernel families, and which of their configs are legal for a problem."""

from dataclasses import replace
from typing import NamedTuple

from triton_gemm.core.architecture import FP8_CAPABILITY
from triton_gemm.core.device import Device
from triton_gemm.core.embedding import as_real, has_real_rows
from triton_gemm.core.problem import Problem
from triton_gemm.kernels import panels, repack
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.hopper import cluster, gluon, split_fp32, tma
from triton_gemm.kernels.launch import Launch
from triton_gemm.kernels.padded import MOST_SCRATCH
from triton_gemm.kernels.portable import pointer, vector
from triton_gemm.kernels.scheduler import MAX_COUNT

FAMILIES: dict[str, Family] = {
    module.FAMILY.name: module.FAMILY
    for module in (pointer, tma, gluon, cluster, vector, split_fp32)
}


class Route(NamedTuple):
    """A family that takes a problem, as it is or after its operands are repacked."""

    family: Family
    # One panel of each kind, as the family sees it. Only runs of K differ, and the last is first.
    kinds: tuple[Problem, ...]
    repacks: int  # one of `repack.WAYS`, or 0

    @classmethod
    def of(cls, family: Family, parts: list[Problem], repacks: int) -> "Route":
        kinds = {part.kind: part for part in reversed(parts)}.values()
        return cls(family, tuple(map(family.seen, kinds)), repacks)

    @property
    def problem(self) -> Problem:
        return self.kinds[0]

    def why_not(self, device: Device) -> str | None:
        return next(filter(None, (self.family.why_not(x, device) for x in self.kinds)), None)

    def space(self, device: Device) -> list[Config]:
        first, *others = (self.family.space_in_mode(x, device) for x in self.kinds)
        return [config for config in first if all(config in other for other in others)]

    def shared_bytes(self, device: Device, config: Config) -> int:
        return max(self.family.shared_bytes(x, device, config) for x in self.kinds)

    def configs(self, device: Device) -> list[Config]:
        return [
            config.with_option("repack", self.repacks)
            for config in self.space(device)
            if self.shared_bytes(device, config) <= device.shared_bytes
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
    if problem.is_complex and not all(map(has_real_rows, (problem.out, *problem.inputs))):
        return "a complex result needs contiguous rows"
    return None


def routes(problem: Problem, device: Device) -> list[Route]:
    every = (
        Route.of(family, parts, way)
        for way in (0, *repack.WAYS)
        if (parts := panels_of(problem, way))
        for family in FAMILIES.values()
    )
    return [route for route in every if route.why_not(device) is None]


def panels_of(problem: Problem, way: int) -> list[Problem]:
    """What a family gets after repacking in this way, or with none for 0. It is real."""
    problem = as_real(problem)
    return repack.repacked(problem, way) if way in repack.WAYS else [problem]


class Lacking(str):
    """The reason for a config that this release or this Triton lacks. Another then runs."""


def why_illegal(problem: Problem, device: Device, config: Config) -> str | None:
    family = FAMILIES.get(config.kernel)
    if family is None:
        return Lacking(f"this release has no kernel {config.kernel!r}")
    if family.failure:
        return Lacking(f"the {family.name} kernel {family.failure}")
    if not (parts := panels_of(problem, way := config.option("repack"))):
        if way == repack.TRANSPOSING_A:
            return "a is transposed only in TF32, where neither it nor an aligned b is K-major"
        return (
            "these operands lie as the kernels want them, or are only off 32-byte sectors and "
            f"feed under {repack.USES_FOR_A_COPY} results an element, so none is repacked"
        )
    route = Route.of(family, parts, way)
    config = config.with_option("repack", 0) if way in repack.WAYS else config
    if refusal := route.why_not(device):
        return f"the {family.name} kernel {refusal}"
    if config not in route.space(device):
        if problem.split_length and config in family.space(route.problem, device):
            return "it is not batch-invariant; tg.configs lists those that are, inside that mode"
        return Lacking(f"it is not one of the {family.name} kernel's, which tg.configs lists")
    if (needed := route.shared_bytes(device, config)) > device.shared_bytes:
        return f"it needs {needed} bytes of shared memory, and there are {device.shared_bytes}"
    return None


def give_same_bits(problem: Problem, device: Device, first: Config, second: Config) -> bool:
    """Whether two legal configs are certain to give the same bits."""
    invariant = replace(problem, split_length=problem.split_length or max(problem.k, 1))
    return first == second or not any(why_illegal(invariant, device, c) for c in (first, second))


def first_panel(problem: Problem, config: Config) -> Problem:
    """As a legal config's family sees it."""
    parts = panels_of(problem, config.option("repack")) or panels_of(problem, 0)
    return FAMILIES[config.kernel].seen(parts[0])


def fitted(problem: Problem, device: Device, config: Config) -> Config:
    """A legal config, with the tile that its launches have."""
    if not problem.flops:
        return config
    return FAMILIES[config.kernel].fitted(first_panel(problem, config), device, config)


def launches(problem: Problem, device: Device, config: Config) -> list[Launch]:
    """The launches of a legal config: for each panel any repacking, and then the family's own."""
    family, way, real = FAMILIES[config.kernel], config.option("repack"), as_real(problem)

    def multiplying(part: Problem) -> list[Launch]:
        return family.launches(family.seen(part), device, config)

    def partial_sums(part: Problem) -> panels.Needs:
        return panels.Needs(0, 0, max(x.scratch_bytes for x in multiplying(part)))

    found: list[Launch] = []
    copies = repack.launches(real, way, device) if way else []
    for copying, part in zip(copies or [[]], panels_of(problem, way) or [real], strict=True):
        found += copying
        # Batch-invariant mode splits every tile, so its partial sums grow with M.
        smaller = part.has_fixed_splits and part.flops
        for each in (smaller and panels.divided(part, MOST_SCRATCH, partial_sums)) or [part]:
            found += multiplying(each)
    return found
