"""What a kernel family tells the rest of the package. It launches nothing itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from triton_gemm.core.device import Device
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.launch import Launch
from triton_gemm.kernels.resources import ResourceUsage


class Family(ABC):
    """Only `refusal`, `fitted` and `launches` see sizes. The rest is cached by `Problem.kind`."""

    name: str
    unpacks = False  # it takes a quantised weight
    reduces = False  # it can run an epilogue on a block of columns at a time
    adds_to_out = False  # it takes an epilogue that does
    mirrors = False  # it computes one triangle of a symmetric product, and stores that twice
    sums_alike = False  # in one order for every element, so such a product is symmetric anyway
    reads_complex = False  # it loads the real embedding of a complex operand

    @property
    def failure(self) -> str | None:
        """Why this Triton cannot run the family at all."""
        return None

    def seen(self, problem: Problem) -> Problem:
        is_plain = problem.symmetric and self.sums_alike
        return replace(problem, symmetric=False) if is_plain else problem

    def why_not(self, problem: Problem, device: Device) -> str | None:
        if problem.packing and not self.unpacks:
            return "takes no quantised weight"
        if (problem.a.embedding or problem.b.embedding) and not self.reads_complex:
            return "takes complex operands only once they are repacked"
        if problem.epilogue.is_by_blocks and not self.reduces:
            return "takes no row reduction"
        if problem.epilogue.adds_to_out and not self.adds_to_out:
            return "cannot add to out"
        return self.refusal(problem, device)

    @abstractmethod
    def refusal(self, problem: Problem, device: Device) -> str | None:
        """Why no config of this family can run the problem, or None if some can."""

    @abstractmethod
    def space(self, problem: Problem, device: Device) -> Sequence[Config]:
        """The configs for a problem that is not refused, whether or not they fit."""

    def invariant_space(self, problem: Problem, device: Device) -> Sequence[Config]:
        """The configs for batch-invariant mode. Those of all families must give the same bits."""
        return ()

    def space_in_mode(self, problem: Problem, device: Device) -> Sequence[Config]:
        if problem.symmetric and not self.mirrors:
            return ()
        return (self.invariant_space if problem.split_length else self.space)(problem, device)

    @abstractmethod
    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        """An upper bound on one program's shared memory; the compile tests hold it to that."""

    @abstractmethod
    def usage(self, problem: Problem, device: Device, config: Config) -> ResourceUsage: ...

    def fitted(self, problem: Problem, device: Device, config: Config) -> Config:
        """With the tile that runs. A family may shrink it to suit the sizes."""
        return config

    @abstractmethod
    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]: ...
