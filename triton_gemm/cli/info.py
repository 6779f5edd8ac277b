"""`triton-gemm info`. It needs no GPU."""

import argparse
from collections import Counter

from triton_gemm import modes
from triton_gemm.core.device import Device, current_gpu
from triton_gemm.report.results import environment
from triton_gemm.report.text import table
from triton_gemm.tuning.selection import shipped_records
from triton_gemm.tuning.store import Records, user_store

_MAX_COMPLAINTS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


def run(args: argparse.Namespace) -> int:
    device, store = current_gpu(), user_store()
    records = store.records()
    facts = environment(device) | {
        "gpu": _describe_gpu(device),
        "autotune": "on" if modes.autotuning(modes.active) else "off",
        "store": str(store.path),
        "records": _count(records),
        "shipped": _count(shipped_records()),
    }
    rows = [
        ("" if place else label, line)
        for label, text in facts.items()
        for place, line in enumerate(text.split("\n"))
    ]
    rows += [("warning", complaint) for complaint in records.complaints[:_MAX_COMPLAINTS]]
    if len(records.complaints) > _MAX_COMPLAINTS:
        rows.append(("warning", f"and {len(records.complaints) - _MAX_COMPLAINTS} more lines"))
    print(table(rows))
    if any(record.is_old for record in records.current()):
        print("Old records are used where they are legal; `triton-gemm tune` measures them again.")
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
