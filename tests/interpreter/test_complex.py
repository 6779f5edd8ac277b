"""complex64, as a real product of twice the N and K."""

import itertools
import math

import pytest
import torch

import triton_gemm as tg
from tests.support import DEVICE, among_nans, config_of, integers, nans, normal
from triton_gemm.core import reference
from triton_gemm.core.call import Call
from triton_gemm.workloads import shapes

pytestmark = pytest.mark.usefixtures("no_fallback")


def gaussian(*shape, seed=0):
    """Gaussian integers, whose sums are exact."""
    return torch.view_as_complex(integers(*shape, 2, dtype=torch.float32, seed=seed))


def assert_equal(result, expected):
    torch.testing.assert_close(result, expected.cfloat(), rtol=0, atol=0)


def strided(x):
    return nans(2 * len(x), 3 * x.shape[1], dtype=x.dtype)[::2, ::3].copy_(x)


LAYOUTS = {
    "n": among_nans,
    "t": lambda x: among_nans(x, "t"),
    "unaligned": lambda x: among_nans(x, "t", pad=1, offset=1),
    "strided": strided,
}


@pytest.mark.parametrize("family", ["pointer", "pointer repack", "planes"])
@pytest.mark.parametrize(
    "layouts", [("n", "n"), ("t", "t"), ("unaligned", "strided"), ("strided", "unaligned")]
)
def test_layouts_and_conjugates(family, layouts):
    k = 130 if family == "planes" else 18
    a, b = LAYOUTS[layouts[0]](gaussian(19, k)), LAYOUTS[layouts[1]](gaussian(k, 11))
    config = config_of(family, a, b)
    for x, y in itertools.product((a, a.conj()), (b, b.conj())):
        for _ in range(2):  # a warm plan must see the conjugate too
            assert_equal(tg.mm(x, y, config=config), x.cdouble() @ y.cdouble())


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5,), (5,)),
        ((3, 5), (5,)),
        ((5,), (2, 5, 3)),
        ((1, 1), (1, 1)),
        ((3, 1), (1, 4)),
        ((3, 5), (2, 5, 1)),
        ((2, 1, 3, 5), (3, 5, 4)),
        ((3, 0), (0, 4)),
        ((0, 3), (3, 4)),
    ],
)
def test_vectors_batches_and_empty_sides(a_shape, b_shape):
    a, b = gaussian(*a_shape), gaussian(*b_shape, seed=1).conj()
    assert tg.explain(tg.matmul, a, b).kernel != "torch"
    assert_equal(tg.matmul(a, b), a.cdouble() @ b.cdouble())


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (2, -3), (1j, 2 - 1j), (0, 1j), (2j, 0)])
def test_addends_of_any_layout(alpha, beta):
    a, b, whole = gaussian(6, 5), gaussian(5, 4), gaussian(4, 6, seed=1).T
    for c in (whole.contiguous(), whole, whole[0].contiguous().conj(), whole[:, :1], whole[0, 0]):
        expected = beta * c.cdouble() + alpha * a.cdouble() @ b.cdouble()
        x, c = a if alpha else a * math.nan, c if beta else c * math.nan
        assert_equal(tg.addmm(c, x, b, alpha=alpha, beta=beta), expected)


def test_any_out_and_an_update_in_place():
    a, b = gaussian(6, 5), gaussian(5, 4)
    for out in (gaussian(6, 4), gaussian(4, 6).T, gaussian(6, 4).conj(), strided(gaussian(6, 4))):
        expected = a.cdouble() @ b.cdouble()
        assert tg.mm(a, b, out=out) is out
        assert_equal(out, expected)
        assert_equal(tg.addmm(out, a, b, out=out), 2 * expected)


