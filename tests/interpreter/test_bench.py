"""The benchmark marks wrong contenders, and gives them no speed."""

import math

import pytest
import torch

from tests.support import DEVICE, problem
from triton_gemm import kernels, runtime
from triton_gemm.report import text
from triton_gemm.report.contenders import Contender
from triton_gemm.report.measure import measure
from triton_gemm.report.results import BASELINE, OURS
from triton_gemm.tuning import cost_model, workbench
from triton_gemm.workloads.case import Case


def benchmark(shape, multiply=None, **fields):
    def line_up(case, operands, device, **_):
        return [
            Contender(name, lambda turn, product=product: product(*operands[0].all_tensors))
            for name, product in {BASELINE: torch_mm, OURS: multiply}.items()
        ]

    where = torch.empty(0, device=DEVICE).device
    options = {"line_up": line_up} if multiply else {}
    return measure(Case.parse_shape(shape, **fields), runtime.device_for(where), where, **options)


def torch_mm(a, b, out):
    return torch.mm(a, b, out=out)


@pytest.mark.parametrize(
    "multiply",
    [
        lambda a, b, out: out.fill_(math.nan),
        lambda a, b, out: None,
        lambda a, b, out: out.zero_(),
        lambda a, b, out: torch.mm(a, b, out=out)[-1, -1].add_(1),
    ],
    ids=["writes NaN", "writes nothing", "writes zeros", "one element off"],
)
def test_a_wrong_contender_has_no_speed(multiply):
    result = benchmark("64x64x64", multiply)
    baseline, ours = result.entries
    assert baseline.right
    assert result.wrong
    assert (ours.time_us, ours.ratio, ours.tflops) == (None, None, None)
    assert "WRONG" in text.rows(result, timed=DEVICE == "cuda")


@pytest.mark.parametrize("dtype", ["bf16", "tf32"])
def test_our_kernels_are_right_and_timed_only_on_a_gpu(dtype, matmul_settings):
    before = matmul_settings.fp32_precision
    result = benchmark("48x40x32", dtype=dtype, layout="tn", batch="2")
    assert matmul_settings.fp32_precision == before
    assert len(result.entries) > 1
    assert all(entry.right for entry in result.entries)
    assert all((entry.time_us is not None) == (DEVICE == "cuda") for entry in result.entries)


QUANTISED = {
    "block": {"op": "scaled+block+bias", "dtype": "e4m3"},
    "row": {"op": "scaled+row+fast", "dtype": "e5m2*e4m3"},
    "scaled int8": {"op": "scaled+tensor", "dtype": "int8", "out_dtype": "fp32"},
    "int8": {"dtype": "int8"},
    "grouped": {"op": "grouped", "batch": "3"},
    "gradient": {"op": "grouped+k", "batch": "3", "layout": "tn"},
}


@pytest.mark.parametrize("fields", QUANTISED.values(), ids=QUANTISED)
def test_quantised_and_grouped_products_are_benchmarked(fields):
    result = benchmark("48x128x512", **fields)
    assert len(result.entries) > 1
    assert all(entry.right for entry in result.entries)


@pytest.mark.parametrize("shape", ["48x144x160", "48x144x256"])
def test_ours_is_right_on_few_blocks_of_scales_where_torch_may_not_be(shape):
    entries = {entry.name: entry for entry in benchmark(shape, **QUANTISED["block"]).entries}
    assert entries[OURS].right


@pytest.mark.parametrize("fields", QUANTISED.values(), ids=QUANTISED)
def test_the_tuner_tells_their_right_results_from_wrong_ones(fields, monkeypatch):
    monkeypatch.setattr(workbench, "_CHECKED_LINES", 20)
    lowered, where = problem("48x144x160", **fields), torch.empty(0, device=DEVICE).device
    device = runtime.device_for(where)
    launches = kernels.launches(lowered, device, cost_model.rank(lowered, device)[0])
    bench = workbench.Workbench(lowered, device, where)
    run = runtime.prepare(launches, device, where, bench.names)

    def one_off(tensors, out, scalars):
        run(tensors, out, scalars)
        out[..., -1, -1] += 1 + (out.is_floating_point() and out.abs().max())

    verdicts = bench.judge([bench.try_out(each) for each in (run, one_off, lambda *_: None)])
    assert [verdict.right for verdict in verdicts] == [True, False, False]
