"""Builds `kernel.cpp` into Triton's cache, in a process that may outlive this one.

The compiler holds a lock on its log while it runs. So a machine's ranks start one between them,
and each can tell when it has ended.
"""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
import time
import uuid
import zlib
from pathlib import Path
from typing import IO

import torch
import triton

from triton_gemm.runtime import compiler, progress

TORCH = Path(torch.__file__).parent

_SOURCE = Path(__file__).with_name("kernel.cpp")
_FLAGS = "-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility-inlines-hidden", "-w"
_NEEDS = "tg.enable() builds a small extension of torch, and needs a C++20 compiler such as g++"
_POLL_SECONDS = 0.05
# The shell leaves at once, so the compiler is no child that the program might wait for.
_DETACHED = """
binary=$1 partial=$2 log=$3; shift 3
{ nice "$@" -o "$partial" && mv "$partial" "$binary" && rm -f "$log"; rm -f "$partial"; } &
"""


class Build:
    """Making one starts the compiler, unless the binary is in the cache or is being built."""

    def __init__(self) -> None:
        text = str((_SOURCE.read_text(), _FLAGS, torch.__version__, torch.version.git_version))
        name = f"triton_gemm-{hashlib.sha256(text.encode()).hexdigest()[:32]}.so"
        self._binary = Path(triton.knobs.cache.dir, name).absolute()
        log = f"triton_gemm-{os.getuid()}-{zlib.crc32(bytes(self._binary)):08x}.log"
        self._log = Path(tempfile.gettempdir(), log)
        if not self.has_succeeded():
            self._start()

    def has_succeeded(self) -> bool:
        return self._binary.exists()

    def is_running(self) -> bool:
        if self.has_succeeded():
            return False
        with self._open_log() as log:
            return not _lock(log, fcntl.LOCK_SH)

    def result(self) -> Path:
        """Waits for the binary."""
        if self.is_running():
            with progress.compiling("its extension of torch"):
                while self.is_running():
                    time.sleep(_POLL_SECONDS)
        if self.has_succeeded():
            return self._binary
        with self._open_log() as log:
            log.seek(0)
            said = log.read(2000) or "It said nothing, and may have been killed"
        raise RuntimeError(f"{_NEEDS}. {_compiler()} failed:\n{said}")

    def _start(self) -> None:
        if not shutil.which(_compiler()):
            raise RuntimeError(f"{_NEEDS}. Install one, or set CXX (there is no {_compiler()})")
        command = [
            _compiler(), str(_SOURCE), *_FLAGS,
            f"-I{TORCH / 'include'}", f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu",
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        ]  # fmt: skip
        partial = self._binary.with_suffix(f".{uuid.uuid4().hex}")
        with self._open_log() as log:
            if not _lock(log, fcntl.LOCK_EX):
                return
            with compiler.writing_the_cache():
                partial.parent.mkdir(parents=True, exist_ok=True)
                partial.touch()
            log.truncate(0)
            subprocess.run(
                ["/bin/sh", "-c", _DETACHED, "sh", self._binary, partial, self._log, *command],
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
            )  # fmt: skip

    def _open_log(self) -> IO[str]:
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        return open(os.open(self._log, flags, 0o600), "a+", errors="replace")


@functools.cache
def build() -> Build:
    return Build()


def _compiler() -> str:
    return os.environ.get("CXX", "c++")


def _lock(file: IO[str], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
