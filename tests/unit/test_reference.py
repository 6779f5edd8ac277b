"""The error rule passes what is right and fails what is subtly wrong."""

import math

import pytest
import torch

from tests.support import FLOATS
from triton_gemm.core import reference
from triton_gemm.core.call import Call


def operands(dtype, k=512):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator).to(dtype) for s in ((2, 24, k), (k, 40))]


def verdict(a, b, result, **options):
    return reference.judge(Call((a, b)), [result], **options)[0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_one_rounding_passes_and_one_lost_term_fails(dtype):
    a, b = operands(dtype)
    assert verdict(a, b, (a.double() @ b.double()).to(dtype)).right
    assert not verdict(a, b, (a[..., 1:].double() @ b[1:].double()).to(dtype)).right


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1000.0])
def test_one_bad_element_fails_whatever_torch_gave(bad):
    a, b = operands(torch.float32)
    result = a @ b
    result[1, -1, -1] = bad
    assert not verdict(a, b, result).right
    assert not verdict(a, b, result, torch_result=result).right


def test_16_bit_partial_sums_fail():
    a, b = operands(torch.bfloat16)
    sums = sum(x @ y for x, y in zip(a.split(16, -1), b.split(16), strict=True))
    assert not verdict(a, b, sums).right


def test_tf32_passes_only_as_tf32():
    a, b = operands(torch.float32)
    result = a.half().float() @ b.half().float()  # the same ten fraction bits
    assert verdict(a, b, result, tf32=True).right
    assert not verdict(a, b, result).right
    assert not verdict(a, b, a.bfloat16().float() @ b.bfloat16().float(), tf32=True).right


def test_pieces_give_the_same_verdict(monkeypatch):
    a, b = operands(torch.float16, k=100)
    result = (a.double() @ b.double()).half()
    whole = verdict(a, b, result)
    monkeypatch.setattr(reference, "_PIECE_ELEMENTS", 64)
    monkeypatch.setattr(reference, "_PIECE_DEPTH", 16)
    assert verdict(a, b, result) == (True, *map(pytest.approx, whole[1:]))
    result[1, 23, 39] += 1
    assert not verdict(a, b, result).right


@pytest.mark.parametrize(
    ("result", "worst"),
    [
        ([0, 1, 0], 0),
        ([0.5, 1.125, 0], 0.25),
        ([0, 1, 1e-30], math.inf),
        ([math.nan, 9, 0], math.nan),
        ([9, 1, math.nan], math.nan),
    ],
)
def test_the_worst_element_is_measured_against_its_own_terms(result, worst, monkeypatch):
    monkeypatch.setattr(reference, "_PIECE_ELEMENTS", 2)
    a, b = torch.ones(1, 2), torch.tensor([[1.0, 1, 0], [-1, 0, 0]])
    found = verdict(a, b, torch.tensor([result], dtype=torch.float32)).worst
    assert found == pytest.approx(worst, nan_ok=True)
