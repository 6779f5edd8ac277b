"""Locks that all of a user's processes on one machine share: one for each worker and each binary.

They are POSIX locks on the bytes of one empty file. A process that dies releases its own, and a
forked child inherits none. They only save work, so a process that cannot have one goes on.
"""

import fcntl
import functools
import os
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FIRST_BINARY = 2**20  # the bytes before it are the workers' slots
_POLL_SECONDS = 0.01


@functools.cache  # closing any descriptor of the file would release all of the process's locks
def _file() -> int:
    path = Path(tempfile.gettempdir(), f"triton_gemm-{os.getuid()}.lock")
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def acquire(byte: int) -> bool:
    """False if another process has it. Raises `OSError` if there are no locks to be had."""
    file = _file()
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True


def release(byte: int) -> None:
    fcntl.lockf(_file(), fcntl.LOCK_UN, 1, byte)


@contextmanager
def building(binary: str, patience_seconds: float) -> Iterator[bool]:
    """Waits while another process builds the binary. Yields False if that one is still at it."""
    byte, end = _FIRST_BINARY + zlib.crc32(binary.encode()), time.monotonic() + patience_seconds
    is_free = True
    with suppress(OSError):
        while not (is_free := acquire(byte)) and time.monotonic() < end:
            time.sleep(_POLL_SECONDS)
    try:
        yield is_free
    finally:
        with suppress(OSError):
            release(byte)
