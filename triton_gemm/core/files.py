"""Reading users' files (stores, results and shapes files), and showing the text in them."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

MAX_BYTES = 256 * 2**20


def check_size(file: BinaryIO, bytes_read: int = 0) -> None:
    """Raises `OSError` past the limit. A pipe reports no size, so `bytes_read` counts too."""
    if max(os.fstat(file.fileno()).st_size, bytes_read) > MAX_BYTES:
        raise OSError(errno.EFBIG, f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")


@contextmanager
def reading(path: Path, prefix: str = "") -> Iterator[BufferedReader]:
    """Open a file and check its size. An `OSError` becomes a `ValueError` that names the file."""
    try:
        with path.open("rb") as file:
            check_size(file)
            yield file
    except OSError as error:
        raise ValueError(f"cannot read {prefix}{path}: {error.strerror}") from None


def read(file: BinaryIO) -> bytes:
    """The rest of the file. Raises `OSError` as soon as it is known to be too large."""
    content = bytearray()
    while chunk := file.read(2**20):
        content += chunk
        check_size(file, len(content))
    return bytes(content)


def printable(text: object) -> str:
    """The text on one line, with no control characters: safe for a terminal or an SVG file."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in str(text))
