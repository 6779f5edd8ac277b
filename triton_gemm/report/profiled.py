"""Adds counters to a result. Run as a module, this is the program that the profiler watches."""

import functools
import json
import sys
from dataclasses import asdict

import torch

from triton_gemm.core.device import Device, current_gpu
from triton_gemm.report import contenders, counters
from triton_gemm.report.results import INVARIANT, Result
from triton_gemm.tuning.workbench import random_calls
from triton_gemm.workloads.case import Case

_NOT_IN_THE_CHILD = (*contenders.ON_REQUEST, INVARIANT)


def add_counters(result: Result, device: Device, *, cuda: bool) -> None:
    """Raises `RuntimeError` with what is missing."""
    if device.interpreted:
        raise RuntimeError("they need a GPU")
    request = json.dumps({"case": asdict(result.case), "cuda": cuda})
    entries = [entry for entry in result.entries if entry.name not in _NOT_IN_THE_CHILD]
    for entry, found in zip(entries, counters.profile(["-m", __name__, request]), strict=True):
        entry.counters = found


def _run_each_contender(case: Case, *, cuda: bool) -> None:
    device = current_gpu()
    if device is None:
        raise RuntimeError("counters need a GPU")
    with contenders.torch_precision(case):
        calls = random_calls(case.call(), 1, torch.device("cuda"))
        entrants = contenders.line_up(case, calls, device, cuda=cuda)
        counters.run_for_profiler(functools.partial(entrant.call, 0) for entrant in entrants)


if __name__ == "__main__":
    _request = json.loads(sys.argv[1])
    _run_each_contender(Case(**_request["case"]), cuda=_request["cuda"])
