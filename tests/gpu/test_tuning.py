"""Tuning on request, at first sight and from the command line."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import triton_gemm as tg
from tests.gpu import faulty
from tests.support import ROOT, assert_exact, integers, nans, problem, run_python
from triton_gemm.core.device import current_gpu
from triton_gemm.report.results import Run
from triton_gemm.tuning import search, timer
from triton_gemm.tuning.store import Records
from triton_gemm.tuning.sweep import Sweep


@pytest.fixture(autouse=True)
def few_candidates(monkeypatch):
    monkeypatch.setattr(search, "_MAX_BINARIES", 4)


def saved_ms(store_path):
    return [record.m for record in Records.read(store_path).all]


def test_tune_saves_a_winner_that_later_calls_and_processes_use(monkeypatch):
    a, b, out = integers(200, 256), integers(256, 136), nans(200, 136)
    tg.mm(a, b)
    random_state = torch.cuda.get_rng_state()
    winner = tg.tune(tg.mm, a, b, out=out)
    assert out.isnan().all()
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    explanation = tg.explain(tg.mm, a, b)
    assert (explanation.config, explanation.source) == (winner, "store")

    monkeypatch.setattr(timer, "benchmark", None)
    a = integers(200, 256, seed=1)
    assert_exact(tg.mm(a, b, out=out), a, b)
    script = f"""
from tests.support import *
from triton_gemm.tuning import timer
timer.benchmark = None
a, b = integers(200, 256, seed=2), integers(256, 136)
assert_exact(tg.mm(a, b, out=nans(200, 136)), a, b)
assert str(tg.explain(tg.mm, a, b).config) == "{winner}"
"""
    run_python("-c", script, TRITON_GEMM_AUTOTUNE="1")


@pytest.mark.parametrize(
    "operands",
    [
        lambda: (integers(2, 1, 33, 65)[..., 1:], integers(3, 64, 17)),
        lambda: (integers(64, dtype=torch.float64), integers(64, dtype=torch.float64)),
        lambda: (integers(1, 40, dtype=torch.float32).expand(9, 40), integers(40, 7).float()),
    ],
    ids=["unaligned broadcast", "vectors", "expanded"],
)
def test_any_layout_can_be_tuned(operands):
    a, b = operands()
    assert tg.tune(tg.matmul, a, b) == tg.explain(tg.matmul, a, b).config
    assert_exact(tg.matmul(a, b), a, b)


def test_autotune_measures_once_for_each_bucket(store_path):
    a, b = integers(256, 256), integers(256, 136)
    tg.mm(a[:70], b)
    assert saved_ms(store_path) == []
    with tg.autotune():
        for m in (70, 100, 128, 129, 70):
            assert_exact(tg.mm(a[:m], b), a[:m], b)
    tg.mm(a[:5], b)
    assert saved_ms(store_path) == [70, 129]


def test_the_variable_turns_autotuning_on_and_an_update_happens_once(store_path, monkeypatch):
    monkeypatch.setenv("TRITON_GEMM_AUTOTUNE", "1")
    ones = torch.ones(64, 64, dtype=torch.float16, device="cuda")
    c = ones.clone()
    assert (tg.mm(c, ones, out=c) == 64).all()
    assert (tg.mm(c, ones, out=c) == 4096).all()
    assert saved_ms(store_path) == [64]


def test_nothing_is_tuned_during_capture_but_is_afterwards(store_path):
    a, b, graph = integers(200, 256), integers(256, 136), torch.cuda.CUDAGraph()
    with tg.autotune():
        with torch.cuda.graph(graph):
            result = tg.mm(a, b)
        assert saved_ms(store_path) == []
        tg.mm(a, b)
    assert saved_ms(store_path) == [200]
    graph.replay()
    assert_exact(result, a, b)


def test_nothing_is_tuned_while_deterministic_algorithms_are_on(
    store_path, deterministic, monkeypatch
):
    monkeypatch.setenv("TRITON_GEMM_AUTOTUNE", "1")
    a, b = integers(200, 256), integers(256, 136)
    tg.mm(a, b)
    assert saved_ms(store_path) == []
    torch.use_deterministic_algorithms(False)
    tg.mm(a, b)
    assert saved_ms(store_path) == [200]


def test_threads_tune_a_shape_once_while_others_use_the_gpu(store_path):
    def work(seed):
        for _ in range(20):
            a, b = torch.randn(200, 256, device="cuda").round().half(), integers(256, 136)
            torch.cuda.synchronize()
            if seed % 2:
                assert_exact(tg.mm(a, b), a, b)

    with tg.autotune(), ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert saved_ms(store_path) == [200]


@pytest.mark.filterwarnings("ignore:triton_gemm store")
def test_a_store_that_cannot_be_written_only_warns(store_path, monkeypatch):
    store_path.touch()
    monkeypatch.setenv("TRITON_GEMM_STORE", str(store_path / "under-a-file"))
    a, b = integers(200, 256), integers(256, 136)
    with tg.autotune(), pytest.warns(UserWarning, match="cannot write to the store"):
        assert_exact(tg.mm(a, b), a, b)
    assert tg.explain(tg.mm, a, b).source == "store"


def test_a_fast_wrong_config_never_wins(monkeypatch):
    faulty.install(monkeypatch.setitem, faulty.IDLE, faulty.ZEROS)
    with pytest.warns(UserWarning, match="faulty.*gave a wrong result") as caught:
        winner = tg.tune(tg.mm, integers(64, 64), integers(64, 64))
    assert len(caught) == 2
    assert winner.kernel != "faulty"


@pytest.mark.own_process
def test_the_sweep_outlives_a_real_fault_and_a_real_hang():
    searcher = faulty.search_with_fault_and_hang
    with Sweep(current_gpu(), torch.device("cuda", 0), searcher=searcher, patience_s=10) as sweep:
        outcome = sweep.tune(problem("64x64x64"), lambda step: None)
    assert "illegal memory access" in outcome.rejected[faulty.FAULT]
    assert "hung" in outcome.rejected[faulty.HANG]
    assert outcome.record.config.kernel != "faulty"


@pytest.mark.own_process
def test_the_command_resumes_after_ctrl_c(store_path):
    command = ["-m", "triton_gemm", "tune", "64x64x64", "128x64x64"]
    with subprocess.Popen(
        [sys.executable, *command],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as first:
        next(line for line in first.stdout if " tuned: " in line)
        first.send_signal(signal.SIGINT)
        assert first.wait() == 130
        assert "Traceback" not in first.stderr.read()
    assert len(saved_ms(store_path)) == 1
    assert "1 tuned, 1 already tuned" in run_python(*command).stdout


def test_bench_times_and_skips_what_does_not_fit(tmp_path):
    shapes = ["512x512x512", "2000000x2000000x8"]
    printed = run_python("-m", "triton_gemm", "bench", *shapes, "--out", tmp_path).stdout
    run = Run.load(tmp_path / "results.json")
    skipped, raced = run.results
    assert run.environment["gpu"] == torch.cuda.get_device_name()
    assert f"{raced.ratio:.3f}" in printed
    assert "does not fit" in skipped.skipped
