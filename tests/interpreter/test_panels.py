"""Repacked products that need more scratch than there is, and so run in panels."""

import pytest
import torch

import triton_gemm as tg
from tests.layers import Layer
from tests.support import among_nans, assert_exact, assert_only_wrote, integers, nans, of_family
from triton_gemm import api, kernels
from triton_gemm.kernels import repack

pytestmark = pytest.mark.usefixtures("no_fallback")
each_family = pytest.mark.parametrize("family", ["pointer repack", "gluon repack"])


def unaligned(*shape, seed=0, layout="n", dtype=torch.float16):
    return among_nans(integers(*shape, seed=seed, dtype=dtype), layout, pad=1, offset=1)


def in_panels(family, op, *args, **options):
    """The result, and the sizes of each panel."""
    config = of_family(family, tg.configs(op, *args, **options))[0]
    panels = kernels.panels_of(api._examine(op, args, options).problem, repack.USUAL)
    return op(*args, **options, config=config), [(*x.batch, x.m, x.n, x.k) for x in panels]


@each_family
@pytest.mark.parametrize("layout", ["n", "t"])
def test_rows_and_columns(family, layout, limit_scratch):
    limit_scratch(8000, side_unit=16)
    a, b = unaligned(71, 35, layout=layout), unaligned(35, 69, layout=layout)
    c, out = integers(71, 69, seed=1), among_nans(nans(71, 69))
    _, sizes = in_panels(family, tg.addmm, c, a, b, out=out)
    assert sizes == [(48, 48, 35), (48, 21, 35), (23, 48, 35), (23, 21, 35)]
    assert torch.equal(out, (c + a.double() @ b.double()).half())
    assert_only_wrote(out)


@each_family
def test_matrices_that_share_an_operand(family, limit_scratch):
    limit_scratch(5000)
    a, b = unaligned(5, 19, 35), unaligned(35, 17)
    result, sizes = in_panels(family, tg.matmul, a, b)
    assert [size[0] for size in sizes] == [2, 2, 1]
    assert_exact(result, a, b)


@each_family
def test_runs_of_k_round_once_and_apply_the_epilogue_once(family, limit_scratch):
    limit_scratch(12_000, depth_unit=32)
    x, weight = unaligned(24, 201), unaligned(24, 201, seed=1)
    x[:, 0], weight[:, 0], x[:, -1], weight[:, -1] = 64, 64, 64, -64  # fp16 would drop odd sums
    bias, residual = integers(24, seed=2), integers(24, 24, seed=3)
    product = x.double() @ weight.double().T
    options = {"activation": "relu", "residual": residual}
    result, sizes = in_panels(family, tg.linear, x, weight, bias, **options)
    assert len(sizes) >= 3
    assert sum(k for *_, k in sizes) == 201
    assert torch.equal(result, ((product + bias).relu() + residual).half())

    expected = (2 * product - residual).half()
    in_panels(family, tg.addmm, residual, x, weight.T, alpha=2, beta=-1, out=residual)
    assert torch.equal(residual, expected)


@pytest.mark.parametrize(
    ("kind", "sizes", "limit"),
    [("bias+gelu", (24, 24, 201), 12_000), ("gated+bias+silu", (71, 69, 35), 12_000)],
    ids=["runs of K", "rows and columns"],
)
def test_panels_save_what_backward_needs(kind, sizes, limit, limit_scratch):
    limit_scratch(limit, side_unit=16, depth_unit=32)
    layer = Layer(kind, *sizes, pad=1, offset=1)
    result, panels = in_panels("pointer repack", layer.op, *layer.args, **layer.options)
    assert len(panels) > 1
    layer.assert_right(result)
    layer.assert_keeps(config=of_family("pointer repack", layer.configs())[0])


@each_family
def test_a_symmetric_product_is_divided_only_along_k(family, limit_scratch):
    limit_scratch(20_000, side_unit=16, depth_unit=32)
    x, total = unaligned(201, 72), integers(72, 72, seed=1).float()
    expected = total + x.T.double() @ x.double()
    _, sizes = in_panels(family, tg.addmm, total, x.T, x, out=total)
    assert sizes == [(72, 72, 128), (72, 72, 73)]
    assert torch.equal(total, expected.float())


def test_each_panel_has_its_own_scales(limit_scratch):
    limit_scratch(5000, side_unit=16)
    a, b = (integers(*x, dtype=torch.int8) for x in [(70, 35), (35, 69)])
    of_a, of_b = (2 ** integers(*x, dtype=torch.float32) for x in [(70, 1), (1, 69)])
    options = {"out_dtype": torch.float32}
    result, sizes = in_panels("pointer repack", tg.scaled_mm, a, b, of_a, of_b, **options)
    assert len(sizes) == 4
    assert_exact(result, a * of_a, b * of_b)


def test_a_complex_product(limit_scratch):
    limit_scratch(20_000, side_unit=16, depth_unit=16)
    a, b = (torch.view_as_complex(integers(*x, 2, dtype=torch.float32)) for x in [(50, 70)] * 2)
    result, sizes = in_panels("pointer repack", tg.mm, a.mH, b)
    assert all(max(side) < whole for *side, whole in zip(*sizes, (70, 140, 100), strict=True))
    assert torch.equal(result, (a.mH.cdouble() @ b.cdouble()).cfloat())
