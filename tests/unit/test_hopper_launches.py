"""The plans that the interpreter cannot run still reach the driver with the right parameters."""

import pytest
import torch

import triton_gemm as tg
from tests.layers import Layer
from tests.quantised import FORMS, Scaled, offsets_of
from tests.shadow import Shadow
from tests.support import H100, legal_configs, normal, problem
from triton_gemm import kernels, runtime

pytestmark = pytest.mark.skipif(not runtime.INTERPRETING, reason="a GPU runs them in earnest")


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(runtime, "device_for", lambda where: H100)
    return Shadow(monkeypatch).driver


def one_of_each_route(configs):
    options = ("stream", "split", "turns", "repack")
    return {(c.kernel, c.block_m < 64, *map(c.option, options)): c for c in configs}.values()


@pytest.mark.parametrize("kind", ["plain", "bias", "bias+gelu+residual", "gated+bias+silu"])
@pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.bfloat16, 0), (torch.bfloat16, 1), (torch.float32, 0)], ids=str
)
@pytest.mark.parametrize("training", [False, True])
def test_layers(driver, kind, dtype, offset, training):
    layers = [Layer(kind, 136, 72, 1032, dtype, offset=offset) for _ in range(2)]
    configs = one_of_each_route(layers[0].configs())
    assert {"gluon", "planes"} & {config.kernel for config in configs}
    for config in configs:
        for layer in layers:  # the second finds the plan, and moves every address
            layer.x.requires_grad_(training)
            layer(config=config)
            assert driver.launched


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_scalars_and_an_out_that_is_the_addend(driver, dtype):
    a, b, c = (normal(*shape, dtype=dtype) for shape in [(136, 1032), (1032, 72), (136, 72)])
    for config in one_of_each_route(tg.configs(tg.addmm, c, a, b, alpha=2)):
        for alpha, beta, out in [(2, 1, None), (-3, 1, None), (1, 0.5, c), (1, 1, c), (1, 0, c)]:
            tg.addmm(c, a, b, alpha=alpha, beta=beta, out=out, config=config)
            assert driver.launched


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_scales(driver, form, layout):
    calls = [Scaled(form, 136, 272, 1040, layout=layout) for _ in range(2)]
    for config in one_of_each_route(calls[0].configs()):
        for call in calls:
            call(config=config)
            assert driver.launched


@pytest.mark.parametrize("k", [136, 131])
def test_groups(driver, k):
    a, b = (normal(*shape).requires_grad_() for shape in [(300, k), (2, k, 264)])
    for config in one_of_each_route(tg.configs(tg.grouped_mm, a, b, offsets_of([1, 2]))):
        tg.grouped_mm(a, b, offsets_of([1, 2]), config=config).sum().backward()
        assert driver.launched


def test_every_grouped_config_keeps_the_groups():
    """A tile that swaps the operands would make a plain batch of them."""
    lowered = problem("6144x1152x64", op="grouped", batch="12")
    for config in legal_configs(lowered, H100):
        (launch,) = kernels.launches(lowered, H100, config)
        assert launch.arguments.get("offsets") or launch.arguments["schedule"].offsets, config
