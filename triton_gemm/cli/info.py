"""`triton-gemm info`. It needs no GPU."""

import argparse
from collections import Counter

from triton_gemm import modes
from triton_gemm.core.device import Device, current_gpu
from triton_gemm.report.results import environment
from triton_gemm.tuning.selection import shipped_records
from triton_gemm.tuning.store import Records, user_store

_MAX_COMPLAINTS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    device, store = current_gpu(), user_store()
    records = store.records()
    lines = environment(device) | {
        "gpu": _describe_gpu(device),
        "autotune": "on" if modes.autotuning(modes.active) else "off",
        "store": str(store.path),
        "records": _count(records),
        "shipped": _count(shipped_records()),
    }
    for label, text in lines.items():
        print(f"{label:<13}{text}".replace("\n", f"\n{'':<13}"))
    if any(record.is_old for record in records.current()):
        print("Old records are used where they are legal; `triton-gemm tune` measures them anew.")
    for complaint in records.complaints[:_MAX_COMPLAINTS]:
        print(f"{'warning':<13}{complaint}")
    if len(records.complaints) > _MAX_COMPLAINTS:
        print(f"{'warning':<13}and {len(records.complaints) - _MAX_COMPLAINTS} more lines")
    return 0


def _describe_gpu(device: Device | None) -> str:
    if device is None:
        return "none of sm_80 or later"
    return (
        f"{device.name}, sm_{device.capability}, {device.sm_count} SMs, "
        f"{device.shared_bytes // 1024} KiB of shared memory"
    )


def _count(records: Records) -> str:
    groups = Counter((record.key.gpu, record.triton, record.is_old) for record in records.current())
    lines = [
        f"{count} for {gpu} under Triton {triton}{' (old)' if is_old else ''}"
        for (gpu, triton, is_old), count in sorted(groups.items())
    ]
    return "\n".join(lines) or "none"
