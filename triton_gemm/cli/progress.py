"""What a long command is doing, on standard error."""

import sys

from rich.console import Console
from rich.control import Control
from rich.segment import ControlType
from rich.text import Text

from triton_gemm.tuning.search import Step

_ERASE_LINE = Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 0))


class Progress:
    """A terminal gets one line that updates. A log gets a plain line for each stage."""

    def __init__(self, label: str) -> None:
        self._label, self._stage = label, ""
        self._console = Console(stderr=True, force_terminal=sys.stderr.isatty())

    def show(self, step: Step) -> None:
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            line = Text(f"{self._label} {step.stage} {step.done}/{step.total}")
            self._console.print(_ERASE_LINE, line, sep="", end="", soft_wrap=True)
        elif step.stage != self._stage:
            self._console.out(self._label, step.stage, highlight=False)
        self._stage = step.stage

    def finish(self, text: str) -> None:
        if self._console.is_terminal:
            self._console.control(_ERASE_LINE)
        print(f"{self._label} {text}\n", end="", flush=True)  # one write: ranks share the output
