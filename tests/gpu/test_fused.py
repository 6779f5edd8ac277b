"""Epilogues and batch invariance in every legal config, and what else of them needs a GPU."""

import pytest
import torch

import triton_gemm as tg
from tests.float32 import OUTLIERS
from tests.layers import CROWDING, Layer
from tests.split_model import UNSPLIT
from tests.support import integers, normal, of_family, tiles_unmoved
from triton_gemm.kernels.config import Config

PARTS = 4  # so that parallel workers share the compiling
each_part = pytest.mark.parametrize("part", range(PARTS))


def share(configs, part):
    """One tile order of each design. Those of one binary stay together."""
    binaries = sorted({config.binary for config in configs})[part::PARTS]
    if not binaries:
        pytest.skip("the other parts hold every config")
    return {c.unordered: c for c in configs if c.binary in binaries}.values()


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


@each_part
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("bias+gelu+residual", torch.bfloat16),
        ("gated+bias+silu", torch.bfloat16),
        ("bias+residual", torch.float64),
    ],
)
def test_every_config(kind, dtype, part):
    layer = Layer(kind, 2312, 1096, 1352, dtype)
    for config in share(layer.configs(), part):
        print(config)
        layer.assert_right(result := layer(config=config))
        assert torch.equal(layer(config=config), result)
        with tiles_unmoved():
            assert torch.equal(layer(config=config), result)


def test_float64_scales_and_adds_in_place_without_a_float32_step():
    a, b = integers(300, 136, dtype=torch.float64), integers(136, 72, dtype=torch.float64)
    c, alpha = integers(300, 72, dtype=torch.float64) + 2**-30, 1 + 2**-30
    expected = alpha * (a @ b) + 2 * c
    for config in of_family("gluon", tg.configs(tg.addmm, c, a, b, alpha=alpha, beta=2))[:4]:
        out = c.clone()
        assert torch.equal(
            tg.addmm(out, a, b, alpha=alpha, beta=2, out=out, config=config), expected
        )


@pytest.mark.filterwarnings("ignore:config .* another is used")  # on some Tritons the tile fits
@pytest.mark.parametrize(("addend", "start"), CROWDING)
def test_a_pinned_tile_whose_addend_crowds_it_out_gives_way(addend, start):
    a, b, c = integers(1024, 520), integers(520, 1024), addend(1024, torch.half)
    config = next(x for x in of_family("tma", tg.configs(tg.addmm, c, a, b)) if start in str(x))
    expected = (a.float() @ b.float() + c).half()
    assert torch.equal(tg.addmm(c, a, b, config=config), expected)


@pytest.mark.parametrize("kind", ["bias+gelu_tanh+residual", "gated+bias+silu"])
@pytest.mark.parametrize(
    ("m", "n", "k", "options"),
    [
        (1000, 520, 264, {}),
        (9, 520, 4104, {}),
        (301, 267, 523, {"pad": 1, "offset": 1}),
        (9, 267, 4099, {"pad": 1, "offset": 1}),
        (70, 264, 136, {"batch": (3,)}),
        (264, 520, 264, {"layout": "tn"}),
    ],
    ids=["aligned", "few rows", "unaligned", "few unaligned rows", "batch", "transposed"],
)
def test_the_best_of_each_family_keeps_what_backward_needs(kind, m, n, k, options):
    layer = Layer(kind, m, n, k, **options)
    for config in {c.kernel: c for c in reversed(layer.configs())}.values():
        print(config)
        layer.assert_right(layer(config=config))
        layer.assert_keeps(config=config)


@pytest.mark.parametrize("kind", ["bias+gelu+residual", "gated+bias+silu"])
@pytest.mark.parametrize("precision", ["fp32", "ieee", "tf32"])
def test_float32(kind, precision, limit_scratch):
    limit_scratch(12_000_000)  # so planes take panels
    layer = Layer(kind, 1100, 1096, 776, torch.float32)
    for config in {c.kernel: c for c in reversed(layer.configs(precision=precision))}.values():
        print(config)
        layer.assert_right(layer(config=config, precision=precision), tf32=precision == "tf32")
        layer.assert_keeps(config=config, precision=precision)


def test_a_tile_that_planes_leave_unsplit_gets_the_epilogue():
    layer = Layer("gated+bias+silu", 260, 264, 264, torch.float32)
    config = next((c for c in layer.configs() if c.kernel == "planes"), None)
    if config is None:
        pytest.skip("the planes kernel does not run here")
    layer.weight[:, 7], layer.up[:, 7] = 0, 0
    layer.x[5, 7] = OUTLIERS[UNSPLIT]
    layer.assert_right(layer(config=config))


@each_part
@pytest.mark.parametrize(
    ("kind", "n", "k", "dtype"),
    [
        ("", 1096, 1352, torch.bfloat16),
        ("", 72, 9000, torch.bfloat16),
        ("gated+bias+silu", 1096, 1352, torch.bfloat16),
    ],
)
def test_every_invariant_config_gives_the_same_bits(kind, n, k, dtype, part):
    layer = Layer(kind, 2312, n, k, dtype)
    layer.x[3], layer.weight[5] = 0, -1  # a sum of negative zeros
    with tg.batch_invariant():
        expected = layer()
        layer.assert_right(expected)
        for config in share(layer.configs(), part):
            assert torch.equal(bits(layer(config=config)), bits(expected)), config


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        (torch.float16, None),
        (torch.float32, "fp32"),
        (torch.float32, "ieee"),
        (torch.float32, "tf32"),
    ],
)
def test_a_row_is_the_same_in_any_layout_and_alignment(dtype, precision):
    with tg.batch_invariant():
        results = [
            Layer("bias+silu+residual", 150, 264, 520, dtype, **options)(precision=precision)
            for options in ({}, {"layout": "tn"}, {"pad": 1, "offset": 1})
        ]
    assert all(torch.equal(bits(result), bits(results[0])) for result in results)


def test_tuning_does_not_repeat_an_update(store_path):
    a, c = torch.ones(2, 64, 64, device="cuda", dtype=torch.float16)
    with tg.autotune():
        assert tg.addmm(c, a, a, out=c).unique().tolist() == [65]
        assert tg.addmm(c, a, a, out=c).unique().tolist() == [129]
    assert '"op": "linear+residual"' in store_path.read_text()


def test_a_tuned_layer_has_a_record_of_its_own():
    layer = Layer("gated+silu", 24, 264, 520)
    best = tg.tune(layer.op, *layer.args)
    assert isinstance(best, Config)
    assert tg.explain(layer.op, *layer.args).config == best
    assert tg.explain(tg.linear, layer.x, layer.weight).source == "model"
    layer.assert_right(layer())


def test_a_graph_replays_a_layer_and_its_backward():
    x, weight, bias = (normal(*s).requires_grad_() for s in ((64, 264), (136, 264), (136,)))

    def step():
        result = tg.linear(x, weight, bias, activation="gelu")
        return result, *torch.autograd.grad(result.float().mean(), (x, weight, bias))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        x.detach().neg_()
        graph.replay()
        torch.testing.assert_close(captured, step(), rtol=0, atol=0)


@pytest.mark.own_process
def test_the_profiler_names_the_kernel_the_tile_and_the_epilogue():
    layer = Layer("bias+gelu", 512, 512, 512, torch.bfloat16)
    config = layer.configs()[0]
    layer(config=config)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        layer(config=config)
        torch.cuda.synchronize()
    tile = f"{config.block_m}x{config.block_n}x{config.block_k}"
    assert f"{config.kernel}_gemm_bf16_{tile}_bias_gelu" in {e.name for e in profile.events()}
