"""The CUDA ladder's errors, and what the benchmark does without its tools."""

import shutil

import pytest
import torch

import reference_cuda
from reference_cuda import library
from triton_gemm import runtime
from triton_gemm.cli import main
from triton_gemm.report import counters

A, B = torch.ones(4, 4), torch.ones(4, 6)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("fastest", A, B), ValueError, "no rung 'fastest'; choose from naive, coalesced"),
        (("naive", A.half(), B), TypeError, "a is torch.float16"),
        (("naive", A, B.tolist()), TypeError, "b must be a tensor"),
        (("naive", A.T, B), ValueError, r"a has shape \(4, 4\) and strides \(1, 4\)"),
        (("naive", A[0], B), ValueError, "a must be a matrix"),
        (("naive", A.to_sparse(), B), ValueError, "not sparse"),
        (("naive", B, A), ValueError, r"a is \(4, 6\), b is \(4, 4\)"),
        (("naive", A, B, A.clone()), ValueError, r"c is \(4, 4\)"),
        (("naive", A, B, B), ValueError, "c shares memory"),
        (("naive", A, B, None, 1, 0.5), ValueError, "beta is 0.5"),
        (("naive", A.clone().requires_grad_(), B), NotImplementedError, "a requires grad"),
        (("naive", A, B), ValueError, "on one GPU, but a is on cpu"),
    ],
)
def test_bad_input_names_the_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        reference_cuda.sgemm(*arguments)


def test_missing_tools_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(RuntimeError, match="needs the CUDA toolkit"):
        library.build(library.LADDER, 90)
    with pytest.raises(RuntimeError, match="need Nsight Compute"):
        counters.profile(["-c", "pass"])


@pytest.mark.usefixtures("ladder")
def test_a_cache_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "file"))
    with pytest.raises(RuntimeError, match=f"cannot use {tmp_path}"):
        library.entry_point.__wrapped__("naive", 90)


@pytest.mark.skipif(not runtime.INTERPRETING, reason="is about machines with no GPU")
def test_bench_goes_on_without_the_ladder_and_says_why(tmp_path, capsys):
    assert (
        main(["bench", "8x8x8", "--dtype=fp32", "--cuda", "--counters", f"--out={tmp_path}"]) == 0
    )
    printed = capsys.readouterr().out
    assert "The CUDA ladder is left out: it needs a GPU" in printed
    assert "Counters are left out: they need a GPU" in printed
    assert "1 right, 0 wrong" in printed


def test_each_call_gets_the_counters_of_its_longest_kernel():
    header = '==PROF== Connected\n"ID","Kernel Name","Metric Name","Metric Value"\n'
    rows = [
        (0, "at::spin_kernel(long)", "gpu__time_duration.sum", "9,000,000"),
        (0, "at::spin_kernel(long)", "registers", "8"),
        (1, "memset", "gpu__time_duration.sum", "900"),
        (2, "gemm<1, 2>", "gpu__time_duration.sum", "1,200"),
        (2, "gemm<1, 2>", "registers", "n/a"),
        (3, "at::spin_kernel(long)", "gpu__time_duration.sum", "1"),
        (4, "rung", "gpu__time_duration.sum", "7"),
    ]
    report = header + "\n".join(",".join(f'"{cell}"' for cell in row) for row in rows)
    found = counters.longest_kernels(report)
    assert found == [{"gpu__time_duration.sum": 1200}, {"gpu__time_duration.sum": 7}]
