"""Predicts a config's time from waves, traffic and launch cost, for any problem and device."""

from triton_gemm import kernels
from triton_gemm.device import Device
from triton_gemm.kernels.config import Config
from triton_gemm.kernels.family import stage_bytes
from triton_gemm.kernels.schedule import Tiling
from triton_gemm.problem import Problem

_LAUNCH_US = 1.5
_LOAD_LATENCY_CLOCKS = 1200
_MEMORY_EFFICIENCY = 0.9


def rank(problem: Problem, device: Device) -> list[Config]:
    """Every legal config, the best predicted first. Ties keep their family's order."""
    configs = kernels.legal_configs(problem, device)
    return sorted(configs, key=lambda config: predict_us(problem, device, config))


def predict_us(problem: Problem, device: Device, config: Config) -> float:
    tiling = Tiling.of(problem, config)
    if tiling.tiles == 0:
        return 0.0
    pace = kernels.FAMILIES[config.kernel].pace(problem, device, config)
    step_flops = 2 * config.block_m * config.block_n * config.block_k
    math_clocks = step_flops / (device.flops_per_clock(problem.arithmetic) * pace.math_efficiency)
    load_clocks = stage_bytes(problem, config) / pace.load_bytes_per_clock
    tiles_per_sm = -(-tiling.tiles // device.sm_count)
    rounds = -(-tiles_per_sm // pace.resident)
    busy = tiles_per_sm * tiling.steps * max(math_clocks, load_clocks)
    waiting = rounds * tiling.steps * _LOAD_LATENCY_CLOCKS / pace.loads_in_flight
    sm_us = (max(busy, waiting) + rounds * pace.tile_clocks) / device.clock_mhz
    memory_us = problem.bytes_moved / (1000 * device.memory_gb_per_s * _MEMORY_EFFICIENCY)
    return _LAUNCH_US + (sm_us**4 + memory_us**4) ** 0.25
