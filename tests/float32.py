"""The contract of precision "fp32" (docs/precision.md), as checks of any `multiply(a, b)`."""

import math

import numpy as np
import torch

from tests.split_model import BF16X6, FP16X3, UNSPLIT
from tests.support import DEVICE
from triton_gemm.core import reference
from triton_gemm.core.call import Call
from triton_gemm.report import inputs

UNIT = 2.0**-24
FLOOR = 2.0**-21  # an error that is allowed however well cuBLAS does
LARGEST = torch.finfo(torch.float32).max
OUTLIERS = {FP16X3: 0, BF16X6: 2.0**27, UNSPLIT: 2.0**120}


def operands(kind, shape, seed=0):
    return inputs.operands(kind, *shape, device=DEVICE, seed=seed)


def steered(a, b, routes):
    """Copies whose bands of 128 rows take `routes` in turn, by outliers that meet zeros."""
    a, b = a.clone(), b.clone()
    b[..., -1, :] = 0
    for band, rows in enumerate(a.split(128, -2)):
        rows[..., -1] = OUTLIERS[routes[band % len(routes)]]
    return a, b


def worst(result, a, b):
    return reference.judge(Call((a, b)), [result])[0].worst


def bound(k):
    """For every input."""
    return (k + 16) * UNIT


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def assert_within(share, result, a, b, roundings=1):
    """Of |A||B|, but for the result's own underflow. What is not finite must match."""
    exact, magnitude = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    finite = exact.float().isfinite()
    assert_same(result[~finite], exact.float()[~finite])
    assert ((result - exact).abs() <= share * magnitude + roundings * 2.0**-149)[finite].all()


def assert_accurate_on(kinds, multiply, rival, shape):
    """`rival` is cuBLAS or its stand-in. Every miss is reported, in units of 2^-24."""
    misses = {}
    for kind in kinds:
        a, b = operands(kind, shape)
        ours, theirs = (
            x.worst for x in reference.judge(Call((a, b)), [multiply(a, b), rival(a, b)])
        )
        assert theirs <= bound(shape[2]), "the rival is not float32"
        if not ours <= min(bound(shape[2]), max(2 * theirs, FLOOR)):
            misses[kind] = f"{ours / UNIT:.1f} against {theirs / UNIT:.1f}"
    assert not misses


def assert_long_sums_beat_a_sequential_one(multiply, side):
    a, b = operands("all-positive", (side, side, 10**6))
    columns = b.T.contiguous().cpu().numpy()
    sums = np.array([np.cumsum(row * columns, 1)[:, -1] for row in a.cpu().numpy()])
    ours = worst(multiply(a, b), a, b)
    assert ours <= worst(torch.from_numpy(sums).to(DEVICE), a, b)
    assert ours <= FLOOR  # K adds no error


def _draw(low, high, shape, seed=0):
    """Both ends included."""
    generator = torch.Generator(DEVICE).manual_seed(seed)
    return torch.randint(low, high + 1, shape, generator=generator, device=DEVICE)


def _any_bits(shape, exponents):
    """Random signs and fractions, with stored exponents in the given range."""
    bits = _draw(*exponents, shape) << 23 | _draw(0, 2**23 - 1, shape, seed=1)
    return bits.int().view(torch.float32) * (2 * _draw(0, 1, shape, seed=2) - 1)


def selections_are_exact(multiply, shape):
    m, n, k = shape

    def selections(count):
        """Rows of an identity, a permutation and a one-hot matrix."""
        in_order = torch.arange(count, device=DEVICE) % k
        for picks in (in_order, _draw(0, 2**30, (k,)).argsort()[in_order], _draw(0, 9, (count,))):
            yield picks, torch.nn.functional.one_hot(picks, k).float()

    for exponents in ((126, 127), (70, 180), (0, 1), (253, 254), (0, 254)):
        a, b = _any_bits((m, k), exponents), _any_bits((k, n), exponents)
        for picks, ones in selections(m):
            assert_same(multiply(ones, b), b[picks])
        for picks, ones in selections(n):
            assert_same(multiply(a, ones.T.contiguous()), a[:, picks])


