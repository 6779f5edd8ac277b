"""The package as it is installed."""

import shutil

import triton_gemm as tg
from tests.support import ROOT, run_python


def test_the_public_names():
    assert tg.__all__ == [
        "QuantizedTensor", "addmm", "autotune", "baddbmm", "batch_invariant", "bmm", "configs",
        "convert", "disable", "enable", "explain", "fuse", "gated_linear", "grouped_mm", "linear",
        "linear_cross_entropy", "load_quantized", "matmul", "mm", "nn", "quantize", "quantize_",
        "record", "scaled_mm", "summary", "tune",
    ]  # fmt: skip
    assert tg.nn.__all__ == ["Linear"]


def test_the_wheel_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("triton_gemm", "reference_cuda"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    run_python("-m", "pip", "install", *offline, "--no-compile", "--target", site, source)
    shutil.rmtree(source)

    command = [site / "bin" / "triton-gemm", "explain", "4096x6144x4096", "--gpu=h100"]
    explained = run_python(*command, cwd=tmp_path, PYTHONPATH=str(site))
    assert "the shipped table" in explained.stdout
    command[1:] = ["report", ROOT / "bench" / "results" / "h100.json", "--out", "report"]
    run_python(*command, cwd=tmp_path, PYTHONPATH=str(site))
    assert "<svg" in (tmp_path / "report" / "report.html").read_text()
    installed, kernels = (root / "reference_cuda" / "kernels" for root in (site, ROOT))
    assert {file.name for file in installed.iterdir()} >= {file.name for file in kernels.iterdir()}
