"""Results as one self-contained HTML page and a Markdown summary. It needs no GPU.

Importing this loads matplotlib, so do it only when a report is wanted.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import jinja2
from markupsafe import Markup

from triton_gemm.core.files import printable
from triton_gemm.report import display
from triton_gemm.report.changes import Changes
from triton_gemm.report.render import (
    accuracy,
    changes,
    details,
    ladder,
    program,
    roofline,
    suites,
    sweep,
)
from triton_gemm.report.render.blocks import Cell, Note, Section
from triton_gemm.report.results import RIVALS, Run
from triton_gemm.report.saving import Saving, coverage
from triton_gemm.report.summary import LOSS, WIN, SuiteSummary, Tally, accuracy_rows

_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# Markdown syntax, and text that GitHub would turn into a link. An underscore in a word is safe.
_MARKDOWN = re.compile(r"[\\`*\[\]|#~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.I)


def write_report(run: Run, folder: Path, since: Changes | None = None) -> list[Path]:
    """Write report.html and report.md, and return their paths."""
    content = {
        "run": run,
        "gpu": run.environment.get("gpu", "an unknown GPU"),
        "alerts": list(_alerts(run)),
        "headlines": dict(_headlines(run)),
        "sections": _sections(run, since),
    }
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for name, escape in (("report.html", _html_text), ("report.md", markdown_text)):
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__name__),
            finalize=escape,  # escapes every {{ value }}, so that a template cannot forget to
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        templates.filters["kind"] = lambda block: type(block).__name__
        paths.append(folder / name)
        text = templates.get_template(f"{name}.jinja").render(content)
        paths[-1].write_text(text, encoding="utf-8")
    return paths


def markdown_text(value: object) -> str:
    if isinstance(value, Markup):
        return value
    return _MARKDOWN.sub(r"\\\g<0>", printable(value)).translate(_ENTITIES)


def _html_text(value: object) -> str:
    return value if isinstance(value, Markup) else Markup.escape(printable(value))


def _sections(run: Run, since: Changes | None) -> list[Section]:
    compared = [Section("changes", "Changes", list(changes.blocks(since)))] if since else []
    recorded = Section("program", "The recorded program", list(program.blocks(run)))
    raced = Section("suites", "Suites", list(suites.blocks(run)))
    return [
        *compared,
        *([recorded, raced] if Saving.of(run.results) else [raced, recorded]),
        Section("accuracy", "float32: speed and error", list(accuracy.blocks(run))),
        Section("roofline", "Size and roofline", list(roofline.blocks(run))),
        Section("ladder", "The CUDA ladder", list(ladder.blocks(run))),
        Section("sweep", "Block size and num_stages", list(sweep.blocks(run))),
        Section("shapes", "Every shape", list(details.shapes(run))),
        Section("method", "Hardware and method", list(details.method(run))),
    ]


def _alerts(run: Run) -> Iterator[Note]:
    if wrong := Tally.of(run).wrong:
        shapes = display.counted(wrong, "shape")
        yield Note(f"A kernel of ours gave a WRONG result on {shapes}, listed below.", "wrong")
    rows = [row for result in run.results for row in accuracy_rows(result)]
    if outside := sum(bool(row.limit) and not row.within_limit for row in rows):
        inputs = display.counted(outside, "input")
        yield Note(f"fp32's error is OUTSIDE its limit on {inputs}, shown below.", "wrong")
    if partial := coverage(run):
        yield Note(partial, "warning")
    if not run.timed:
        yield Note(
            "Nothing was timed. The kernels ran in Triton's interpreter, on shrunken shapes, "
            "so this shows their errors only.",
            "warning",
        )


def _headlines(run: Run) -> Iterator[tuple[str, Cell]]:
    if saving := Saving.of(run.results):
        heading, change = next(iter(saving.changes().items()))
        yield heading, Cell(str(change), saving.detail(change), change.outcome)
    for rival, name in RIVALS.items():
        suite = SuiteSummary.of(name, run.results, rival)
        if comparisons := suite.comparisons:
            mean = suites.mean_cell(suite, digits=2)
            detail = (
                f"geometric mean of {display.counted(len(comparisons), 'shape')}"
                f"{mean.aside and ', '}{mean.aside}: faster on {suite.count(WIN):,}, "
                f"slower on {suite.count(LOSS):,}, worst {comparisons[0].ratio:.2f}"
            )
            yield f"Speed against {name}", Cell(f"{mean.text}\u00d7", detail, mean.tone)
    right, wrong, skipped = Tally.of(run)
    all_right = Cell(f"{right:,} right", f"0 wrong, {skipped} skipped")
    some_wrong = Cell(f"{wrong} WRONG", f"{right:,} right, {skipped} skipped", "wrong")
    yield "Against float64", some_wrong if wrong else all_right
