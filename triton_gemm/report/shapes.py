"""Shapes files, and the built-in suites, which are one (docs/tuning.md gives the format)."""

import csv
import re
from dataclasses import fields
from pathlib import Path

from triton_gemm.report.case import Case

FORMAT_VERSION = 1

_SUITES = Path(__file__).with_name("suites.csv")
_COLUMNS = [field.name for field in fields(Case) if field.compare]
_REQUIRED = ("m", "n", "k")
# A row that begins with a spreadsheet's error, such as #REF! or #N/A, is a bad row and no comment.
_COMMENT = re.compile(r"\s*#(?![A-Z0-9/]+[!?]|N/A)")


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
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from None

    header: list[str] = []
    cases = []
    for number, line in enumerate(lines, 1):
        try:
            if _COMMENT.match(line):
                _check_version(line)
                continue
            cells = [cell.strip() for cell in next(csv.reader([line], skipinitialspace=True), [])]
            if any(cells) and header:
                cases.append(_read_row(header, cells, defaults))
            elif any(cells):
                header = _read_header(cells)
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    if not cases:
        raise ValueError(f"{path} has no shapes; it needs a header such as m,n,k and a row")
    return cases


def _check_version(comment: str) -> None:
    match = re.fullmatch(r"\s*#\s*triton-gemm shapes version (\d+)[\s,]*", comment)
    if match and int(match[1]) != FORMAT_VERSION:
        raise ValueError(f"the format is version {match[1]}; this release reads {FORMAT_VERSION}")


def _read_header(cells: list[str]) -> list[str]:
    header = [cell.lower() for cell in cells]
    if missing := [name for name in _REQUIRED if name not in header]:
        raise ValueError(
            f"the header {','.join(cells)!r} lacks {', '.join(missing)}; "
            "the columns m, n and k are required, with commas between"
        )
    if repeated := [name for name in _COLUMNS if header.count(name) > 1]:
        raise ValueError(f"the header has column {repeated[0]} twice")
    return header


def _read_row(header: list[str], cells: list[str], defaults: dict[str, str]) -> Case:
    if any(cells[len(header) :]):
        raise ValueError(f"the row has {len(cells)} cells, but the header has {len(header)}")
    given = {name: cell for name, cell in zip(header, cells, strict=False) if cell}
    row = dict.fromkeys(_REQUIRED, "") | defaults | given
    return Case.parse(**{name: row[name] for name in _COLUMNS if name in row})
