"""Large complex64 products, against complex128."""

import pytest
import torch

import triton_gemm as tg
from tests.support import normal
from triton_gemm.core import reference
from triton_gemm.core.call import Call

MIB = 2**20


def complexes(*shape, seed=0):
    return normal(*shape, dtype=torch.cfloat, seed=seed)


def assert_as_good_as_torchs(result, call):
    exact = call.evaluate([call.tensors[0].cdouble() @ call.tensors[1].cdouble()], {})[0]
    (verdict,) = reference.judge(call, [result])
    assert verdict.right
    assert (result - exact).norm() <= (torch.matmul(*call.tensors) - exact).norm()


@pytest.mark.parametrize("adjoints", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (3, 517, 771, 1029)], ids=str)
def test_the_split_route_with_adjoints(shape, adjoints):
    *batch, m, n, k = shape
    a = complexes(*batch, k, m).mH if adjoints[0] else complexes(*batch, m, k)
    b = complexes(*batch, n, k, seed=1).mH if adjoints[1] else complexes(*batch, k, n, seed=1)
    assert tg.explain(tg.matmul, a, b).kernel == "planes"
    assert_as_good_as_torchs(tg.matmul(a, b), Call((a, b)))


@pytest.mark.parametrize("outlier", [2.0**27, 2.0**120], ids=["bf16x6", "unsplit"])
def test_refused_tiles(outlier):
    a, b = complexes(1024, 1024).mH, complexes(1024, 1024, seed=1)
    a[200, -1], b[-1] = outlier, 0
    assert_as_good_as_torchs(tg.mm(a, b), Call((a, b)))


def test_panels_with_an_addend_keep_to_the_limit_on_scratch():
    a, b, c = complexes(4100, 6000), complexes(5000, 6000).mH, complexes(4100, 5000)
    call = Call.fused(a[::16], b, c[::16].clone(), alpha=0.5, beta=2.0)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    tg.addmm(c, a, b, alpha=0.5, beta=2.0, out=c)
    assert 0 < torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= 512 * MIB
    assert reference.judge(call, [c[::16]])[0].right


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_other_precisions(precision):
    a, b = complexes(1024, 1024), complexes(1024, 1024, seed=1).conj()
    result, call = tg.mm(a, b, precision=precision), Call((a, b))
    assert reference.judge(call, [result], tf32=precision == "tf32")[0].right
    assert reference.judge(call, [result])[0].right == (precision == "ieee")


@pytest.mark.usefixtures("may_enable")
def test_a_layer_trains_under_the_override():
    x, weight = complexes(1024, 1024).requires_grad_(), complexes(1024, 1024, seed=1)
    gradient = complexes(1024, 1024, seed=2)
    with tg.enable():
        for _ in range(3):
            result = torch.nn.functional.linear(x, weight.requires_grad_())
            of_x, of_weight = torch.autograd.grad(result, (x, weight), gradient)
        assert tg.summary().taken == 9
    with torch.no_grad():
        assert_as_good_as_torchs(of_x, Call((gradient, weight.conj())))
        assert_as_good_as_torchs(of_weight, Call((gradient.T, x.conj())))


def test_tuning_checks_and_saves_a_complex_product():
    a, b = complexes(512, 512), complexes(512, 512).mH
    assert tg.tune(tg.mm, a, b) == tg.explain(tg.mm, a, b).config
    assert tg.explain(tg.mm, a, b).source == "store"
