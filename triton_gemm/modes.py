"""The process-wide switches that change how a call is planned."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# A count, not a saved value: blocks in different threads may end in any order.
autotune_blocks = 0
_count_lock = threading.Lock()


@contextmanager
def autotune() -> Iterator[None]:
    """Tune each new shape at first sight and save the winner, in every thread of the process.

    One record serves all M up to the same power of two. Nothing is tuned during CUDA-graph
    capture or under `torch.use_deterministic_algorithms`.
    """
    global autotune_blocks
    with _count_lock:
        autotune_blocks += 1
    try:
        yield
    finally:
        with _count_lock:
            autotune_blocks -= 1


def autotuning() -> bool:
    asked = autotune_blocks > 0 or os.environ.get("TRITON_GEMM_AUTOTUNE") == "1"
    return asked and not torch.are_deterministic_algorithms_enabled()


def default_precision() -> str:
    """What `precision=None` means now. Reading the older `allow_tf32` flag can raise."""
    setting = torch.backends.cuda.matmul.fp32_precision
    return setting if setting in ("ieee", "tf32") else "fp32"
