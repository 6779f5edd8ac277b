"""How much of the machine the compile workers may take."""

import os
from pathlib import Path

_MOST_WORKERS = 16
_MEMORY_FOR_EACH = 2 * 2**30  # a worker takes about a tenth of this
_CONTROL_GROUP = Path("/sys/fs/cgroup")


def most_workers() -> int:
    """Among all the ranks. One core is left to the program."""
    text = os.environ.get("TRITON_GEMM_WORKERS", "").strip() or str(_MOST_WORKERS)
    if not text.isdecimal():
        raise ValueError(f"TRITON_GEMM_WORKERS is {text!r}, but must be a whole number, or 0")
    most = [int(text), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _MEMORY_FOR_EACH]
    if memory := _containers_limit("memory.max"):
        most.append(memory[0] // _MEMORY_FOR_EACH)
    if quota := _containers_limit("cpu.max"):  # microseconds that may be used, and their period
        most.append(max(quota[0] // quota[1] - 1, 0))
    return min(*most, len(os.sched_getaffinity(0)) - 1)


def _containers_limit(name: str) -> list[int]:
    try:
        return list(map(int, (_CONTROL_GROUP / name).read_text().split()))
    except (OSError, ValueError):  # there is no such file, or it says "max"
        return []
