"""The building blocks of a report. Templates escape every string in them but a chart's SVG.

A tone is "win", "loss", "tie" or "wrong"; a note's may also be "warning" or "missing".
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from triton_gemm.workloads.case import Case

# A column's heading decides its style. All other columns hold numbers.
_CODE = {"Shape", "Worst shape", "Config", "Winner"}
_TEXT = {"Suite", "Contender", "Kernel", "Input", "Arithmetic", "Was", "Is", "Because"}
_TEXT |= {"Part", "In this run", "Figure"}


class Cell(NamedTuple):
    text: str
    aside: str = ""  # a second line, in small print
    tone: str = ""

    @classmethod
    def shape(cls, case: Case) -> "Cell":
        sizes, _, rest = str(case).partition(" ")
        return cls(sizes, rest)


Row = Sequence[Cell | str]


@dataclass
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Row]  # a short row's last cell spans the rest
    shown: int | None = None  # later rows are folded away

    @property
    def styles(self) -> list[str]:
        return ["code" if h in _CODE else "text" if h in _TEXT else "number" for h in self.headings]

    @property
    def cells(self) -> list[list[Cell]]:
        return [[Cell(x) if isinstance(x, str) else x for x in row] for row in self.rows]


class Note(NamedTuple):
    text: str
    tone: str = ""
    command: str = ""

    @classmethod
    def missing(cls, text: str, command: str = "") -> "Note":
        """Says why a section is empty, and which command would fill it."""
        return cls(text, "missing", command)


class Chart(NamedTuple):
    title: str
    svg: str
    caption: str = ""


class Gallery(NamedTuple):
    charts: list[Chart]


Block = Table | Note | Gallery


class Section(NamedTuple):
    anchor: str
    title: str
    blocks: list[Block]
