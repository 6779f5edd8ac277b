"""The benchmark marks wrong contenders, and gives them no speed."""

import math

import pytest
import torch

from tests.support import DEVICE
from triton_gemm import runtime
from triton_gemm.report import text
from triton_gemm.report.case import Case
from triton_gemm.report.contenders import Contender
from triton_gemm.report.measure import measure
from triton_gemm.report.results import BASELINE, OURS


def race(shape, multiply=None, **fields):
    def line_up(case, operands, device, **_):
        return [
            Contender(name, lambda turn, product=product: product(*operands[0]))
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
    result = race("64x64x64", multiply)
    baseline, ours = result.entries
    assert baseline.right
    assert result.wrong
    assert (ours.time_us, ours.ratio, ours.tflops) == (None, None, None)
    assert "WRONG" in text.rows(result, timed=DEVICE == "cuda")


@pytest.mark.parametrize("dtype", ["bf16", "tf32"])
def test_our_kernels_are_right_and_timed_only_on_a_gpu(dtype, matmul_settings):
    before = matmul_settings.fp32_precision
    result = race("48x40x32", dtype=dtype, layout="tn", batch="2")
    assert matmul_settings.fp32_precision == before
    assert len(result.entries) > 1
    assert all(entry.right for entry in result.entries)
    assert all((entry.time_us is not None) == (DEVICE == "cuda") for entry in result.entries)
