"""Reads shapes files, including the built-in suites (docs/reference/shapes-files.md)."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise, takewhile
from pathlib import Path

from triton_gemm.core.files import printable
from triton_gemm.workloads import columns, spreadsheet, tunableop, variants
from triton_gemm.workloads.case import Case
from triton_gemm.workloads.spreadsheet import DELIMITERS, Line, Numbers

FORMAT_VERSION = 3
VERSION_LINE = f"# triton-gemm shapes version {FORMAT_VERSION}"
MAX_ROWS = 100_000
RANK_COLUMN = "rank"

_SUITES = Path(__file__).with_name("suites.csv")
_REQUIRED = ("m", "n", "k")
_NUMBERS = (*_REQUIRED, "batch", "count")
_MAX_TITLE_LINES = 1000
# A row that begins with a spreadsheet's error, such as #REF! or #N/A, is a bad row and no comment.
_HASH = r"#(?![A-Z0-9/]+[!?]|N/A)"
_COMMENT = re.compile(rf'\s*(?:{_HASH}|"{_HASH}(?:[^"]|"")*"[\s,;"]*$)')
_BLANK = re.compile(r'[\s,;|"]*')
_VERSION = re.compile(r'[\s"]*#\s*triton-gemm shapes version (\d{1,9})[\s,;|"]*')


def suites() -> dict[str, list[Case]]:
    by_name: dict[str, list[Case]] = {}
    for case in read_shapes(_SUITES):
        by_name.setdefault(case.suite, []).append(case)
    return by_name


def suite(name: str) -> list[Case]:
    by_name = suites()
    if name == "all":
        return [case for cases in by_name.values() for case in cases]
    if name not in by_name:
        raise ValueError(f"there is no suite {name!r}; choose from {', '.join(by_name)} or all")
    return by_name[name]


def read_shapes(path: Path, **defaults: str) -> list[Case]:
    """`defaults` fill the cells that a file leaves out. Raises `ValueError` with line and cause."""
    lines = _filled_lines(path)
    if tunableop.is_its_file(rows := [line for line in lines if not _COMMENT.match(line.text)]):
        return tunableop.read(path, rows)
    try:
        # Line by line first, so that a stray quote in a note cannot swallow the rows after it.
        return _Reader(path, lines, defaults).read()
    except ValueError:
        if (joined := spreadsheet.join_quoted(lines)) == lines:
            raise
    return _Reader(path, joined, defaults).read()


def _filled_lines(path: Path) -> list[Line]:
    """The lines that are not blank, unparsed. Raises as soon as there are too many rows."""
    lines, rows, titles = [], 0, 0
    for line in spreadsheet.read_lines(path):
        if _BLANK.fullmatch(line.text) and not line.text.count('"') % 2:
            continue
        lines.append(line)
        if _COMMENT.match(line.text):
            continue
        if rows or titles == _MAX_TITLE_LINES or _as_header(line.text):
            rows += 1
        else:
            titles += 1
        if rows > 1 + MAX_ROWS:
            raise ValueError(
                f"{path}, line {line.number}: a shapes file has at most {MAX_ROWS:,} rows"
            )
    return lines


def _readings(text: str) -> list[tuple[str, list[str]]]:
    """The line's cells in lower case, under each delimiter that can split it."""
    readings = []
    for delimiter in DELIMITERS:
        with suppress(csv.Error):
            readings.append((delimiter, spreadsheet.split(text.lower(), delimiter)))
    return readings


def _as_header(text: str) -> tuple[str, list[str]] | None:
    return next((pair for pair in _readings(text) if set(_REQUIRED) <= set(pair[1])), None)


