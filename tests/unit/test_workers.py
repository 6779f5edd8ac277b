"""The compile server and its workers, as real processes (docs/internals/compiling.md)."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

import pytest
import torch

from tests.support import H100, ROOT, problem, run_python
from tests.workers import servers, wait_until
from triton_gemm import kernels
from triton_gemm.core.call import Call
from triton_gemm.precompile import background, resources, server
from triton_gemm.runtime import locks
from triton_gemm.tuning import search

needs_a_spare_core = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core")
START = "import os, signal, time\nfrom tests.workers import *\n"


@pytest.fixture
def variables(tmp_path):
    """With a temporary folder of its own, a program shares its cores with no other test's."""
    cache = str(tmp_path / "cache")
    return {"TRITON_CACHE_DIR": cache, "TRITON_GEMM_WORKERS": "1", "TMPDIR": str(tmp_path)}


@needs_a_spare_core
def test_workers_build_what_comes_next_and_their_deaths_cost_only_time(variables):
    script = """
multiply("16x16x16", requires_grad=True)
assert is_built("16x16x16")
os.killpg(os.getpgid(min(servers())), signal.SIGKILL)  # with any worker
wait_until(lambda: background._has_ended(background._connection.server))

multiply("16x16x16", dtype="fp16")  # the next miss starts another
wait_until(lambda: len(servers()) == 2)
worker = next(x for x in servers() if int(open(f"/proc/{x}/stat").read().split()[3]) in servers())
os.kill(worker, signal.SIGKILL)
wait_until(lambda: is_built("4096x16x16"))
background.compile_ahead([problem("16x16x16", dtype="fp64")], DEVICE, to_tune=False)
wait_until(lambda: is_built("16x16x16", dtype="fp64"))
multiply("16x16x16")
try:
    os.wait()
except ChildProcessError:
    print("no children")
"""
    done = run_python("-c", START + script, interpret=False, **variables)
    assert done.stdout == "no children\n"
    wait_until(lambda: not servers(variables["TRITON_CACHE_DIR"]), seconds=20)

    warm = 'multiply("4096x16x16", requires_grad=True); print(servers())'
    assert run_python("-c", START + warm, interpret=False, **variables).stdout == "[]\n"


def test_orders_are_built_first_and_a_search_has_all_its_binaries(tmp_path, monkeypatch):
    monkeypatch.setattr(server.compiler, "cached", lambda launch, device: None)
    monkeypatch.setattr(server.triton.knobs.cache, "dir", str(tmp_path))
    monkeypatch.setattr(server, "_fork", lambda job: forked.append(job.launch) or len(forked))
    forked, tuned, (ours, theirs) = [], problem("512x512x512"), socket.socketpair()
    with ours, theirs:
        running = server.Server(theirs)
        guess = problem("512x512x512", dtype="fp16")
        running._accept(background.Request(guess, H100, (False, False), False, str(tmp_path)))
        running._accept(background.Order(tuned, H100, True, str(tmp_path)))
        running._free_slot = lambda: 0
        ours.close()
        running.run()
    needed = (x for c in search.candidates(tuned, H100) for x in kernels.launches(tuned, H100, c))
    *first, _ = map(server.compiler.variant_of, forked)
    assert first == list(dict.fromkeys(map(server.compiler.variant_of, needed)))


