"""The kinds of input are repeatable, and are what their names say."""

import pytest
import torch

from triton_gemm.report.inputs import KINDS, operands


def made(kind):
    return operands(kind, 48, 40, 129, device="cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_is_seeded_row_major_float32_with_a_finite_product(kind):
    state = torch.get_rng_state()
    for m, n, k in [(1, 1, 1), (2, 3, 0), (48, 40, 129)]:
        a, b = operands(kind, m, n, k, device="cpu")
        assert (a.shape, b.shape) == ((m, k), (k, n))
        assert all(x.dtype == torch.float32 and x.is_contiguous() for x in (a, b))
        assert (a @ b).isfinite().all()
    assert (a @ b).any()
    assert all(map(torch.equal, (a, b), made(kind)))
    assert not torch.equal(a, operands(kind, m, n, k, device="cpu", seed=1)[0])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("kind", ["opposed scales", "outliers on zeros", "far exponents"])
def test_huge_operands_give_an_ordinary_product(kind):
    a, b = made(kind)
    assert a.abs().max() > 1e8
    assert 5 < (a @ b).std() < 20


def test_cancellation_leaves_little():
    a, b = made("cancellation")
    assert ((a @ b).abs() < 1e-4 * (a.abs() @ b.abs())).all()


def test_an_unknown_kind_lists_the_known():
    with pytest.raises(ValueError, match="no kind of input 'ReLU'; choose from normal, uniform"):
        made("ReLU")
