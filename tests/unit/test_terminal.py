"""Tables and progress: plain in a log, never wrapped, and never read as markup."""

import io
import sys

import pytest

from bench.invented import invented_run
from tests.support import run_python
from triton_gemm.cli.progress import Progress
from triton_gemm.report import text
from triton_gemm.tuning.search import Step

MARKUP = "[bold]a[/bold] [/] :smile: \\[1/2]"


class Stream(io.StringIO):
    """Keeps each write apart."""

    def __init__(self, *, terminal=False):
        super().__init__()
        self.terminal, self.writes = terminal, []

    def isatty(self):
        return self.terminal

    def write(self, text):
        self.writes += [text] if text else []
        return super().write(text)


@pytest.fixture(autouse=True)
def narrow_and_colourful(monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)


def test_a_table_keeps_its_text_whole_and_plain():
    long = "a config " * 999 + "ends"
    lines = text.table([[MARKUP, "1", long], ["\x1b\n", "100"]], right=[1]).splitlines()
    assert lines == [f"{MARKUP}    1  {long}", "\ufffd".ljust(len(MARKUP)) + "  100"]


@pytest.mark.parametrize("timed", [True, False])
def test_shapes_that_are_printed_apart_line_up_with_the_heading(timed):
    run = invented_run(3)
    run.timed = timed
    heading = text.heading(run).splitlines()[-1]
    for result in run.results:
        line = text.rows(result, timed=timed).splitlines()[1]
        assert line.index(result.entries[1].config) == heading.index("config")


def show_progress(monkeypatch, *, terminal):
    out, err = Stream(), Stream(terminal=terminal)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        progress = Progress(MARKUP)
        for stage, done in (("compiling", 0), ("compiling", 1), ("timing", 0)):
            progress.show(Step(stage, done, 2))
        progress.finish("tuned")
    assert out.writes == [f"{MARKUP} tuned\n"]
    return err.writes


def test_a_log_gets_one_whole_plain_line_for_each_stage(monkeypatch):
    writes = show_progress(monkeypatch, terminal=False)
    assert writes == [f"{MARKUP} compiling\n", f"{MARKUP} timing\n"]


def test_a_terminal_gets_one_line_that_updates_and_is_erased(monkeypatch):
    steps = (f"{MARKUP} {step}" for step in ("compiling 0/2", "compiling 1/2", "timing 0/2"))
    writes = show_progress(monkeypatch, terminal=True)
    assert writes == [f"\r\x1b[0K{line}" for line in (*steps, "")]


def test_importing_the_package_does_not_import_rich():
    done = run_python("-c", "import sys, triton_gemm; print('rich' in sys.modules)")
    assert done.stdout == "False\n"
