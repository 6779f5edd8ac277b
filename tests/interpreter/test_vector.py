"""The CUDA-core kernel: matrix-vector products, and batches of tiny matrices."""

import math

import pytest
import torch

import triton_gemm as tg
from tests.support import (
    FLOATS,
    among_nans,
    assert_exact,
    assert_only_wrote,
    assert_right,
    configs_of,
    forced,
    integers,
    nans,
    normal,
)
from triton_gemm.workloads.case import LAYOUTS


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("batch", "m", "n", "k"), [((), 1, 19, 37), ((), 19, 3, 37), ((2, 3), 3, 2, 5)], ids=str
)
def test_every_config(layout, batch, m, n, k):
    a = among_nans(integers(*batch, m, k), layout[0])
    b = among_nans(integers(*batch[1:], k, n), layout[1], offset=1)
    out = among_nans(nans(*batch, m, n))
    for config in configs_of("vector", a, b, out=out):
        assert_exact(tg.matmul(a, b, out=out.fill_(math.nan), config=config), a, b)
        assert_only_wrote(out)


@pytest.mark.each_triton
def test_a_last_program_with_fewer_matrices():
    a, b, out = integers(70, 4, 4), integers(70, 4, 4, seed=1), among_nans(nans(70, 4, 4))
    config = next(c for c in configs_of("vector", a, b, out=out) if c.block_batch > 1)
    assert_exact(tg.bmm(a, b, out=out, config=config), a, b)
    assert_only_wrote(out)


@pytest.mark.each_triton
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_row_of_several_steps_meets_the_error_rule(dtype):
    a, b = normal(1, 4500, dtype=dtype), normal(6, 4500, dtype=dtype).T
    assert_right(forced("vector", a, b), a, b)


def test_an_infinity_stays_in_its_column():
    a, b = torch.ones_like(integers(1, 40)), among_nans(integers(40, 5), "t")
    b[39, 2] = math.inf
    assert forced("vector", a, b).isfinite().tolist() == [[True, True, False, True, True]]
