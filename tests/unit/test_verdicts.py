"""Which products `tg.enable()` takes, on preset GPUs."""

from dataclasses import replace

import pytest
import torch

from bench import fit_baseline
from tests.support import H100, problem
from triton_gemm import runtime
from triton_gemm.core.call import Call
from triton_gemm.core.device import PRESETS
from triton_gemm.core.lowering import lower
from triton_gemm.core.operand import TensorSpec
from triton_gemm.tuning import baseline_formula, selection, verdicts
from triton_gemm.tuning.store import Record, Records

A100 = PRESETS["a100"]
H200 = replace(H100, name="NVIDIA H200", memory_gb_per_s=4800)


@pytest.fixture(autouse=True)
def _fast_launcher(monkeypatch):
    monkeypatch.setattr(runtime, "launcher_name", lambda: "direct")


def why_left(lowered, device=H100, *records):
    return verdicts.verdict(lowered, device, Records(records)).why_left


def tuned(lowered, device, ratio):
    config = next(selection.choices(lowered, device, Records())).config
    return Record.measured(lowered, device, config, 100.0, torch_us=ratio and 100.0 * ratio)


@pytest.mark.parametrize("device", [H100, H200], ids=["measured", "not measured"])
@pytest.mark.parametrize(("shape", "dtype"), [("3000x5003x768", "bf16"), ("3000x3072x768", "fp32")])
def test_sure_wins_are_taken_on_any_hopper(shape, dtype, device):
    assert not why_left(problem(shape, dtype=dtype), device)


@pytest.mark.parametrize("device", [H200, A100, PRESETS["b200"]], ids=lambda device: device.name)
@pytest.mark.parametrize("shape", ["1x4096x4096", "700x2048x2048", "8192x8192x8192"])
def test_a_gpu_that_was_not_measured_keeps_its_aligned_products(shape, device):
    assert why_left(problem(shape), device) == verdicts.UNMEASURED


def test_float32_is_no_sure_win_without_the_split():
    assert why_left(problem("3000x3072x768", dtype="fp32"), A100) == verdicts.UNMEASURED


@pytest.mark.parametrize("device", [H100, A100], ids=["h100", "a100"])
@pytest.mark.parametrize("shape", ["3000x5003x768", "700x2048x2048", "3x3x3"])
@pytest.mark.parametrize(("ratio", "expected"), [(1.04, ""), (0.98, verdicts.TUNED_SLOWER)])
def test_tuning_overrules_the_model(shape, device, ratio, expected):
    lowered = problem(shape)
    assert why_left(lowered, device, tuned(lowered, device, ratio)) == expected


@pytest.mark.parametrize(
    ("ratio", "expected"), [(1.3, ""), (1.04, verdicts.UNMEASURED), (0.7, verdicts.TUNED_SLOWER)]
)
def test_only_a_clear_result_carries_over_to_another_m(ratio, expected):
    record = tuned(problem("4096x4096x4096"), A100, ratio)
    assert why_left(problem("4090x4096x4096"), A100, record) == expected


def test_a_record_without_torchs_time_decides_nothing():
    lowered = problem("700x2048x2048")
    assert why_left(lowered, A100, tuned(lowered, A100, None)) == verdicts.UNMEASURED


def test_small_batches_and_cuda_cores_are_left():
    assert not why_left(problem("16x16x16"))
    assert why_left(problem("100x100x64", batch="12")) == verdicts.TOO_SMALL
    assert why_left(problem("3000x3072x768", dtype="ieee")) == verdicts.CUDA_CORES


def test_an_outer_product_is_left_unless_tuning_found_a_gain():
    lowered = problem("32x963x1", dtype="fp32", layout="tn")
    assert why_left(lowered) == verdicts.OUTER_PRODUCT
    assert not why_left(lowered, H100, tuned(lowered, H100, 1.5))


@pytest.mark.parametrize(
    ("shape", "layout"),
    [("963x16x2048", "nt"), ("963x2048x16", "nn"), ("16x2048x963", "tn"), ("2048x16x963", "tn")],
)
def test_an_adapters_short_products_are_left(shape, layout):
    assert why_left(problem(shape, layout=layout)) == verdicts.ADAPTER


@pytest.mark.parametrize("shape", ["16x2048x2048", "2048x1x2048", "32768x16x4096"])
def test_decoding_and_an_adapters_long_products_are_judged_by_the_model(shape):
    assert why_left(problem(shape)) in ("", verdicts.NO_GAIN)


def test_all_is_left_under_a_triton_that_the_fast_launcher_does_not_know(monkeypatch):
    monkeypatch.setattr(runtime, "launcher_name", lambda: "public")
    assert why_left(problem("3000x5003x768")) == verdicts.SLOW_LAUNCHER


def test_few_held_out_products_are_taken_and_then_lose():
    score = fit_baseline.score()
    assert len(score.taken) > len(score.ratios) / 3 > 300
    assert sum(ratio < fit_baseline.LOSS for ratio in score.taken) <= 0.015 * len(score.taken)
    assert min(score.taken) > 0.9


def test_the_shipped_table_decides_its_own_shapes():
    assert not why_left(problem("16384x3072x768"))
    assert why_left(problem("2048x2048x2048", dtype="fp64", layout="nn")) == verdicts.TUNED_SLOWER


@pytest.mark.parametrize("copies", [True, False])
def test_an_addend_is_taken_where_torch_would_first_copy_it(copies, monkeypatch):
    monkeypatch.setattr(baseline_formula, "_COPIES_EVERY_ADDEND", copies)
    a, b = (TensorSpec.contiguous((2048, n), torch.bfloat16) for n in (2048, 8192))
    lowered = lower(Call.fused(a, b, b, beta=2.0)._replace(out=b))
    assert why_left(lowered) == ("" if copies else verdicts.NO_GAIN)
    assert verdicts.verdict(lowered, H100, Records(), in_place=True).why_left == verdicts.NO_GAIN
