"""Says why a program waits for a compiler: in one line on a terminal, or else through `logging`."""

import logging
import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

SILENT_SECONDS = 2.0
_GAP_SECONDS = 1.0  # builds that follow each other this closely are one wait
_ERASE_LINE = "\r\x1b[K"

_log = logging.getLogger("triton_gemm")


class _Wait:
    def __init__(self) -> None:
        self.start, self.end = time.monotonic(), math.inf
        self.builds, self.is_shown, self.is_logged = 0, False, False

    def show(self, what: str) -> None:
        if getattr(sys.stderr, "isatty", bool)():  # a program may have put anything there
            self.is_shown = True
            line = f"triton_gemm: compiling {what} ({self.builds - 1} done)"
            print(_ERASE_LINE, line, sep="", end="", file=sys.stderr, flush=True)
        elif not self.is_logged:
            self.is_logged = True
            _log.warning("triton_gemm is compiling %s. Later runs find it in Triton's cache", what)

    def erase(self) -> None:
        if self.is_shown:
            self.is_shown = False
            with suppress(OSError, ValueError):  # the terminal has gone
                print(_ERASE_LINE, end="", file=sys.stderr, flush=True)


_wait: _Wait | None = None


@contextmanager
def compiling(what: str) -> Iterator[None]:
    global _wait
    if _wait is None or time.monotonic() > _wait.end + _GAP_SECONDS:
        _wait = _Wait()
    wait = _wait
    wait.builds, wait.end = wait.builds + 1, math.inf
    timer = threading.Timer(wait.start + SILENT_SECONDS - time.monotonic(), wait.show, [what])
    timer.daemon = True
    try:
        timer.start()
    except RuntimeError:  # no thread can start in an exit handler
        yield
        return
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        wait.erase()
        wait.end = time.monotonic()
