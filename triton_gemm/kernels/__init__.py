"""The registry of kernel families, and which of their configs are legal for a problem."""

from importlib import import_module

from triton_gemm.device import Device
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import Family
from triton_gemm.kernels.launch import Launch
from triton_gemm.problem import Problem

# Each is a module of this package with a `FAMILY` of the same name.
_REGISTRY = (
    "pointer",
    "tma",
)

FAMILIES: dict[str, Family] = {
    name: import_module(f"{__name__}.{name}").FAMILY for name in _REGISTRY
}


def legal_configs(problem: Problem, device: Device) -> list[Config]:
    return [
        config
        for family in FAMILIES.values()
        if family.refusal(problem, device) is None
        for config in family.space(problem, device)
        if family.shared_bytes(problem, device, config) <= device.shared_bytes
    ]


def why_illegal(problem: Problem, device: Device, config: Config) -> str | None:
    family = FAMILIES.get(config.kernel)
    if family is None:
        return f"this release has no kernel {config.kernel!r}"
    if refusal := family.refusal(problem, device):
        return f"the {family.name} kernel {refusal}"
    if (needed := family.shared_bytes(problem, device, config)) > device.shared_bytes:
        return f"it needs {needed} bytes of shared memory, and there are {device.shared_bytes}"
    if config not in family.space(problem, device):
        return f"it is not one of the {family.name} kernel's configs, which tg.configs lists"
    return None


def launches(problem: Problem, device: Device, config: Config) -> list[Launch]:
    return FAMILIES[config.kernel].launches(problem, device, config)
