"""Tiles that move back inside an edge, and so overlap their neighbours."""

import pytest
import torch

import triton_gemm as tg
from tests.support import among_nans, assert_exact, assert_only_wrote, integers, nans, of_family
from triton_gemm.workloads.case import LAYOUTS

each_moving_family = pytest.mark.parametrize("family", ["tma", "gluon"])


def smallest(family, configs):
    return min(of_family(family, configs), key=lambda config: config.block_m * config.block_n)


@each_moving_family
@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_edges(family, layout):
    a, b = among_nans(integers(2, 83, 40), layout[0]), among_nans(integers(2, 40, 72), layout[1])
    out = among_nans(nans(2, 83, 72))
    config = smallest(family, tg.configs(tg.bmm, a, b, out=out))
    assert_exact(tg.bmm(a, b, out=out, config=config), a, b)
    assert_only_wrote(out)


@each_moving_family
def test_a_bias_and_a_residual_move_with_the_tile(family):
    x, weight, bias = integers(83, 40), integers(72, 40), integers(72)
    residual = integers(83, 72)
    config = smallest(family, tg.configs(tg.linear, x, weight, bias, residual=residual))
    result = tg.linear(x, weight, bias, residual=residual, config=config)
    assert torch.equal(result, (x.float() @ weight.T.float() + bias + residual).half())


@each_moving_family
@pytest.mark.parametrize(("m", "n"), [(83, 72), (1, 72), (1, 16 * 133 + 8)])
def test_an_update_in_place_adds_once(family, m, n):
    a, b, c = integers(m, 40), integers(40, n), integers(m, n)
    expected = (c + a.float() @ b.float()).half()
    config = smallest(family, tg.configs(tg.addmm, c, a, b, out=c))
    assert torch.equal(tg.addmm(c, a, b, out=c, config=config), expected)
