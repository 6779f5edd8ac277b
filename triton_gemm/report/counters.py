"""Hardware counters, from Nsight Compute watching a child process."""

import csv
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch

Metrics = dict[str, float]

_SECTORS = "l1tex__t_sectors_pipe_lsu_mem_global_op_{}.sum"
_REQUESTS = "l1tex__t_requests_pipe_lsu_mem_global_op_{}.sum"
_CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_{}.sum"
_INSTRUCTIONS = "smsp__inst_executed_op_{}.sum"
_DURATION = "gpu__time_duration.sum"

# A counter is one metric, or the ratio of two.
COUNTERS: dict[str, tuple[str, ...]] = {
    "load_sectors_per_request": (_SECTORS.format("ld"), _REQUESTS.format("ld")),
    "store_sectors_per_request": (_SECTORS.format("st"), _REQUESTS.format("st")),
    "load_bank_conflicts": (_CONFLICTS.format("ld"),),
    "store_bank_conflicts": (_CONFLICTS.format("st"),),
    "copy_bank_conflicts": (_CONFLICTS.format("ldgsts"),),
    "shared_loads": (_INSTRUCTIONS.format("shared_ld"),),
    "shared_stores": (_INSTRUCTIONS.format("shared_st"),),
    "async_copies": (_INSTRUCTIONS.format("ldgsts"),),
    "registers": ("launch__registers_per_thread",),
    "occupancy_percent": ("sm__warps_active.avg.pct_of_peak_sustained_active",),
}
# The counters that tables show, each with a heading of two lines.
HEADINGS = {
    "load_sectors_per_request": ("sectors", "a load"),
    "store_sectors_per_request": ("sectors", "a store"),
    "load_bank_conflicts": ("load", "conflicts"),
    "store_bank_conflicts": ("store", "conflicts"),
    "copy_bank_conflicts": ("copy", "conflicts"),
    "registers": ("", "registers"),
    "occupancy_percent": ("occupancy", "%"),
}
_MARKER = "spin_kernel"  # the kernel that torch.cuda._sleep launches


def run_for_profiler(calls: Iterable[Callable[[], object]]) -> None:
    """In the child process: profile each call once, after a marker kernel that separates them."""
    for call in calls:
        call()  # compile, load and set up outside the profile
        torch.cuda.synchronize()
        with torch.cuda.profiler.profile():
            torch.cuda._sleep(1)
            call()
            torch.cuda.synchronize()


def profile(arguments: Sequence[str], extra_metrics: Sequence[str] = ()) -> list[Metrics]:
    """Run Python on `arguments`, and return the counters of each call's longest kernel.

    The child must use `run_for_profiler`. Raises `RuntimeError` with what is missing.
    """
    ncu = shutil.which("ncu") or shutil.which("/usr/local/cuda/bin/ncu")
    if ncu is None:
        raise RuntimeError("counters need Nsight Compute, and its ncu is not on PATH")
    counters = COUNTERS | {metric: (metric,) for metric in extra_metrics}
    metrics = {_DURATION}.union(*counters.values())
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "ncu.csv")
        options = ["--profile-from-start=off", "--clock-control=none", "--print-units=base"]
        options += ["--csv", f"--log-file={log}", f"--metrics={','.join(sorted(metrics))}"]
        command = [ncu, *options, sys.executable, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        report = log.read_text() if log.exists() else ""
    if done.returncode:
        errors = [line for line in report.splitlines() if line.startswith("==ERROR==")]
        raise RuntimeError(f"Nsight Compute failed: {' '.join(errors)} {done.stderr}".strip())
    return [_derive(kernel, counters) for kernel in longest_kernels(report)]


def longest_kernels(report: str) -> list[Metrics]:
    """From ncu's CSV, the metrics of the longest kernel after each marker."""
    calls: list[dict[str, Metrics]] = []
    markers = set()
    for row in csv.DictReader(line for line in report.splitlines() if line.startswith('"')):
        if _MARKER not in row["Kernel Name"]:
            kernel = calls[-1].setdefault(row["ID"], {})
            if row["Metric Value"] != "n/a":  # this GPU lacks the metric
                kernel[row["Metric Name"]] = float(row["Metric Value"].replace(",", ""))
        elif row["ID"] not in markers:
            markers.add(row["ID"])
            calls.append({})
    return [max(call.values(), key=lambda kernel: kernel[_DURATION], default={}) for call in calls]


def _derive(kernel: Metrics, counters: dict[str, tuple[str, ...]]) -> Metrics:
    derived = {}
    for name, (metric, *per) in counters.items():
        divisor = kernel.get(per[0]) if per else 1
        if metric in kernel and divisor:
            derived[name] = round(kernel[metric] / divisor, 2)
    return derived
