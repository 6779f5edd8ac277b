"""Finds the examples in the README and the manual, and runs them as far as this machine can."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from unittest import mock

from tests.support import DEVICE, ROOT, SAMPLES
from triton_gemm import cli
from triton_gemm.cli import cases
from triton_gemm.tuning.store import Record
from triton_gemm.workloads.case import Case
from triton_gemm.workloads.shapes import read_shapes

PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]

# What an example may take the reader to have already.
_READERS_FILES = {"shapes.csv": "shapes-v2.csv", "old/results.json": "results-v1.json"}
_NEED_A_GPU = ("tune", "precompile")
_LINES_THAT_NEED_A_GPU = re.compile(r"^(\s*).*\b(?:tg\.tune|reference_cuda\.sgemm)\(.*", re.M)


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.M)


def run_page(page, languages=None):
    """In order and in the current folder, so that an example can use what an earlier one made."""
    Path("bench").symlink_to(ROOT / "bench")
    for name, sample in _READERS_FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(SAMPLES / sample, name)
    names = {}
    runners = {
        "python": lambda text: _run_python(text, page, names),
        "sh": _run_shell,
        "csv": _read_shapes,
        "json": _read_record,
    }
    for language, text in blocks(page):
        if language in runners and (languages is None or language in languages):
            runners[language](text)
        elif language not in (*runners, "", "text", "cpp", "cuda"):
            raise AssertionError(f"{page} has a block in {language}, which nothing checks")


def _run_python(text, page, names):
    if DEVICE == "cpu":
        text = re.sub(r"\b\d{4,}\b", "32", text.replace('"cuda"', '"cpu"'))
        compile(text, page, "exec")
        text = _LINES_THAT_NEED_A_GPU.sub(r"\1pass", text)
    exec(compile(text, page, "exec"), names)


def _read_shapes(text):
    Path("example.csv").write_text(text)
    read_shapes(Path("example.csv"))


def _read_record(text):
    if '"config"' in text and '"alignment"' in text:
        Record.from_line(text)


def _run_shell(text):
    with mock.patch.dict(os.environ):
        for line in text.replace("\\\n", " ").splitlines():
            words = shlex.split(line, comments=True)
            if words[:1] == ["export"]:
                os.environ.update(word.split("=", 1) for word in words[1:])
            elif words:
                _run_command(words)


def _run_command(words):
    with ExitStack() as stack:
        while re.match(r"[A-Z_]+=", words[0]):
            stack.enter_context(mock.patch.dict(os.environ, [words.pop(0).split("=", 1)]))
        match words:
            case ["triton-gemm", *arguments] | ["python", "-m", "triton_gemm", *arguments]:
                _run_ours(arguments)
            case ["torchrun", *arguments]:
                from torch.distributed.run import parse_args

                launch = parse_args(arguments)
                assert (launch.module, launch.training_script) == (True, "triton_gemm")
                _run_ours(launch.training_script_args)
            case ["python", "-m", module, *arguments] if "--show" not in arguments:
                import_module(module)  # the project's own scripts measure, or rewrite its files
            case ["python", "-m", module, *arguments]:
                stack.enter_context(mock.patch.object(sys, "argv", [module, *arguments]))
                assert not _exit_status(runpy.run_module, module, run_name="__main__")
            case ["make", *arguments]:  # its targets are what CI itself runs
                subprocess.run(["make", "-n", *arguments, "PYTHON=false"], cwd=ROOT, check=True)
            case ["pip", "install", *_]:
                pass  # test_package.py installs the wheel
            case _:
                raise AssertionError(f"nothing knows how to check {shlex.join(words)!r}")


def _exit_status(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except SystemExit as ending:
        return ending.code
    return 0


def _run_ours(arguments):
    if arguments[0] in _NEED_A_GPU:
        arguments = [*arguments, "--dry-run"]

    def one_small_case(args):
        case = next(case for case in cases.read_many(args) if not case.unsupported)
        return [Case.parse("8", "16", "16", case.dtype, case.layout, suite=case.suite)]

    with mock.patch.object(cli.bench, "read_many", one_small_case):
        assert cli.main(arguments) == 0, shlex.join(arguments)
