"""A GPU as a plain value, so that choosing and compiling a kernel need no GPU."""

import functools
import os
from dataclasses import dataclass, replace
from typing import Any

import torch

from triton_gemm.core.architecture import OLDEST_CAPABILITY, Architecture, architecture_of

_KIB = 1024
_MIB = 1024 * _KIB


@dataclass(frozen=True)
class Device:
    name: str
    capability: int  # 90 for sm_90
    sm_count: int
    shared_bytes: int  # the most that one program may have
    l2_bytes: int
    clock_mhz: int
    memory_gb_per_s: int
    interpreted: bool = False
    limited: bool = False  # `sm_count` is fewer than it has

    @functools.cached_property
    def architecture(self) -> Architecture:
        return architecture_of(self.capability)

    @property
    def memory_bytes_per_clock(self) -> float:
        return 1000 * self.memory_gb_per_s / self.clock_mhz

    def flops_per_us(self, arithmetic: str) -> float:
        """Of all SMs together, at the peak."""
        return self.flops_per_clock(arithmetic) * self.sm_count * self.clock_mhz

    def flops_per_clock(self, arithmetic: str) -> int:
        """One SM's peak for a `Problem.arithmetic`."""
        if arithmetic in ("fp8", "int8"):
            return 2 * self.architecture.fp16
        return getattr(self.architecture, "fp16" if arithmetic == "bf16" else arithmetic)


PRESETS = {
    "a100": Device("NVIDIA A100-SXM4-80GB", 80, 108, 163 * _KIB, 40 * _MIB, 1410, 2039),
    "rtx4090": Device("NVIDIA GeForce RTX 4090", 89, 128, 99 * _KIB, 72 * _MIB, 2520, 1008),
    "h100": Device("NVIDIA H100 80GB HBM3", 90, 132, 227 * _KIB, 50 * _MIB, 1980, 3352),
    "b200": Device("NVIDIA B200", 100, 148, 227 * _KIB, 126 * _MIB, 1965, 7672),
    "rtx5090": Device("NVIDIA GeForce RTX 5090", 120, 170, 99 * _KIB, 96 * _MIB, 2407, 1792),
}

# Hopper's features, and so few SMs that small products make a persistent kernel loop.
INTERPRETER = replace(PRESETS["h100"], name="Triton interpreter", sm_count=4, interpreted=True)


def probe_gpu(index: int) -> Device | None:
    """The GPU that torch calls `cuda:index`, or None if the kernels cannot run on it."""
    device = _whole_gpu(index)
    return device and within_limit(device)


def within_limit(device: Device) -> Device:
    """With no more SMs than `TRITON_GEMM_SM_LIMIT`, and then a name, and so records, of its own."""
    text = os.environ.get("TRITON_GEMM_SM_LIMIT", "").strip()
    if not text:
        return device
    if not text.isdecimal() or (limit := int(text)) < 1:
        raise ValueError(
            f"TRITON_GEMM_SM_LIMIT is {text!r}, but must be the number of SMs to use, 1 or more"
        )
    if limit >= device.sm_count:
        return device
    return replace(device, name=f"{device.name} on {limit} SMs", sm_count=limit, limited=True)


@functools.cache
def _whole_gpu(index: int) -> Device | None:
    properties: Any = torch.cuda.get_device_properties(index)
    capability = 10 * properties.major + properties.minor
    if torch.version.hip or capability < OLDEST_CAPABILITY:
        return None
    transfers_per_s = 2 * 1000 * properties.memory_clock_rate  # on both edges of a clock in kHz
    return Device(
        name=properties.name,
        capability=capability,
        sm_count=properties.multi_processor_count,
        shared_bytes=properties.shared_memory_per_block_optin,
        l2_bytes=properties.L2_cache_size,
        clock_mhz=properties.clock_rate // 1000,
        memory_gb_per_s=round(transfers_per_s * properties.memory_bus_width / 8e9),
    )


def current_gpu() -> Device | None:
    return probe_gpu(torch.cuda.current_device()) if torch.cuda.is_available() else None
