"""Symmetric products in the Hopper kernels: against float64, and equal to their own transposes."""

import math

import pytest
import torch

import triton_gemm as tg
from tests.float32 import FLOOR, assert_same, assert_within, operands
from tests.support import (
    among_nans,
    assert_only_wrote,
    assert_right,
    chunks_in,
    configs_of,
    launches_of,
    nans,
    normal,
    stream_k_of,
)
from triton_gemm.kernels.config import Config
from triton_gemm.report.inputs import KINDS

SHARES = 6


def check(x, config, out_layout="n", pad=8, **options):
    side = x.shape[-2]
    out = among_nans(nans(*x.shape[:-2], side, side, dtype=x.dtype), out_layout, pad=pad)
    tg.matmul(x, x.mT, out=out, config=config, **options)
    assert torch.equal(out, out.mT), config
    assert_right(out, x, x.mT, tf32=options.get("precision") == "tf32")
    assert_only_wrote(out)


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("family", ["gluon", "cluster"])
def test_every_16_bit_design(family, share):
    """With a last wave that stream-K splits, with few tiles, and with one."""
    inputs = [normal(*x, dtype=torch.bfloat16) for x in [(2312, 1096), (584, 2056), (40, 72)]]
    every = tg.configs(tg.mm, inputs[0], inputs[0].T)
    configs = [c for c in every if c.kernel == family and not c.option("repack")]
    binaries = sorted({config.binary for config in configs})[share::SHARES]
    for config in {c.unordered: c for c in configs if c.binary in binaries}.values():
        for x in inputs:
            check(x, config)


@pytest.mark.parametrize(
    ("dtype", "precision", "layout", "family"),
    [
        (torch.float16, None, "t", "gluon stream"),
        (torch.float32, "tf32", "n", "gluon stream"),
        (torch.float32, "tf32", "t", "gluon stream repack"),
        (torch.float32, "tf32", "n", "cluster"),
        (torch.float32, "fp32", "n", "planes stream"),
        (torch.float32, "fp32", "t", "planes"),
        (torch.float64, None, "t", "gluon stream"),
    ],
)
@pytest.mark.parametrize(("batch", "side", "out_layout"), [((), 2056, "n"), ((3,), 521, "t")])
def test_dtypes_layouts_and_batches(dtype, precision, layout, family, batch, side, out_layout):
    x = among_nans(normal(*batch, side, 1032, dtype=dtype), layout)
    config = configs_of(family, x, x.mT, precision=precision)[0]
    check(x, config, out_layout, pad=8 if side % 8 == 0 else 1, precision=precision)


def test_the_last_wave_is_split_and_half_of_the_tiles_are_left_out():
    x = normal(2048, 4096, dtype=torch.bfloat16)
    config = Config.parse("gluon-128x128x128-warps8-stages3-group8-stream1")
    (launch,) = launches_of(config, x, x.T)
    schedule = stream_k_of(launch)
    assert schedule.whole_tiles + schedule.split_tiles == 16 * 17 // 2
    assert schedule.splits > 1


@pytest.mark.parametrize("width", [128, 64])
def test_float32_on_every_route_and_kind_of_input(width):
    rows = [operands(kind, (520, 8, 1100))[0] for kind in KINDS if kind != "far exponents"]
    mixed = rows[0].clone()  # bands of fp16x3, bf16x6 and unsplit tiles, then infinities and a NaN
    mixed[130, 1], mixed[260, 0], mixed[260, 2], mixed[:260, 0] = 2.0**27, 2.0**60, 2.0**-110, 0
    mixed[400, 5], mixed[401, 5], mixed[519, 7] = math.inf, -math.inf, math.nan
    for family in ("planes", "planes stream"):
        config = next(c for c in configs_of(family, mixed, mixed.T) if c.block_n == width)
        for x in (*rows, mixed):
            result = tg.mm(x, x.T, precision="fp32", config=config)
            assert_same(result, result.T)
            assert_within(2 * FLOOR, result, x, x.T)


def test_a_covariance_of_more_rows_than_scratch_holds():
    x, total = normal(200_000, 520, dtype=torch.float32), normal(520, 520, dtype=torch.float32)
    assert chunks_in(launches_of(tg.explain(tg.mm, x.T, x).config, x.T, x)) > 1
    result = tg.mm(x.T, x)
    assert torch.equal(result, result.T)
    assert_within(FLOOR, result, x.T, x)
    expected = 0.5 * total.double() + 1e-5 * x.T.double() @ x.double()
    tg.addmm(total, x.T, x, beta=0.5, alpha=1e-5, out=total)
    torch.testing.assert_close(total, expected.float(), rtol=1e-6, atol=1e-6)


def test_a_graph_of_a_symmetric_product():
    x, graph = normal(2048, 2048, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    tg.mm(x, x.T)
    with torch.cuda.graph(graph):
        result = tg.mm(x, x.T)
    x.copy_(normal(2048, 2048, dtype=torch.bfloat16, seed=1))
    graph.replay()
    assert torch.equal(result, result.T)
    assert_right(result, x, x.T)
