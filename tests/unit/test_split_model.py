"""The contract of precision "fp32", through the model of the `planes` kernels."""

import random

import numpy as np
import pytest
import torch

from tests import float32
from tests import split_model as model
from tests.float32 import CLAUSES, assert_accurate_on, bound, operands, steered, worst
from tests.split_model import BF16X6, FP16X3, UNSPLIT
from triton_gemm.report.inputs import KINDS


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """The model's tensors are too small for more to pay."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def multiply(a, b):
    return model.product(a, b)[0]


def sequential(a, b):
    """Stands in for cuBLAS: one running sum of float32 multiply-adds."""
    sums = np.zeros((len(a), b.shape[1]), np.float32)
    for products in (a.T[:, :, None].double() * b[:, None]).cpu().numpy():
        sums = (sums + products).astype(np.float32)
    return torch.from_numpy(sums).to(a.device)


@pytest.mark.parametrize("shape", [(64, 64, 64), (24, 24, 127), (12, 12, 1100), (3, 3, 16384)])
def test_every_kind_is_as_accurate_as_float32(shape):
    assert_accurate_on(KINDS, multiply, sequential, shape)


@pytest.mark.parametrize("clause", CLAUSES)
@pytest.mark.parametrize("shape", [(8, 8, 65), (3, 4, 600)])
def test_the_other_clauses(clause, shape):
    clause(multiply, shape)


def test_a_k_of_a_million():
    float32.assert_long_sums_beat_a_sequential_one(multiply, 2)


@pytest.mark.parametrize("seed", range(40))
def test_the_bound_holds_on_random_blends(seed):
    """Of two kinds, with scales that are opposed along K and others for each line."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    m, n, k = shape = 6, 6, draw.choice([64, 65, 127, 200, 700])
    kinds = [kind for kind in KINDS if kind != "far exponents"]  # scaled again, it overflows
    (a, _), (_, b) = (operands(draw.choice(kinds), shape, seed) for _ in range(2))

    def scales(size, octaves):
        return (octaves * (2 * torch.rand(size, generator=generator) - 1)).exp2().to(a.device)

    opposed = scales(k, draw.choice([0, 1, 2, 3, 10]))
    a, b = a * opposed * scales((m, 1), 20), b / opposed[:, None] * scales(n, 20)
    float32.assert_within(bound(k), multiply(a, b), a, b)


@pytest.mark.parametrize("k", [128, 1024, 16384])
@pytest.mark.parametrize(
    ("kind", "route"),
    [
        *((kind, FP16X3) for kind in ("normal", "uniform", "relu", "all-positive")),
        *((kind, FP16X3) for kind in ("cancellation", "far exponents")),
        *((kind, BF16X6) for kind in ("opposed scales", "heavy tails", "outliers on zeros")),
        *((kind, BF16X6) for kind in ("sparse", "triangular")),
    ],
)
def test_the_route_of_each_kind(kind, route, k):
    side = 16 if k > 1024 else 128
    assert model.route_of(*operands(kind, (side, side, k))) == route


@pytest.mark.parametrize("route", [FP16X3, BF16X6, UNSPLIT])
def test_operands_can_be_steered_to_each_route(route):
    assert model.route_of(*steered(*operands("normal", (8, 8, 100)), [route])) == route


@pytest.mark.parametrize("kind", float32.REPEATED)
def test_sums_are_not_biased(kind):
    """2,000 products then drift by under 2e-5, which is about twice what cuBLAS's do."""
    a, (_, b) = float32.repeated(kind, 1024)[:64], operands("all-positive", (1, 48, 1024))
    assert abs(float32.bias(multiply(a, b), a, b)) < 0.16 * float32.UNIT


def test_short_numbers_stay_exact_though_their_last_terms_are_zeros():
    a, b = ((200 * x).round() / 64 for x in operands("uniform", (32, 32, 1024)))
    a[:, 512:] = 0
    assert model.route_of(a, b) == FP16X3
    float32.assert_same(multiply(a, b).double(), a.double() @ b.double())


def test_the_product_of_two_low_halves_counts():
    a = torch.full((4, 1024), 64.0)
    a[:, 0] = 2049
    assert multiply(a, a.T).unique().tolist() == [8388609]
    assert model.multiply(a, a.T, FP16X3).unique().tolist() == [8388608]


@pytest.mark.parametrize(
    ("a_kind", "b_kind", "route"),
    [
        ("peaked", "positive", UNSPLIT),
        ("sparse", "normal", UNSPLIT),
        ("one-hot", "positive", BF16X6),
        ("peaked", "normal", FP16X3),
        ("large integers", "large integers", BF16X6),
        ("large integers", "normal", FP16X3),
        ("small integers", "small integers", FP16X3),
    ],
)
def test_only_pairs_that_halves_would_spoil_are_refused(a_kind, b_kind, route):
    normal, _ = operands("normal", (32, 1, 1024))
    lines = {
        "normal": normal,
        "positive": normal.abs(),
        "peaked": (1.5 * normal).exp(),
        "sparse": normal * (normal.abs() > 2.5),
        "one-hot": torch.eye(32, 1024, device=normal.device),
        "large integers": (1000 * normal).round(),
        "small integers": (100 * normal).round(),
    }
    assert model.route_of(lines[a_kind], lines[b_kind].T) == route
    assert model.route_of(lines[b_kind], lines[a_kind].T) == route


def built_around_the_samples(large, k=1024):
    """`large` samples are just full, and all else in a lies below what halves can hold."""
    a, b = torch.full((2, k), 0.99 * 2.0**-39), torch.ones(k, 2)
    a[:, 0], b[0] = 1, 0
    a[:, 1 : 1 + large], b[1 : 1 + large] = 1 / 63, 1 / 63
    signs = 1 - torch.arange(k) % 2 * 2  # lines of one sign would be refused for being peaked
    return a * signs, b * signs[:, None]


def test_the_bound_holds_on_the_least_that_the_guard_accepts():
    assert model.route_of(*built_around_the_samples(3)) == BF16X6
    a, b = built_around_the_samples(4)
    assert model.route_of(a, b) == FP16X3
    assert float32.FLOOR < worst(multiply(a, b), a, b) <= bound(len(b))


@pytest.mark.parametrize("kind", ["opposed scales", "outliers on zeros"])
def test_halves_would_break_the_bound_where_the_guard_refuses_them(kind):
    a, b = operands(kind, (8, 8, 64))
    assert worst(multiply(a, b), a, b) <= bound(64) < worst(model.multiply(a, b, FP16X3), a, b)


@pytest.mark.parametrize("route", [FP16X3, BF16X6])
def test_neither_split_would_always_select_exactly(route):
    with pytest.raises(AssertionError, match="not equal"):
        float32.selections_are_exact(lambda a, b: model.multiply(a, b, route), (8, 8, 64))
