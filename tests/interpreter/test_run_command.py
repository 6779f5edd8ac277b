"""`triton-gemm run` is `python` with `tg.enable()` on."""

import sys

import pytest

from tests.support import DEVICE, ROOT, run_python
from triton_gemm.workloads.shapes import read_shapes

SIDE = 16 if DEVICE == "cpu" else 2048
MULTIPLIES = f"""
import torch
def multiply(*_):
    a = torch.ones({SIDE}, {SIDE}, device="{DEVICE}")
    assert (a @ a)[0, 0] == {SIDE}
"""
PROGRAM = f"""
import atexit, pickle, sys
{MULTIPLIES}
assert not torch.cuda.is_initialized()
import sibling
class Mine: pass
atexit.register(lambda: print(len(pickle.dumps(Mine())) > 0))
print(__name__, __file__, __package__, sys.argv, sys.path[0], input.__name__)
multiply()
sys.exit(3)
"""


def python(folder, *arguments):
    return run_python(*arguments, cwd=folder, check=False, PYTHONPATH=str(ROOT))


def run(folder, *arguments):
    return python(folder, "-m", "triton_gemm", "run", *arguments)


@pytest.mark.parametrize("program", [["app/__main__.py"], ["-m", "app"]])
def test_the_program_cannot_tell(tmp_path, program):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(PROGRAM)
    (tmp_path / ("sibling.py" if "-m" in program else "app/sibling.py")).touch()
    arguments = [*program, "--record", "x", "--", "-m", "--help", "a b", "--version"]
    ours, theirs = run(tmp_path, "--record=shapes.csv", *arguments), python(tmp_path, *arguments)
    assert (ours.returncode, ours.stdout) == (3, theirs.stdout), ours.stderr
    assert ours.stdout.endswith("True\n")
    assert "took 1 product and left 0" in ours.stderr
    assert [case.m for case in read_shapes(tmp_path / "shapes.csv")] == [SIDE]


def test_an_error_shows_only_the_programs_frames(tmp_path):
    (tmp_path / "bad.py").write_text("def fail():\n    raise OSError('mine')\nfail()\n")
    ours, theirs = run(tmp_path, "bad.py"), python(tmp_path, "bad.py")
    assert ours.returncode == theirs.returncode == 1
    assert ours.stderr.startswith(theirs.stderr)


@pytest.mark.parametrize(
    ("source", "said"),
    [("raise ValueError('mine')", "ValueError: mine"), ("", "there is no module 'app.__main__'")],
)
def test_a_packages_own_failure_is_no_usage_error(tmp_path, source, said):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__init__.py").write_text(source)
    done = run(tmp_path, "-m", "app")
    assert (done.returncode, said in done.stderr) == (1, True), done.stderr


def test_a_process_that_it_spawns_has_it_too(tmp_path):
    spawns = "if __name__ == '__main__':\n    torch.multiprocessing.spawn(multiply)"
    (tmp_path / "spawns.py").write_text(MULTIPLIES + spawns)
    done = run(tmp_path, "spawns.py")
    assert done.returncode == 0, done.stderr
    assert "took 1 product" in done.stderr


def test_under_torchrun_the_ranks_share_a_recording_and_one_prints(tmp_path):
    (tmp_path / "train.py").write_text(MULTIPLIES + "multiply()")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    ours = "-m", "triton_gemm", "run", "--record", "shapes.csv", "train.py"
    done = python(tmp_path, *torchrun, "--nproc-per-node=2", *ours)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("took 1 product") == 1
    assert sum(case.count for case in read_shapes(tmp_path / "shapes.csv")) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["absent.py"], "there is no script 'absent.py'"),
        (["-m", "absent"], "there is no module 'absent'"),
        (["--record", "absent/shapes.csv", __file__], "No such file or directory"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, message, capsys, monkeypatch, may_enable):
    from triton_gemm.cli import main

    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setattr("sys.path", list(sys.path))
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    assert message in capsys.readouterr().err
