"""What only the cluster kernel has. `test_every_config.py` runs each of its configs as well."""

from dataclasses import replace

import pytest
import torch

import triton_gemm as tg
from tests.support import (
    among_nans,
    assert_exact,
    assert_only_wrote,
    config_of,
    configs_of,
    integers,
    launches_of,
    nans,
)
from triton_gemm import kernels, runtime
from triton_gemm.core.call import Call
from triton_gemm.dispatch import planning
from triton_gemm.kernels.hopper.cluster import configs
from triton_gemm.kernels.hopper.cluster.geometry import Arrangement


def designs(a, b, **options):
    return list({c.unordered: c for c in configs_of("cluster", a, b, **options)}.values())


@pytest.mark.parametrize("side", ["m", "n"])
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_every_width_of_every_binary(layout, side):
    """With one SM to fill, a tile is as wide as the side, and one program takes all five."""
    a, b = integers(1200, 328, dtype=torch.bfloat16), integers(328, 1200, dtype=torch.bfloat16)
    a, b = among_nans(a, layout[0]), among_nans(b, layout[1])
    whole, widths = planning.examine(Call((a, b))), 0
    device = replace(whole.device, sm_count=1)
    for config in designs(a, b):
        t = Arrangement.of(whole.problem, config)
        is_plain = config.unordered == config.binary and config.option(f"fit_{side}")
        if not is_plain or t.widest < max(configs.binary_of(config).widest):
            continue
        for width in range(t.narrowest, t.widest + 1, t.unit):
            m, n = (width - 3, 4 * t.rows + 24) if side == "m" else (4 * t.rows + 21, width - 8)
            operands, out = (a[:m], b[:, :n]), among_nans(nans(m, n, dtype=a.dtype))
            problem = planning.examine(Call(operands, out)).problem
            (launch,) = kernels.launches(problem, device, config)
            assert launch.arguments["schedule"].width == width
            runtime.prepare([launch], device, a.device, ("a", "b"))(operands, out)
            assert_exact(out, *operands)
            assert_only_wrote(out)
            widths += 1
    assert widths > 40


@pytest.mark.parametrize("out_layout", ["n", "t"])
@pytest.mark.parametrize("sizes", [(1, 8, 8), (8, 72, 200), (136, 8, 520), (328, 392, 1096)])
def test_small_products_in_every_design(sizes, out_layout):
    (m, n, k), dtype = sizes, torch.bfloat16
    a, b = among_nans(integers(m, k, dtype=dtype)), among_nans(integers(k, n, dtype=dtype), "t")
    out = among_nans(nans(m, n, dtype=dtype), out_layout if m > 1 else "n")
    for config in designs(a, b, out=out):
        assert_exact(tg.matmul(a, b, out=out.fill_(torch.nan), config=config), a, b)
        assert_only_wrote(out)


@pytest.mark.parametrize("sizes", [(5, 264, 1096), (301, 392, 1096), (2501, 2120, 200)])
def test_a_bias_and_an_activation_in_every_design(sizes):
    m, n, k = sizes
    x, weight, bias = integers(m, k), integers(n, k, seed=1), 9 * integers(n)
    expected = (x.double() @ weight.double().T + bias).relu().half()
    found = tg.configs(tg.linear, x, weight, bias, activation="relu")
    found = {c.unordered: c for c in found if c.kernel == "cluster"}
    if not found:
        pytest.skip("needs Hopper")
    for config in found.values():
        assert torch.equal(tg.linear(x, weight, bias, activation="relu", config=config), expected)


@pytest.mark.parametrize(
    ("dtype", "layout", "out_layout"),
    [(torch.float32, "nt", "n"), (torch.float32, "nt", "t"), (torch.bfloat16, "tn", "n")],
    ids=str,
)
def test_float32_results_in_every_design(dtype, layout, out_layout):
    """They are stored by pointers, so their rows need no alignment."""
    options = {"precision": "tf32"} if dtype == torch.float32 else {"out_dtype": torch.float32}
    for m, n, k in [(8, 72, 200), (136, 8, 520), (328, 392, 1096), (2504, 2120, 136)]:
        a = among_nans(integers(m, k, dtype=dtype), layout[0])
        b = among_nans(integers(k, n, dtype=dtype), layout[1])
        out = among_nans(nans(m, n, dtype=torch.float32), out_layout, pad=1, offset=1)
        for config in designs(a, b, out=out, **options):
            assert_exact(tg.matmul(a, b, out=out.fill_(torch.nan), config=config, **options), a, b)
            assert_only_wrote(out)


def test_tf32_with_a_bias_in_every_design():
    x, weight, bias = (integers(*s).float() for s in ((301, 1096), (389, 1096), (389,)))
    expected = (x.double() @ weight.double().T + bias).relu().float()
    config_of("cluster", x, weight.T, precision="tf32")
    options = {"activation": "relu", "precision": "tf32"}
    found = tg.configs(tg.linear, x, weight, bias, **options)
    found = {c.unordered: c for c in found if c.kernel == "cluster"}
    assert found
    for config in found.values():
        assert torch.equal(tg.linear(x, weight, bias, config=config, **options), expected)


def test_a_row_that_is_updated_in_place_is_added_once():
    x, weight, before = integers(1, 1096), integers(328, 1096).T, integers(1, 328)
    config_of("cluster", x, weight)
    expected = (before.double() + x.double() @ weight.double()).half()
    found = tg.configs(tg.addmm, row := before.clone(), x, weight, out=row)
    found = {c.unordered: c for c in found if c.kernel == "cluster"}
    assert found
    for config in found.values():
        assert torch.equal(tg.addmm(row.copy_(before), x, weight, out=row, config=config), expected)


def test_plans_with_different_grids_share_a_graph():
    """The repacking and the product run as one graph, whose nodes each plan updates."""
    design = "cluster-208x128x64-warps8-stages16-fit_m1-turns1-repack1"
    grids = set()
    for m, n in [(2496, 4224), (1250, 2560), (2496, 4224), (900, 3968)]:
        a, b = integers(m, 203), integers(n, 203).T
        config = next(c for c in configs_of("cluster repack", a, b) if c.unordered == design)
        grids.add(launches_of(config, a, b)[-1].programs)
        assert_exact(tg.mm(a, b, out=nans(m, n), config=config), a, b)
    assert len(grids) > 1
