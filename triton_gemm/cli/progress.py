"""What a long command is doing, on standard error."""

import sys

from triton_gemm.tuning.search import Step

_ERASE_LINE = "\r\x1b[K"


class Progress:
    """One line that updates in a terminal; in a log, a line for each stage."""

    def __init__(self, label: str) -> None:
        self._label, self._stage = label, ""

    def show(self, step: Step) -> None:
        if sys.stderr.isatty():
            text = f"{_ERASE_LINE}{self._label} {step.stage} {step.done}/{step.total}"
            print(text, end="", file=sys.stderr, flush=True)
        elif step.stage != self._stage:
            print(f"{self._label} {step.stage}\n", end="", file=sys.stderr, flush=True)
        self._stage = step.stage

    def finish(self, text: str) -> None:
        if sys.stderr.isatty():
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
        print(f"{self._label} {text}\n", end="", flush=True)  # one write: ranks share the output
