from unittest import mock

import pytest
import torch

from tests.support import H100, SMALL_CONFIG, problem, run_python
from triton_gemm import kernels, runtime
from triton_gemm.cli import precompile
from triton_gemm.kernels import elementwise
from triton_gemm.kernels.config import Config
from triton_gemm.override import extension
from triton_gemm.runtime import compiler
from triton_gemm.tuning import cost_model
from triton_gemm.tuning.store import Record, user_store

SHAPE = "8x16x16"


@pytest.fixture
def stored():
    config = cost_model.rank(problem(SHAPE), H100)[-1]
    user_store().save(Record.measured(problem(SHAPE), H100, config, 1.0))
    return kernels.launches(problem(SHAPE), H100, config)


@pytest.fixture
def built(monkeypatch):
    """Stands in for a GPU and the compiler. Its value lists what was compiled."""
    launches = []
    monkeypatch.setattr(runtime, "INTERPRETING", False)
    monkeypatch.setattr(precompile, "current_gpu", lambda: H100)
    monkeypatch.setattr(extension, "Build", mock.Mock())
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(compiler, "_identity", lambda launch, device: "")  # no hash if interpreted
    monkeypatch.setattr(compiler, "build", lambda launch, device: launches.append(launch))
    return launches


def test_it_loads_the_stored_config_and_falls_back_as_a_call_does(cli, built, stored, monkeypatch):
    loaded = []

    def load(launches, device, index):
        loaded.append(launches)
        if launches == stored:
            raise compiler.OutOfResources(2, 1, "shared memory")

    monkeypatch.setattr(runtime, "load", load)
    assert "1 ready, 0 failed" in cli("precompile", SHAPE, SHAPE, "--only-listed")
    best = cost_model.rank(problem(SHAPE), H100)[0]
    assert built == stored
    assert loaded == [stored, kernels.launches(problem(SHAPE), H100, best)]


def test_a_row_that_names_no_variants_may_have_a_bias_or_be_trained(cli, built):
    cli("precompile", "8x64x64", "--gpu=a100")
    assert {len(x.arguments["epilogue_args"].inputs) for x in built} == {0, 1}
    cli("precompile", "8x64x64", "--op=linear+gelu", "--gpu=a100")
    products = [x for x in built if x.kernel is not elementwise.elementwise]
    assert {len(x.arguments["epilogue_args"].outputs) for x in products} == {0, 1}
    assert len(products) < len(built)


def test_a_build_that_fails_is_reported(cli, built, monkeypatch):
    def build(launch, device):
        raise RuntimeError("ptxas crashed")

    monkeypatch.setattr(compiler, "build", build)
    printed = cli("precompile", SHAPE, "9x16x16", "--gpu=a100", "--only-listed", status=1)
    assert "(ptxas crashed)" in printed
    assert "0 ready, 2 failed" in printed


def test_it_says_what_it_needs(cli, built, monkeypatch):
    monkeypatch.setattr(precompile, "current_gpu", lambda: None)
    assert "name one with --gpu" in cli("precompile", SHAPE, status=2)
    monkeypatch.setattr(runtime, "INTERPRETING", True)
    assert "TRITON_INTERPRET unset" in cli("precompile", SHAPE, "--gpu=h100", status=2)


def test_with_no_gpu_it_fills_the_cache_for_a_preset(tmp_path):
    lowered = problem("16x15x15")
    user_store().save(Record.measured(lowered, H100, Config.parse(SMALL_CONFIG), 1.0))
    command = ["-m", "triton_gemm", "precompile", "16x15x15", "9x15x15", "--gpu=h100"]
    command += ["--only-listed"]
    variables = {"TRITON_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    done = run_python(*command, interpret=False, CXX="no-such-compiler", **variables)
    assert "2 ready, 0 failed" in done.stdout
    assert "warning: tg.enable() builds a small extension" in done.stderr
    (ptx,) = (tmp_path / "cache").rglob("*.ptx")
    assert ".reqntid 32" in ptx.read_text()


def test_the_order_of_first_calls_does_not_change_what_is_cached(tmp_path):
    script = """
import sys
from tests.support import *
from triton_gemm.runtime import compiler
for name in sys.argv[1:]:
    problems = [problem(s, dtype=t) for s in ("8x8x512", "512x512x512") for t in ("bf16", "fp32")]
    jobs = [(p, c) for p in problems for c in legal_configs(p, H100) if c.kernel == name]
    lowered, config = min(jobs, key=lambda job: job[1].block_m * job[1].block_n)
    list(compiler.build_in_parallel(kernels.launches(lowered, H100, config), H100))
"""
    cache, names = tmp_path / "cache", list(kernels.FAMILIES)
    counts = []
    for order in (names, names[::-1]):
        run_python("-c", script, *order, interpret=False, TRITON_CACHE_DIR=str(cache))
        counts.append(len(list(cache.rglob("*.cubin"))))
    assert counts[0] == counts[1] >= len(names)


def test_fp8_is_skipped_for_a_gpu_without_it(cli, built):
    printed = cli("precompile", "--suite=fp8", "--suite=int8", "--gpu=a100", "--only-listed")
    assert printed.count("skipped: FP8 needs") == 9
    assert "4 ready, 0 failed" in printed
