"""Reads the lines, cells and whole numbers of CSV-like text, as spreadsheets save it."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from triton_gemm.core import files

DELIMITERS = (",", ";", "\t", "|", " ")

_LONGEST_LINE = 2**24
_OPEN_QUOTE = re.compile(r'(?:^|[,;\t|]) *"(?:[^"]|"")*$')
_GROUPED = re.compile(r"([1-9]\d{0,2}([,. '_\u00a0\u2009\u2019\u202f])\d{3}(?:\2\d{3})*)([.,]0*)?")
_SCIENTIFIC = re.compile(r"\d+(?:[.,]\d+)?[eE][+-]?\d{1,2}")
# These two find whole cells in a file whose delimiter is not the comma.
_DECIMAL_COMMA = re.compile(r"(?<![^\s;|\"])(?![1-9]\d{0,2},\d{3}\b)[\d.]+,\d+(?![^\s;|\"])")
_THOUSANDS_COMMA = re.compile(r"(?<![^\s;|\"])(?!\d+,000(?![,.]))[1-9]\d{0,2},\d{3}\b")


class Line(NamedTuple):
    number: int
    text: str


def read_lines(path: Path) -> Iterator[Line]:
    """Bytes that are not UTF-8 are replaced, since only labels and notes can hold them."""
    with files.reading(path) as raw:
        wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        file = io.TextIOWrapper(raw, "utf-16" if wide else "utf-8", errors="replace")
        for number, text in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
            if len(text) == _LONGEST_LINE:
                raise ValueError(f"{path}, line {number}: it is too long to be a row")
            yield from (Line(number, part) for part in text.lstrip("\ufeff").splitlines())


def join_quoted(lines: Iterable[Line]) -> list[Line]:
    """Join the lines that a quoted cell with line breaks is spread over."""
    whole: list[Line] = []
    pending: list[Line] = []
    for line in lines:
        unpaired = line.text.count('"') % 2
        if not pending and not (unpaired and _OPEN_QUOTE.search(line.text)):
            whole.append(line)
        elif pending and unpaired:
            whole.append(Line(pending[0].number, "\n".join(x.text for x in (*pending, line))))
            pending = []
        else:
            pending.append(line)
    return whole + pending


def split(text: str, delimiter: str) -> list[str]:
    """The line's cells. Raises `csv.Error`, as when text follows a multi-line quoted cell."""
    if delimiter == " ":
        text = text.strip().replace("\t", " ")
    reader = csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict="\n" in text)
    return [cell.strip() for cell in next(reader, [])]


class Numbers(NamedTuple):
    """How a file uses commas in its numbers, as far as its text shows."""

    decimal_comma: bool
    thousands_comma: bool

    @classmethod
    def of(cls, text: str, delimiter: str) -> "Numbers":
        if delimiter == ",":
            return cls(bool(re.search(r'"(?:\d{4,},0+|\d+,00?)"', text)), thousands_comma=True)
        return cls(bool(_DECIMAL_COMMA.search(text)), bool(_THOUSANDS_COMMA.search(text)))

    def digits(self, name: str, cell: str) -> str:
        """A whole number as plain digits, and any other cell as it is. Raises if in doubt."""
        if cell.isdigit():
            return cell
        if (grouped := _GROUPED.fullmatch(cell)) and grouped[2] not in (grouped[3] or ""):
            whole, mark, fraction = grouped.groups()
            if whole.count(mark) == 1 and not fraction and self._may_be_decimal(cell, mark):
                raise ValueError(
                    f"{name} is {cell!r}, where {mark!r} may mark thousands or decimals; "
                    "write it in plain digits"
                )
            return whole.replace(mark, "")
        if _SCIENTIFIC.fullmatch(cell):
            value = Decimal(cell.replace(",", "."))
            if int(value.as_tuple().exponent) > 0:
                raise ValueError(f"{name} is {cell!r}, which may be rounded; write all its digits")
            return str(int(value)) if value == int(value) else cell
        zeros = re.fullmatch(r"\+?(\d+)(?:[.,]0*)?", cell)
        return zeros[1] if zeros else cell

    def _may_be_decimal(self, cell: str, mark: str) -> bool:
        if mark == ",":  # as a whole number, 4,096 must be 4096, but 4,000 may be 4 or 4000
            return self.decimal_comma or (cell.endswith(",000") and not self.thousands_comma)
        return mark == "."
