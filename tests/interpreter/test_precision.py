"""float32 is TF32 only on request, and then it rounds."""

import math

import pytest
import torch

import triton_gemm as tg
from tests.support import DEVICE, assert_right, forced, normal
from triton_gemm import runtime


def times_identity(value, **options):
    a = torch.full((32, 32), value, device=DEVICE)
    identity = torch.eye(32, device=DEVICE)
    left, right = tg.mm(a, identity, **options), tg.mm(identity, a, **options)
    assert torch.equal(left, right)
    return left.unique().item()


def test_the_default_follows_torch_at_every_call(matmul_settings):
    assert times_identity(2049.0) == 2049
    matmul_settings.fp32_precision = "tf32"
    assert times_identity(2049.0) == 2048
    matmul_settings.fp32_precision = "ieee"
    assert times_identity(2049.0) == 2049


def test_nvidias_override_forbids_tf32(matmul_settings, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    matmul_settings.fp32_precision = "tf32"
    assert times_identity(2049.0) == times_identity(2049.0, precision="tf32") == 2049


def test_the_older_flag_is_followed_too(matmul_settings):
    try:
        matmul_settings.allow_tf32 = True
        assert times_identity(2049.0) == 2048
    finally:
        matmul_settings.allow_tf32 = False
    assert times_identity(2049.0) == 2049


@pytest.mark.parametrize("precision", ["fp32", "ieee"])
def test_the_argument_overrides_torch(matmul_settings, precision):
    matmul_settings.fp32_precision = "tf32"
    assert times_identity(2049.0, precision=precision) == 2049


@pytest.mark.parametrize("sign", [1, -1])
def test_tf32_rounds_to_nearest(sign):
    assert times_identity(sign * (1 + 3 * 2**-12), precision="tf32") == sign * (1 + 2**-10)
    assert times_identity(sign * (1 + 2**-12), precision="tf32") == sign


each_rounder = pytest.mark.parametrize("family", ["pointer", "vector"])


@each_rounder
def test_tf32_rounds_ties_to_even_and_past_the_largest_to_infinity(family):
    values = [1 + 2**-11, 1 + 3 * 2**-11, -1 - 2**-11 - 2**-23, torch.finfo(torch.float32).max]
    a, one = torch.tensor(values, device=DEVICE)[:, None], torch.ones(1, 1, device=DEVICE)
    for operands in ((a, one), (one, a.T)):
        rounded = forced(family, *operands, precision="tf32").flatten().tolist()
        assert rounded == [1, 1 + 2**-9, -1 - 2**-10, math.inf]


@each_rounder
def test_tf32_keeps_every_nan_and_infinity(family):
    bits = torch.tensor([0x7FFFFFFF, 0x7F800001, -1, 0x7F800000], dtype=torch.int32, device=DEVICE)
    a, one = bits.view(torch.float32)[:, None], torch.ones(1, 1, device=DEVICE)
    *should_be_nan, infinity = forced(family, a, one, precision="tf32").flatten().tolist()
    assert all(map(math.isnan, should_be_nan))
    assert infinity == math.inf


def test_tf32_meets_its_error_rule():
    a, b = normal(40, 100, dtype=torch.float32), normal(100, 24, dtype=torch.float32)
    assert_right(tg.mm(a, b, precision="tf32"), a, b, tf32=True)


@pytest.mark.parametrize("family", ["pointer", "pointer split", "vector"])
def test_fp32_rounds_once_where_float64_is_fast(family):
    a = torch.full((1, 2049), 2.0**-25, device=DEVICE)
    a[0, 0], b = 1, torch.ones(3, 2049, device=DEVICE).T
    if runtime.device_for(a.device).capability not in (80, 90):
        pytest.skip("float64 is slow here")
    assert forced(family, a, b, precision="fp32").unique().item() == 1 + 2**-14


def test_precision_leaves_other_dtypes_alone():
    a, b = normal(20, 30, dtype=torch.float64), normal(30, 20, dtype=torch.float64)
    assert_right(tg.mm(a, b, precision="tf32"), a, b)
