"""A product whose b is a's own transpose is exactly symmetric, and no other is taken for one."""

import pytest
import torch

import triton_gemm as tg
from tests.support import (
    TILED,
    among_nans,
    assert_exact,
    assert_only_wrote,
    assert_right,
    config_of,
    integers,
    launches_of,
    nans,
    normal,
    of_family,
)
from triton_gemm import api
from triton_gemm.dispatch import plans
from triton_gemm.workloads import shapes

pytestmark = pytest.mark.usefixtures("no_fallback")


def is_recognised(op, *args):
    return api._examine(op, args, {}).problem.symmetric


def test_only_an_operands_own_transpose_is_recognised():
    x, square, batch = integers(24, 40), integers(24, 24), integers(3, 24, 40)
    for a, b in [(x, x.T), (x.T, x), (batch, batch.mT), (x[:9, 8:], x[:9, 8:].T)]:
        assert is_recognised(tg.matmul, a, b)
    assert is_recognised(tg.linear, x, x)
    for a, b in [
        (x, x.clone().T),
        (square, square),
        (x[:16], x.T),
        (x[:12], x[::2].T),
        (x[:16], x[8:].T),
        (batch, batch[0].T),
        (batch[:2], batch[::2].mT),
    ]:
        assert not is_recognised(tg.matmul, a, b)
        assert_exact(tg.matmul(a, b), a, b)


@pytest.mark.parametrize("family", [family for family in TILED if family != "tma"])
@pytest.mark.parametrize("layout", ["n", "t"])
def test_every_family_gives_a_symmetric_result(family, layout):
    x, out = among_nans(normal(136, 200), layout), among_nans(nans(136, 136))
    tg.mm(x, x.T, out=out, config=config_of(family, x, x.T))
    assert_right(out, x, x.T)
    assert_only_wrote(out)
    assert torch.equal(out, out.T)


@pytest.mark.parametrize("precision", ["fp32", "ieee", "tf32"])
def test_float32_in_a_batch(precision):
    x = normal(2, 70, 40, dtype=torch.float32)
    for a in (x, x.mT):
        result = tg.matmul(a, a.mT, precision=precision)
        assert_right(result, a, a.mT, tf32=precision == "tf32")
        assert torch.equal(result, result.mT)


@pytest.mark.parametrize("family", ["pointer", "pointer split", "gluon", "gluon stream"])
def test_an_addend_need_not_be_symmetric(family):
    x = integers(136, 64)
    product = x.double() @ x.double().T
    for c in (integers(136, 136, seed=1), integers(136, seed=1), integers(136, 1, seed=1)):
        config = of_family(family, tg.configs(tg.addmm, c, x, x.T, beta=2))[0]
        expected = (2 * c + product).half()
        assert torch.equal(tg.addmm(c, x, x.T, beta=2, config=config), expected)
        if c.shape == product.shape:
            assert torch.equal(tg.addmm(c, x, x.T, beta=2, out=c, config=config), expected)


def test_a_layer_saves_both_triangles_of_its_preactivation():
    x, bias = (normal(*shape, dtype=torch.float32) / 3 for shape in [(72, 24), (72,)])
    ours, theirs = x.clone().requires_grad_(), x.double().requires_grad_()
    gradient = normal(72, 72, dtype=torch.float32)
    tg.linear(ours, ours, bias, activation="silu").backward(gradient)
    torch.nn.functional.silu(theirs @ theirs.T + bias).backward(gradient.double())
    torch.testing.assert_close(ours.grad, theirs.grad.float(), rtol=1e-4, atol=1e-5)


def test_an_unaligned_operand_is_copied_once():
    x = integers(70, 67)
    config = config_of("pointer repack", x, x.T)
    assert_exact(tg.mm(x, x.T, config=config), x, x.T)
    copy, _ = launches_of(config, x, x.T)
    assert copy.arguments["first_blocks"] == copy.programs


def test_a_warm_plan_never_takes_two_tensors_for_one():
    x, y = integers(72, 16), integers(72, 16, seed=1)
    for _ in range(3):  # by layout, and then by guard
        for a, b in [(x, x), (x, y), (y, y), (y, x)]:
            assert_exact(tg.mm(a, b.T), a, b.T)
    assert sorted(plan.problem.symmetric for plan in plans.held()) == [False, True]


@pytest.mark.usefixtures("taking_all", "each_override")
def test_nor_does_the_override():
    x, y = integers(2, 72, 16), integers(2, 72, 16, seed=1)
    pairs = [(a[i], b[i].mT) for i in (0, slice(2)) for a, b in [(x, x), (x, y), (y, y), (y, x)]]
    with tg.enable():
        results = [[a @ b for a, b in pairs] for _ in range(3)][-1]
        assert tg.summary().taken == 3 * len(pairs)
    for result, pair in zip(results, pairs, strict=True):
        assert_exact(result, *pair)
    assert sum(plan.problem.symmetric for plan in plans.held()) == 2


def test_nor_does_a_layers_backward_pass():
    """With x as the result's gradient too, the weight's gradient is `x.T @ x`."""
    x, weight = integers(24, 72), integers(72, 72, seed=1).requires_grad_()
    for gradient in [x] * 4 + [integers(24, 72, seed=2)] * 2:
        (found,) = torch.autograd.grad(tg.linear(x, weight), weight, gradient)
        assert_exact(found, gradient.T, x)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_recording_tells_them_apart(device, tmp_path):
    x, y = torch.ones(2, 8, 16, device=device)
    with tg.record(path := tmp_path / "shapes.csv"):
        x @ x.T, x @ y.T, x.T @ x
    cases = {(case.op, case.layout): case for case in shapes.read_shapes(path)}
    assert cases.keys() == {("symmetric", "nt"), ("mm", "nt"), ("symmetric", "tn")}
    assert all(case.problem().symmetric == (op != "mm") for (op, _), case in cases.items())
