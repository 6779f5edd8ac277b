"""Predicts a config's time from waves, traffic and launch cost, for any problem and device."""

from triton_gemm import kernels
from triton_gemm.device import Device
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.costs import overlapped
from triton_gemm.kernels.schedule import Tiling
from triton_gemm.problem import Problem

_LAUNCH_US = 1.9
_MEMORY_EFFICIENCY = 0.74


def rank(problem: Problem, device: Device) -> list[Config]:
    """Every legal config, the best predicted first. Ties keep their family's order."""
    configs = kernels.legal_configs(problem, device)
    binaries = {config.binary: config for config in configs}  # the model is blind to tile order
    predicted = {key: predict_us(problem, device, config) for key, config in binaries.items()}
    return sorted(configs, key=lambda config: predicted[config.binary])


def predict_us(problem: Problem, device: Device, config: Config) -> float:
    tiling = Tiling.of(problem, config)
    if tiling.tiles == 0:
        return 0.0
    pace = kernels.FAMILIES[config.kernel].pace(problem, device, config)
    busy = tiling.steps * pace.step_busy + pace.tile_busy
    alone = tiling.steps * pace.step_alone + pace.tile_alone

    # The SM with the most tiles ends last: a wave that is nearly empty costs a whole one.
    waves, left_over = divmod(-(-tiling.tiles // device.sm_count), pace.resident)
    clocks = waves * overlapped(pace.resident * busy, alone)
    if left_over:
        clocks += overlapped(left_over * busy, alone)
    memory_us = problem.bytes_moved / (1000 * device.memory_gb_per_s * _MEMORY_EFFICIENCY)
    return _LAUNCH_US + overlapped(clocks / device.clock_mhz, memory_us)
