"""From recording a program to a first call that builds nothing."""

import tempfile

import pytest
import torch

import triton_gemm as tg
from tests import examples
from tests.support import run_python
from triton_gemm.tuning.store import Records, user_store
from triton_gemm.workloads.shapes import read_shapes

# Small and unaligned, so that each search compiles few and cheap binaries.
PROGRAM = """
import torch, triton_gemm as tg
x = torch.ones(2, 8, 33, dtype=torch.float16, device="cuda")[..., 1:]
weights = [torch.ones(n, 32, dtype=torch.float16, device="cuda") for n in (16, 32, 48)]
for count, weight in zip((100, 10, 1), weights):
    for _ in range(count):
        assert (tg.matmul(x, weight.T) == 32).all()
sources = [tg.explain(tg.matmul, x, weight.T).source for weight in weights]
"""


def test_the_backward_thread_and_out_dtype_are_recorded(tmp_path):
    layer = torch.nn.Linear(64, 32, device="cuda")
    x = torch.randn(2, 8, 64, device="cuda", requires_grad=True)
    with tg.record(tmp_path / "shapes.csv"):
        with torch.autocast("cuda", torch.bfloat16):
            y = layer(x)
        y.backward(torch.ones_like(y))
        torch.mm(y[0].detach(), y[1].detach().T, out_dtype=torch.float32)
    assert {str(case): case.count for case in read_shapes(tmp_path / "shapes.csv")} == {
        "16x32x64 bf16 nt mm": 1,
        "16x64x32 bf16 nn mm": 1,
        "32x64x16 bf16 tn mm": 1,
        "8x8x32 bf16->fp32 nt mm": 1,
    }


@pytest.mark.own_process
def test_from_a_recording_to_a_first_call_that_builds_nothing(
    cli, store_path, tmp_path, monkeypatch
):
    shapes, shipped, cache = (tmp_path / name for name in ("shapes.csv", "shipped.jsonl", "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # so that no other test holds the lock
    with tg.record(shapes):
        exec(PROGRAM, {})

    printed = cli("tune", "--shapes", shapes, "2000000x2000000x8", "--budget=2")
    assert "1 tuned, 0 already tuned, 1 skipped, 0 failed, 2 left for lack of time" in printed
    assert [record.key.n for record in user_store().records().all] == [16]

    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    ranks = run_python(
        *launcher, "--nproc-per-node=2", "-m", "triton_gemm", "tune", "--shapes", shapes
    )
    assert "rank 1 of 2: 1 tuned" in ranks.stdout
    assert "all ranks: 2 tuned, 1 already tuned" in ranks.stdout

    cli("store", "merge", store_path, "--into", shipped)
    assert "0 records removed" in cli("store", "prune", shipped)
    assert "3 records in" in cli("store", "list", shipped)
    assert Records.read(shipped).all == user_store().records().all

    monkeypatch.setenv("TRITON_GEMM_STORE", str(shipped))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    command = "-m", "triton_gemm", "precompile", "--shapes", shapes, "--only-listed"
    assert "3 ready" in run_python(*command).stdout
    built = set(cache.rglob("*"))
    assert any(path.suffix == ".cubin" for path in built)
    run_python("-c", f"{PROGRAM}assert sources == ['store'] * 3")
    assert set(cache.rglob("*")) == built


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("enable", "interface", "quantised", "workflow")),
    ],
)
@pytest.mark.usefixtures("may_enable")
def test_the_python_examples_run_at_full_size(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples.run_page(page, ["python"])
