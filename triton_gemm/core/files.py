"""The limit on the size of a store, a results file or a shapes file."""

import errno
import os
from typing import BinaryIO

MAX_BYTES = 256 * 2**20


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise OSError(errno.EFBIG, f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")


def read(file: BinaryIO) -> bytes:
    """The rest of the file. Raises `OSError` at once if that is past the limit."""
    check_size(os.fstat(file.fileno()).st_size)
    content = bytearray()
    while chunk := file.read(2**20):  # a pipe or a device states no size
        content += chunk
        check_size(len(content))
    return bytes(content)
