"""The parts of a run that only a GPU can measure."""

import pytest
import torch

from tests.support import assert_right, run_python
from triton_gemm.core.device import current_gpu
from triton_gemm.report.contenders import search_cublaslt
from triton_gemm.report.results import BASELINE, INDUCTOR, Run
from triton_gemm.tuning.workbench import random_calls
from triton_gemm.workloads.case import LAYOUTS, Case

WHERE = torch.device("cuda")


@pytest.mark.own_process
def test_a_run_has_plausible_ceilings_and_races_inductor(tmp_path):
    run_python("-m", "triton_gemm", "bench", "64x256x256", "--inductor", "--out", tmp_path)
    run, gpu = Run.load(tmp_path / "results.json"), current_gpu()
    peak_tflops = gpu.flops_per_clock("bf16") * gpu.sm_count * gpu.clock_mhz / 1e6
    # Other tests may share the GPU, which lowers both.
    assert 0.25 < run.ceilings.gb_per_s / gpu.memory_gb_per_s < 1.05
    assert 0.25 < run.ceilings.tflops["bf16"] / peak_tflops < 1.2
    (result,) = run.results
    assert not result.left_out
    torchs, inductors = result.timed(BASELINE), result.timed(INDUCTOR)
    assert inductors.right
    assert 0 < inductors.error < 2**-8  # it ran, and rounded to bf16
    assert inductors.ratio == pytest.approx(torchs.time_us / inductors.time_us, rel=0.05)
    assert inductors.tflops == pytest.approx(2 * 64 * 256 * 256 / inductors.time_us / 1e6, rel=0.02)
    for words in ("bf16: roofline", "Against Inductor"):
        assert words in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "fields",
    [
        *({"dtype": dtype} for dtype in ("bf16", "fp32", "tf32", "fp64", "complex64")),
        {"dtype": "fp16", "out_dtype": "fp32", "batch": "3"},
        {"strides": "out=1x80+1"},
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", ["72x136x264", "1x33x67"])
def test_cublaslt_has_an_algorithm_that_is_right(shape, fields, layout):
    calls = random_calls(Case.parse_shape(shape, layout=layout, **fields).call(), 2, WHERE)
    rival, (a, b, out) = search_cublaslt(calls, current_gpu()), calls[1].all_tensors
    rival.call(1)
    assert_right(out, a, b, tf32=fields.get("dtype") == "tf32")