@needs_a_spare_core
def test_neither_ctrl_c_nor_a_forked_child_is_held_up(variables, tmp_path):
    """The script has no `__main__` guard, runs beside a bad module, and leaves a child."""
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "random.py").write_text("raise SystemExit")
    script = tmp_path / "script.py"
    script.write_text(f"""{START}
multiply("16x16x16")
if (child := os.fork()) == 0:
    os.setsid(), os.close(1), os.close(2), time.sleep(200), os._exit(0)
wait_until(lambda: len(servers()) == 2)
print(child, flush=True)
time.sleep(200)
""")
    environment = os.environ | variables | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT)}
    program = subprocess.Popen(
        [sys.executable, script], env=environment, cwd=elsewhere, text=True, start_new_session=True,
        stdout=subprocess.PIPE, stderr=subprocess.PIPE,
    )  # fmt: skip
    child = int(program.stdout.readline())
    try:
        os.killpg(program.pid, signal.SIGINT)
        printed, errors = program.communicate(timeout=20)  # which waits for the pipes to close
        assert (printed, errors.count("KeyboardInterrupt")) == ("", 1)
        wait_until(lambda: not servers(variables["TRITON_CACHE_DIR"]), seconds=20)
        assert not list(tmp_path.glob("triton_gemm-*/"))
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.fixture
def held(tmp_path, monkeypatch):
    """Starts another process, which holds some locks until it is killed."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    locks._file.cache_clear()
    with contextlib.ExitStack() as stack:

        def hold(statement):
            source = f"import runpy; globals().update(runpy.run_path({locks.__file__!r}))"
            command = [sys.executable, "-c", f"{source}\n{statement}\nprint(flush=True); input()"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            other = subprocess.Popen(command, env={"TMPDIR": str(tmp_path)}, **pipes)
            stack.enter_context(other), stack.callback(other.kill)
            assert other.stdout.readline()
            return other

        yield hold
    locks._file.cache_clear()


def test_a_call_waits_for_its_own_binary_alone_and_not_for_ever(held):
    worker = held("block = building('mine', 0); block.__enter__()")
    with locks.building("another", patience_seconds=60) as is_free:
        assert is_free
    start = time.monotonic()
    with locks.building("mine", patience_seconds=0.2) as is_free:
        assert not is_free
    assert time.monotonic() - start >= 0.2
    worker.kill()
    with locks.building("mine", patience_seconds=60) as is_free:
        assert is_free


def test_a_call_builds_alone_if_there_are_no_locks(held, tmp_path):
    (tmp_path / f"triton_gemm-{os.getuid()}.lock").symlink_to(tmp_path / "elsewhere")
    with locks.building("mine", patience_seconds=60) as is_free:
        assert is_free
    assert not (tmp_path / "elsewhere").exists()


def test_ranks_share_the_workers(held, monkeypatch):
    monkeypatch.setattr(resources, "most_workers", lambda: 3)
    rank, ours = held("acquire(0), acquire(2)"), server.Server(None)
    assert ours._free_slot() == 1
    ours._workers[12345] = 1
    assert ours._free_slot() is None
    rank.kill(), rank.wait()
    assert ours._free_slot() == 0


@pytest.mark.parametrize(
    ("setting", "files", "count"),
    [
        ("", {}, 16),
        ("3", {"cpu.max": "max 100000", "memory.max": "max"}, 3),
        ("0", {}, 0),
        ("", {"cpu.max": "400000 100000"}, 3),
        ("", {"cpu.max": "50000 100000"}, 0),
        ("", {"memory.max": str(9 * 2**30)}, 4),
    ],
)
def test_the_share_of_cores_and_memory(setting, files, count, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_GEMM_WORKERS", setting)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64, 128)))
    monkeypatch.setattr(os, "sysconf", lambda name: 2**20)
    monkeypatch.setattr(resources, "_CONTROL_GROUP", tmp_path)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert resources.most_workers() == count


@pytest.fixture
def starts(monkeypatch):
    """Counts the servers that would be started. Each ends at once."""
    started = []
    monkeypatch.setattr(background, "INTERPRETING", False)
    monkeypatch.setattr(background, "_connection", background._Connection())
    monkeypatch.setattr(background, "_start_server", lambda: started.append(1))
    monkeypatch.setattr(background, "_families", set())
    monkeypatch.setattr(background, "_requests", [])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setenv("TRITON_GEMM_WORKERS", "1")
    return started


@pytest.mark.parametrize(("executable", "count"), [("/bin/python3", 10), ("/app", 0), (None, 0)])
def test_only_python_is_started_and_not_for_ever(executable, count, starts, monkeypatch):
    monkeypatch.setattr(sys, "executable", executable)
    for _ in range(20):
        background.start()
    assert len(starts) == count


def test_a_bad_number_of_workers_is_refused_each_time(starts, monkeypatch):
    monkeypatch.setenv("TRITON_GEMM_WORKERS", "many")
    for _ in range(2):
        with pytest.raises(ValueError, match="TRITON_GEMM_WORKERS is 'many'"):
            background.note(Call((torch.empty(0),) * 2), problem("8x8x8"), H100)
        background.start()
    assert not starts


@pytest.mark.parametrize(
    ("needed", "asked"),
    [
        ((False, False), (False, False)),
        ((True, False), (True, False)),
        ((False, True), (True, True)),
    ],
)
def test_a_trained_weight_leads_to_both_gradients(needed, asked, starts):
    operands = tuple(torch.empty(0, requires_grad=x) for x in needed)
    background.note(Call(operands), problem("8x8x8"), H100)
    assert [request.gradients for request in background._requests] == [asked]