@pytest.mark.parametrize(
    ("ours", "theirs", "sizes"),
    [
        (tg.matmul, torch.matmul, [(2, 3, 4), (4, 5)]),
        (lambda a, b: tg.bmm(a.mH, b), lambda a, b: a.mH @ b, [(2, 4, 3), (2, 4, 5)]),
        (tg.linear, torch.nn.functional.linear, [(3, 4), (5, 4), (5,)]),
        (
            lambda *x: tg.addmm(*x, alpha=2j, beta=1 - 1j),
            lambda *x: torch.addmm(*x, alpha=2j, beta=1 - 1j),
            [(3, 1), (3, 4), (4, 5)],
        ),
    ],
    ids=["matmul", "adjoint", "linear", "complex scalars"],
)
def test_gradients_of_both_orders_and_tangents(ours, theirs, sizes):
    def derivatives(function, dtype):
        inputs = [gaussian(*x, seed=i).to(dtype).requires_grad_() for i, x in enumerate(sizes)]
        for _ in range(3):  # a layer's later passes have a fast start
            result = function(*inputs)
            gradient = gaussian(*result.shape, seed=7).to(dtype)
            plain = torch.autograd.grad(result, inputs, gradient, retain_graph=True)
        first = torch.autograd.grad(result, inputs, gradient * result, create_graph=True)
        second = torch.autograd.grad(sum(x.imag.sum() for x in first), inputs)
        primals = tuple(x.detach() for x in inputs)
        return *plain, *first, *second, torch.func.jvp(function, primals, primals)[1]

    pairs = zip(derivatives(ours, torch.cfloat), derivatives(theirs, torch.cdouble), strict=True)
    for found, expected in pairs:
        assert_equal(found, expected)


def test_compiled():
    a, b = gaussian(4, 3).requires_grad_(), gaussian(4, 5)
    result = torch.compile(lambda a, b: tg.mm(a.mH, b), backend="aot_eager", fullgraph=True)(a, b)
    assert_equal(result, a.mH.cdouble() @ b.cdouble())
    (gradient,) = torch.autograd.grad(result, a, result.detach())
    assert_equal(gradient, b.cdouble() @ result.detach().mH.cdouble())


@pytest.mark.parametrize("family", ["pointer", "planes"])
def test_infinities_and_nans_stay_in_their_rows_and_columns(family):
    a, b = normal(20, 130, dtype=torch.cfloat), normal(130, 12, dtype=torch.cfloat)
    config = config_of(family, a, b)
    clean = tg.mm(a, b, config=config)
    a[3, 129], a[7, 0], b[5, 2] = complex(1, math.inf), math.nan, -math.inf
    result, spoilt = tg.mm(a, b, config=config), torch.zeros(20, 12, dtype=bool, device=DEVICE)
    spoilt[3] = spoilt[7] = spoilt[:, 2] = True
    assert torch.equal(result.isfinite(), ~spoilt)
    assert torch.equal(result[~spoilt], clean[~spoilt])


def test_the_error_rule_holds_each_part_to_its_own_terms():
    """A small imaginary part must not hide beside the real one, as in a complex-step derivative."""
    a, b = (normal(*x, dtype=torch.cfloat) for x in [(8, 64), (64, 8)])
    a, b = (torch.complex(x.real, 1e-12 * x.imag) for x in (a, b))
    right = tg.mm(a, b)
    wrong = [right.conj(), torch.complex(right.real, 1.01 * right.imag), right * (1 + 2**-12)]
    verdicts = reference.judge(Call((a, b)), [right, *wrong])
    assert [verdict.right for verdict in verdicts] == [True, False, False, False]


@pytest.mark.usefixtures("taking_all", "each_override")
def test_the_override_takes_what_needs_no_copy():
    a, b, c = gaussian(6, 5), gaussian(6, 4), gaussian(5, 4, seed=1)
    taken = [lambda: a.T @ b, lambda: a.mH @ b, lambda: torch.addmm(c, a.mH, b.conj(), beta=2)]
    left = [lambda: torch.addmm(c, a.T, b, alpha=1j), lambda: torch.addmm(c.conj(), a.T, b)]
    expected = [product() for product in taken + left]
    with tg.enable():
        for _ in range(3):
            for product, result in zip(taken + left, expected, strict=True):
                assert_equal(product(), result)
        assert (tg.summary().taken, tg.summary().left) == (9, 6)


def test_a_recording_keeps_the_dtype(tmp_path):
    with tg.record(path := tmp_path / "shapes.csv"):
        gaussian(6, 5).mH @ gaussian(6, 4)
    assert list(map(str, shapes.read_shapes(path))) == ["5x4x6 complex64 tn mm"]


@pytest.mark.parametrize("k", [1, 16, 40, 4100])
def test_batch_invariant_mode(k):
    a, b = (torch.view_as_complex(normal(*x, 2, dtype=torch.float32)) for x in ((5, k), (k, 3)))
    with tg.batch_invariant():
        whole, last = tg.mm(a, b), tg.mm(a[-1:], b)
    assert reference.judge(Call((a, b)), [whole])[0].right
    assert torch.equal(whole[-1:], last)
