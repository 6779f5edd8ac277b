from dataclasses import replace

import pytest

from tests.support import H100, problem, run_python
from triton_gemm import runtime
from triton_gemm.kernels.config import Config
from triton_gemm.report.results import Run
from triton_gemm.tuning.store import Record, user_store


@pytest.mark.parametrize("command", ["tune", "bench", "precompile"])
def test_a_dry_run_prints_the_problems_and_nothing_else(cli, command):
    assert cli(command, "1x2x3", "--dry-run") == "1x2x3 bf16 nt mm\n"
    assert cli(command, "1x1x1", "--dtype", "fp16", "2x2x2", "--dry-run").count(" fp16 ") == 2
    refined = cli(
        command, "4X5X6", "--dtype=torch.float16", "--layout=TN", "--batch=7", "--dry-run"
    )
    assert refined == "4x5x6 fp16 tn bmm batch=7\n"
    assert len(cli(command, "--suite=large", "--suite=fp8", "--dry-run").splitlines()) == 12 + 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench 4096x4096", "MxNxK"),
        ("bench 0x1x1", "m is '0'"),
        ("bench 1x1x1 --layout=xy", "nn, nt, tn, tt"),
        ("bench 1x1x1 --batch=-1", "batch is '-1'"),
        ("bench 1x1x1 --op=conv", "op is 'conv'"),
        ("bench --suite=huge", "no suite 'huge'; choose from large"),
        ("bench --suite=large --dtype=fp16", "--dtype refines a SHAPE"),
        ("bench 1x1x1 --accuracy", "--accuracy needs a float32 shape"),
        ("tune --shapes=missing.csv", "cannot read missing.csv"),
        ("tune", "needs a SHAPE"),
        ("explain 1x1x1 --dtype=e4m3", "dtype e4m3 needs op scaled"),
        ("explain 1x1x1 --op=scaled", "takes one pair of e4m3, e5m2 or int8"),
        ("explain 1x1x1 --op=scaled+gelu --dtype=int8", "adds tensor or row or block"),
        ("explain 1x1x1 --op=scaled --dtype=e4m3 --gpu=a100", "FP8 needs a GPU of sm_89"),
        ("explain 1x1x1 --op=grouped --dtype=fp32", "only fp16 or bf16"),
    ],
)
def test_bad_arguments_name_the_cause(cli, arguments, message):
    assert message in cli(*arguments.split(), status=2)


def test_tune_says_that_it_needs_a_gpu(cli, monkeypatch):
    monkeypatch.setattr(runtime, "INTERPRETING", True)
    assert "needs an NVIDIA GPU" in cli("tune", "64x64x64", status=2)


def test_explain_works_for_a_gpu_that_is_not_here(cli):
    assert "kernel    cluster" in cli("explain", "5120x5120x5120", "--gpu=h100")
    assert "needs sm_90, not sm_80" in cli("explain", "5120x5120x5120", "--gpu=A100")


def test_explain_does_not_rule_out_a_kernel_that_repacking_allows(cli):
    printed = cli("explain", "4095x4095x4095", "--gpu=h100")
    assert "repacked  operands" in printed
    assert "the gluon kernel" not in printed
    assert "the tma kernel needs" in printed


def test_info_says_which_records_are_old(cli, store_path):
    config = Config.parse("tma-128x256x64-warps8-stages4-group8")
    record = Record.measured(problem("64x64x64"), H100, config, 1.0)
    user_store().save(replace(record, triton="3.1.0"))
    assert f"1 for {H100.name} under Triton 3.1.0 (old)" in cli("info")
    assert str(store_path) in cli("info")
    user_store().save(record)
    assert "3.1.0" not in cli("info")


def test_bench_with_no_gpu_checks_in_the_interpreter_and_times_nothing(tmp_path):
    (tmp_path / "shapes.csv").write_text(
        "m,n,k,count,op\n8,8,8,1,gated+residual\n4096,4096,4096,many\n"
    )
    arguments = [
        "-m",
        "triton_gemm",
        "bench",
        f"--shapes={tmp_path}/shapes.csv",
        "--out",
        tmp_path,
    ]
    done = run_python(*arguments, interpret=False, CUDA_VISIBLE_DEVICES="")
    printed = done.stdout
    assert done.stderr.count("triton-gemm: warning") == 1
    assert "1 right, 0 wrong" in printed
    assert "Nothing was timed" in printed
    assert "skipped: op gated adds only bias" in printed
    run = Run.load(tmp_path / "results.json")
    ours = run.results[-1].entries[1:]
    assert not run.timed
    assert {entry.config.split("-")[0] for entry in ours} >= {"pointer", "tma"}
    assert all(0 < entry.error < 2**-8 and entry.time_us is None for entry in ours)


def leaves(value, place=()):
    if not isinstance(value, (dict, list)):
        yield place, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(item, (*place, key))
