"""A long wait for the compiler says so."""

import contextlib
import io
import sys
import time

import pytest

from triton_gemm.runtime import progress


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(progress, "_wait", None)
    monkeypatch.setattr(progress, "SILENT_SECONDS", 0.3)


def build(seconds):
    with progress.compiling("a kernel"):
        time.sleep(seconds)


def test_a_short_wait_is_silent(caplog, capsys, monkeypatch):
    monkeypatch.setattr(progress, "SILENT_SECONDS", 60)
    build(0.01)
    assert (caplog.text, capsys.readouterr().err) == ("", "")


def test_builds_in_a_row_are_one_wait_and_are_logged_once(caplog):
    for _ in range(5):
        build(0.15)
    assert [(x.name, "compiling a kernel" in x.message) for x in caplog.records] == [
        ("triton_gemm", True)
    ]


def test_a_terminal_gets_one_line_which_is_erased_even_after_an_error(caplog, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    build(0.6)
    with contextlib.suppress(KeyboardInterrupt), progress.compiling("another"):
        time.sleep(0.3)
        raise KeyboardInterrupt
    assert terminal.getvalue().split("\r\x1b[K") == [
        "", "triton_gemm: compiling a kernel (0 done)", "",
        "triton_gemm: compiling another (1 done)", "",
    ]  # fmt: skip
    assert not caplog.records
