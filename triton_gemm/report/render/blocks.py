"""What a report is made of. Every string but a chart's SVG is plain text, for a template to escape.

A tone is "win", "loss", "tie" or "wrong"; a note's may also be "warning" or "missing".
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from triton_gemm.workloads.case import Case

TEXT, NUMBER, CODE = "text", "number", "code"  # the kinds of column


class Cell(NamedTuple):
    text: str
    aside: str = ""  # a lesser second line
    tone: str = ""


Row = Sequence[Cell | str]


@dataclass
class Table:
    title: str
    columns: dict[str, str]  # each heading, and its kind
    rows: Sequence[Row]  # a short row's last cell spans the rest
    shown: int | None = None  # later rows are folded away

    @property
    def cells(self) -> list[list[Cell]]:
        return [[Cell(x) if isinstance(x, str) else x for x in row] for row in self.rows]


class Note(NamedTuple):
    text: str
    tone: str = ""
    command: str = ""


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


def missing(text: str, command: str = "") -> Note:
    """Says why a part is empty, and how to fill it."""
    return Note(text, "missing", command)


def shape_cell(case: Case) -> Cell:
    sizes, _, rest = str(case).partition(" ")
    return Cell(sizes, rest)
