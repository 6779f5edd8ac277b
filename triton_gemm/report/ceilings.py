"""Measures a roofline's ceilings: the rate of a memory copy, and of cuBLAS at its best."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import torch

from triton_gemm.core.device import Device
from triton_gemm.report.contenders import torch_precision
from triton_gemm.report.results import Ceilings
from triton_gemm.tuning import timer
from triton_gemm.workloads.case import Case

_COPY_TIMES_L2 = 10
_SIDES = (8192, 4096, 2048, 1024)
_LONGEST_US = 5000  # the most that one product may take, at the data sheet's rate


def add_ceilings(
    ceilings: Ceilings, cases: Iterable[Case], device: Device, where: torch.device
) -> None:
    """Measure the ceilings that the cases need and that are missing. Skip any that lack memory."""
    dtypes = dict.fromkeys(case.dtype for case in cases if not case.unsupported_on(device))
    if "fp32" in dtypes:  # it may run as fp16x3, which fp16's ceiling limits
        dtypes["fp16"] = None
    for dtype in dtypes:
        with suppress(torch.OutOfMemoryError):
            if ceilings.gb_per_s is None:
                ceilings.gb_per_s = _copy_gb_per_s(device, where)
        with suppress(torch.OutOfMemoryError):
            if dtype not in ceilings.tflops:
                ceilings.tflops[dtype] = _peak_tflops(dtype, device, where)


def _copy_gb_per_s(device: Device, where: torch.device) -> float:
    source, target = torch.ones(2, _COPY_TIMES_L2 * device.l2_bytes // 4, device=where)
    time_us = _best_us([lambda turn: target.copy_(source)], device)
    return round((source.nbytes + target.nbytes) / time_us / 1e3, 1)


def _peak_tflops(dtype: str, device: Device, where: torch.device) -> float:
    """Time cuBLAS on zeros, which draw the least power and so keep the clock at its highest."""
    arithmetic = Case.parse_shape("1x1x1", dtype=dtype).problem().arithmetic
    flops_per_us = device.flops_per_us(arithmetic)
    side = next((s for s in _SIDES if 2 * s**3 <= _LONGEST_US * flops_per_us), _SIDES[-1])
    case = Case.parse_shape(f"{side}x{side}x{side}", dtype=dtype)
    a, b, out = (torch.zeros(spec.shape, dtype=spec.dtype, device=where) for spec in case.specs())
    if arithmetic == "fp8":  # cuBLAS lacks e5m2 by e5m2, and all FP8 types are equally fast
        a, one = a.view(torch.float8_e4m3fn), torch.ones((), device=where)
        multiply = partial(torch._scaled_mm, scale_a=one, scale_b=one, use_fast_accum=True)
        layouts = [lambda turn: multiply(a, a.T, out_dtype=out.dtype)]
    elif arithmetic == "int8":
        layouts = [lambda turn: torch._int_mm(a, b.T, out=out)]
    else:
        layouts = [lambda turn: torch.mm(a, b, out=out), lambda turn: torch.mm(a, b.T, out=out)]
    with torch_precision(case):
        return round(case.problem().flops / _best_us(layouts, device) / 1e6, 3)


def _best_us(calls: Sequence[timer.Call], device: Device) -> float:
    times = timer.benchmark(calls, device, sets=1, rounds=5, sample_ms=5, warm_ms=50, graphs=False)
    return min(chain(*times))
