"""`triton-gemm explain` and `triton-gemm info`. Neither needs a GPU."""

from collections import Counter

from triton_gemm import dispatch, modes
from triton_gemm.device import PRESETS, Device, current_gpu
from triton_gemm.explanation import explain_problem
from triton_gemm.report.case import Case
from triton_gemm.report.results import environment
from triton_gemm.tuning.selection import shipped_records
from triton_gemm.tuning.store import Records, user_store

_MAX_COMPLAINTS = 10


def explain(case: Case, gpu: str | None) -> int:
    if case.unsupported:
        raise ValueError(case.unsupported)
    device = PRESETS[gpu] if gpu else current_gpu()
    if device is None:
        print("No GPU here, so this is for an H100; --gpu names another.")
        device = PRESETS["h100"]
    print(explain_problem(case.problem(), device, dispatch.current_records()))
    return 0


def info() -> int:
    device, store = current_gpu(), user_store()
    records = store.records()
    lines = environment(device) | {
        "gpu": _describe_gpu(device),
        "autotune": "on" if modes.autotuning() else "off",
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
