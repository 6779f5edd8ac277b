"""What a kernel family tells the rest of the package. It launches nothing itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from triton_gemm.device import Device
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.launch import Launch
from triton_gemm.problem import Problem

# Shared memory beside the blocks: the pipeline's barriers, and padding.
BARRIER_BYTES = 1024


@dataclass(frozen=True)
class Pace:
    """How fast a config's main loop runs, for the cost model."""

    resident: int  # programs that share an SM
    math_efficiency: float  # the share of the SM's peak that the loop can reach
    load_bytes_per_clock: float  # into one SM, from L2
    loads_in_flight: int  # K steps whose loads overlap
    tile_clocks: float  # for each tile, when no arithmetic runs


class Family(ABC):
    name: str

    @abstractmethod
    def refusal(self, problem: Problem, device: Device) -> str | None:
        """Why no config of this family can run the problem, or None if some can."""

    @abstractmethod
    def space(self, problem: Problem, device: Device) -> Sequence[Config]:
        """The configs for a problem that is not refused, whether or not they fit."""

    @abstractmethod
    def shared_bytes(self, problem: Problem, device: Device, config: Config) -> int:
        """An upper bound on one program's shared memory; the compile tests hold it to that."""

    @abstractmethod
    def pace(self, problem: Problem, device: Device, config: Config) -> Pace: ...

    @abstractmethod
    def launches(self, problem: Problem, device: Device, config: Config) -> list[Launch]: ...


def stage_bytes(problem: Problem, config: Config) -> int:
    """The blocks of a and b that one K step reads."""
    return (config.block_m + config.block_n) * config.block_k * problem.a.dtype.itemsize


def resident_programs(device: Device, config: Config, shared_bytes: int, registers: int) -> int:
    """How many programs fit one SM, whose driver keeps 1 KiB of shared memory for each."""
    by_shared = (device.shared_bytes + 1024) // (shared_bytes + 1024)
    by_registers = 65536 // (min(registers, 255) * 32 * config.num_warps)
    return max(1, min(by_shared, by_registers))