def _has_sizes(text: str) -> bool:
    """Whether a line above the header is a row, which must not be skipped as a title."""
    return any(
        sum(bool(re.fullmatch(r"\d[\d.,e+]*", cell)) for cell in cells)
        >= (max(3, len(cells) // 2) if delimiter == " " else 3)
        for delimiter, cells in _readings(text)
    )


def _without_false_headers(lines: Sequence[Line]) -> list[Line]:
    """Drop titles that look like a header, such as `Shapes as m n k`, if a real one follows."""
    uncommented = (line for line in lines if not _COMMENT.match(line.text))
    head = takewhile(lambda line: not _has_sizes(line.text), islice(uncommented, _MAX_TITLE_LINES))
    headers = [(line, header[0]) for line in head if (header := _as_header(line.text))]
    titles = {line for line, delimiter in headers[:-1] if delimiter == " "}
    return [line for line in lines if line not in titles]


class _Reader:
    def __init__(self, path: Path, lines: Sequence[Line], defaults: dict[str, str]) -> None:
        self._path, self._lines, self._defaults = path, _without_false_headers(lines), defaults
        self._version = 1
        self._delimiter = ","
        self._header: list[str] = []
        self._meanings: list[str | None] = []  # of the header's columns
        self._ignored: dict[str, None] = {}  # their names, in order
        self._numbers: dict[str, Numbers] = {}
        self._warnings: dict[str, int] = {}  # each with the first line that raised it
        self._line_number = 0
        self._has_ranks = False

    def read(self) -> list[Case]:
        cases = []
        for number, text in self._lines:
            self._line_number = number
            try:
                if case := self._read_line(text):
                    cases.append(case)
            except (ValueError, csv.Error) as error:
                raise ValueError(f"{self._path}, line {self._line_number}: {error}") from None
        if not cases:
            raise ValueError(self._why_empty())
        if self._ignored:
            names = ", ".join(map(printable, self._ignored))
            warnings.warn(f"{self._path}: these columns are ignored: {names}", stacklevel=3)
        for warning, number in self._warnings.items():
            warnings.warn(f"{self._path}, line {number}: {warning}", stacklevel=3)
        return _add_up(cases) if self._has_ranks else cases

    def _read_line(self, text: str) -> Case | None:
        if _COMMENT.match(text):
            self._read_version(text)
            return None
        if _BLANK.fullmatch(text):  # a lone quote, kept in case it ended a cell of several lines
            return None
        try:
            if self._header:
                return self._read_row(spreadsheet.split(text, self._delimiter))
        except ValueError:
            if not _as_header(text):  # files that were joined have a header each
                raise
        if header := _as_header(text):
            self._read_header(*header)
        elif _has_sizes(text):
            raise ValueError(
                self._bad_header()
                or "a row of numbers comes before any header; put one such as m,n,k above it"
            )
        return None  # a title

    def _read_version(self, comment: str) -> None:
        if match := _VERSION.fullmatch(comment):
            self._version = int(match[1])
            if not 1 <= self._version <= FORMAT_VERSION:
                raise ValueError(
                    f"the format is version {match[1]}; this release reads 1 to {FORMAT_VERSION}"
                )

    def _read_header(self, delimiter: str, cells: list[str]) -> None:
        header = [re.sub(r"[\s-]+", "_", cell) for cell in cells]
        self._meanings = columns.meanings(header)
        if self._version > 2 and "variants" in header:
            self._meanings[header.index("variants")] = "variants"
        has_ranks = self._version > 1 and {RANK_COLUMN, "count"} <= set(header)
        for name, meaning in zip(header, self._meanings, strict=True):
            if name and meaning is None and not (has_ranks and name == RANK_COLUMN):
                self._ignored[name] = None
        if delimiter not in self._numbers:
            rows = (text for _, text in self._lines if not _COMMENT.match(text))
            self._numbers[delimiter] = Numbers.of("\n".join(rows), delimiter)
        self._delimiter, self._header = delimiter, header
        self._has_ranks |= has_ranks

    def _read_row(self, cells: list[str]) -> Case:
        header, cells = self._header, self._without_comment(cells)
        if any(cells[len(header) :]) or (self._delimiter == " " and len(cells) != len(header)):
            hint = "; a number with a comma needs quotes" if self._delimiter == "," else ""
            raise ValueError(
                f"the row has {len(cells)} cells, but the header has {len(header)}{hint}"
            )
        filled = [x for x in zip(header, self._meanings, cells, strict=False) if x[2]]
        columns.refuse_the_ambiguous(tuple(name for name, _, _ in filled))
        known, unread = columns.fields([(name, x, cell) for name, x, cell in filled if x])
        count = known.pop("count", None) if self._version == 1 else None
        if self._version == 1 and "=" not in known.get("strides", "="):
            del known["strides"]
            unread.append("strides")
        self._ignored |= dict.fromkeys(unread)
        digits = self._numbers[self._delimiter].digits
        known |= {name: digits(name, known[name]) for name in _NUMBERS if name in known}
        named = variants.cell(known.pop("variants", "").split())
        case = Case.parse(**dict.fromkeys(_REQUIRED, "") | self._defaults | known)
        case = replace(case, variants=named) if named else case
        if self._delimiter == "," and self._may_have_split_a_number(cells):
            self._warn("each comma is read as a cell's end; a number such as 4,096 needs quotes")
        if cells[0].lower() in ("total", "totals", "sum"):
            self._warn(f"the row {cells[0]!r} is read as a shape; delete it if it holds sums")
        return case if count is None else replace(case, count=self._optional_count(count))

    def _without_comment(self, cells: list[str]) -> list[str]:
        """Drop a comment at the end of the row. A # in a free-text cell does not start one."""
        for place, cell in enumerate(cells):
            is_extra = place >= len(self._header)
            if "#" in cell and (is_extra or self._is_strict(self._meanings[place])):
                start = re.search(rf"(?:^|\s){_HASH}" if is_extra else rf"\s{_HASH}", cell)
                if start:
                    value = cell[: start.start()].strip()
                    return cells[:place] + ([value] if value else [])
        return cells

    def _is_strict(self, meaning: str | None) -> bool:
        """Whether a column has a fixed form. In version 1, count and strides are free text."""
        free = ("count", "strides") if self._version == 1 else ()
        return meaning not in (None, "suite", "maybe_dtype", "maybe_tf32", *free)

    def _may_have_split_a_number(self, cells: list[str]) -> bool:
        """Whether an unquoted 4,096 may have become two cells, and still left a legal row."""
        last = len(self._header) - 1
        slid = len(cells) > last + 1 and self._meanings[last] not in _NUMBERS and cells[last]
        thousands = r"[1-9]\d{0,2},\d{3}" if slid else r"[1-9]\d{0,2},0\d\d"
        return any(
            name in _NUMBERS and re.fullmatch(thousands, ",".join(pair))
            for name, pair in zip(self._meanings, pairwise(cells), strict=False)
        )

    def _optional_count(self, cell: str) -> int | None:
        """Version 1 does not define a count column, so a file may use the name for anything."""
        try:
            digits = self._numbers[self._delimiter].digits("count", cell)
            return Case.parse("1", "1", "1", count=digits).count
        except ValueError:
            self._warn("a count that is not plainly a whole number is ignored")
            return None

    def _warn(self, text: str) -> None:
        self._warnings.setdefault(text, self._line_number)

    def _bad_header(self) -> str | None:
        """The fault in the first line so far that names any of m, n and k, if there is one."""
        for number, text in self._lines[:_MAX_TITLE_LINES]:
            named = set(_REQUIRED) & set(re.split(r'[\s,;|"]', text.lower()))
            if named and number <= self._line_number and not _COMMENT.match(text):
                self._line_number = number
                missing = ", ".join(name for name in _REQUIRED if name not in named)
                cause = f"lacks {missing}" if missing else "needs one kind of delimiter"
                return f"the header {text[:80]!r} {cause}; m, n and k are required"
        return None

    def _why_empty(self) -> str:
        if not self._header:
            if any("\0" in text for _, text in self._lines):
                return f"{self._path} is not text; save it as CSV in UTF-8"
            if cause := self._bad_header():
                return f"{self._path}, line {self._line_number}: {cause}"
        return f"{self._path} has no shapes; it needs a header such as m,n,k and a row"


def _add_up(cases: Sequence[Case]) -> list[Case]:
    """Merge the equal cases that several ranks recorded, adding their counts."""
    counts: Counter[Case] = Counter()
    named: dict[Case, str] = {}
    for case in cases:
        counts[case] += 1 if case.count is None else case.count
        named[case] = variants.cell([named.get(case, ""), case.variants])
    return [replace(case, count=count, variants=named[case]) for case, count in counts.items()]