def small_integers_are_exact(multiply, shape):
    """Up to 2048, with |A||B| under 2^24."""
    m, n, k = shape
    most = (2**24 - 1) // k
    large, middling = min(2048, most), math.isqrt(most)
    for a_top, b_top in ((large, most // large), (most // large, large), (middling, middling)):
        for signed in (True, False):
            a, b = (
                _draw(-top if signed else top - top // 8, top, size, seed).float()
                for seed, (top, size) in enumerate(((a_top, (m, k)), (b_top, (k, n))))
            )
            for route in (FP16X3, BF16X6):
                x, y = steered(a, b, [route])
                assert_same(multiply(x, y).double(), x.double() @ y.double())


def integers_of_any_size_are_exact(multiply, shape):
    """Dense ones with a few that are too long for one half, or for two."""
    m, n, k = shape
    long_pairs = [(2049, 2049), (4095, 2051), (2**23 + 1, 1), (2**22 - 1, 3), (2**17 + 1, 127)]
    for a_top, b_top in (*long_pairs, *(pair[::-1] for pair in long_pairs)):
        for signed in (True, False):
            room = (2**24 - 1 - a_top * b_top) // k
            a_rest = min(max(1, a_top // 32), room)
            b_rest = min(max(1, b_top // 32), room // a_rest)
            a = _draw(-a_rest if signed else a_rest, a_rest, (m, k)).float()
            b = _draw(-b_rest if signed else b_rest, b_rest, (k, n), seed=1).float()
            for place in (0, k - 1):  # the guard samples the first, and perhaps not the last
                x, y = a.clone(), b.clone()
                x[:, place], y[place] = a_top, b_top
                assert (x.double().abs() @ y.double().abs()).max() < 2**24
                assert_same(multiply(x, y).double(), x.double() @ y.double())


def repeated(kind, side, seed=0):
    """A matrix whose powers neither grow nor shrink."""
    generator = torch.Generator(DEVICE).manual_seed(seed)
    normal = torch.randn(side, side, generator=generator, device=DEVICE)
    uniform = torch.rand(side, side, generator=generator, device=DEVICE)
    if kind in _ROTATED:
        size = _ROTATED[kind] or side
        blocks = normal.flatten()[: side * size].view(-1, size, size).double().cpu()
        return torch.block_diag(*torch.linalg.qr(blocks)[0]).float().to(DEVICE)
    identity, index = torch.eye(side, device=DEVICE), torch.arange(side, device=DEVICE)
    weights = {
        "softmax": normal.exp(),
        "peaked softmax": (2 * normal).exp(),
        "uniform": uniform,
        "sparse": uniform * (normal > 1.9) + identity / 10,
        "lazy": uniform + identity * side / 2,
        "banded": uniform * ((index[:, None] - index).abs() < 200),
    }[kind]
    return weights / weights.sum(1, keepdim=True)


_ROTATED = {"orthogonal": None, **{f"rotations of {side}": side for side in (2, 8, 64, 128, 256)}}
REPEATED = [*_ROTATED, "softmax", "peaked softmax", "uniform", "sparse", "lazy", "banded"]


def bias(result, a, b):
    """The share by which the results are too large, on average."""
    exact = a.double() @ b.double()
    return (((result - exact) * exact).sum() / exact.square().sum()).item()


def infinities_and_nans_stay_in_place(multiply, shape):
    k = shape[2]
    for value in (math.inf, -math.inf, math.nan):
        for side in range(2):
            a, b = operands("relu", shape)  # half of what the value meets is zero
            a[-1], b[:, -1] = 0, 0
            (a, b.T)[side][0, k - 1] = value
            assert_within(bound(k), multiply(a, b), a, b)
    a, b = operands("normal", shape)
    a[0, 0], a[0, k // 2], b[0, 0] = math.inf, -math.inf, math.inf
    assert_within(bound(k), multiply(a, b), a, b)


def infinities_meet_tiny_elements_and_each_other(multiply, shape):
    """On each route. A part that underflowed, or a low part of the other sign, would give NaN."""
    for route in (FP16X3, BF16X6, UNSPLIT):
        a, b = steered(*operands("all-positive", shape), [route])
        a, b = a - 0.1, b - 0.1 * (b != 0)
        a[0, 1], b[1, 0], b[2, -1], a[-1, 2] = math.inf, 1e-20, -math.inf, -1e-20
        a[0, 2], b[1, -1], a[0, 3] = 1, -math.inf, -LARGEST
        result = multiply(a, b)
        assert result[0].isinf().any()
        assert_within(bound(shape[2]), result, a, b)


def only_sums_that_are_too_large_overflow(multiply, shape):
    for route in (FP16X3, UNSPLIT):
        a, b = operands("all-positive", shape)
        a[0] *= 2.0**80
        b[:, 0] *= -(2.0**80)
        a, b = steered(a, b, [route])
        result = multiply(a, b)
        assert result[0, 0] == -math.inf
        assert_within(bound(shape[2]), result, a, b)


def the_ends_of_the_range_lose_nothing(multiply, shape, roundings=1):
    """The floor holds, as it does near 1. A subnormal result is rounded after each run of K."""
    ends = (LARGEST, 2.0**-127), (2.0**-132, 2.0**120), (2.0**-126, 2.0**60), (2.0**-70, 2.0**-70)
    for scales in (*ends, *(pair[::-1] for pair in ends[:3])):
        a, b = operands("uniform", shape)
        b[0, 0] = -1
        for rest in (1, 2.0**-12):  # the guard refuses the second
            x, y = a * rest, b.clone()
            x[:, -1], y[-1] = 1, 0
            x, y = ((z.double() * scale).float() for z, scale in zip((x, y), scales, strict=True))
            assert_within(FLOOR, multiply(x, y), x, y, roundings)


CLAUSES = [
    selections_are_exact,
    small_integers_are_exact,
    integers_of_any_size_are_exact,
    infinities_and_nans_stay_in_place,
    infinities_meet_tiny_elements_and_each_other,
    only_sums_that_are_too_large_overflow,
    the_ends_of_the_range_lose_nothing,
]
