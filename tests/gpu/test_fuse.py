"""`tg.fuse` on a GPU: its approximations, its usual configs, Inductor and quantised weights."""

import math

import pytest
import torch

import triton_gemm as tg
from tests.fused import EPILOGUES, capped, operands_for
from tests.support import normal
from triton_gemm.dispatch import plans

SIZES = 2312, 1096, 768


def assert_rounded_once(fused, a, b, *args, dense=None, config=None):
    doubles = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    product = a.double() @ (b if dense is None else dense).double()
    found, expected = fused(a, b, *args, config=config), fused.function(product, *doubles)
    assert any(x.config and x.problem.op.startswith("fused_") for x in plans.held())
    torch.testing.assert_close(found, expected, rtol=2**-8, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("name", EPILOGUES)
def test_the_chosen_config(name):
    assert_rounded_once(EPILOGUES[name], *operands_for(name, *SIZES))


@pytest.mark.parametrize(
    "tile", ["128x192x64-warps8-stages4-group8-turns1", "192x160", "16x64x256"]
)
def test_a_mask_comes_through_the_store_buffers(tile):
    """With a narrow last subtile, swapped operands, shifted edges and several tiles a program."""
    a, b, keep = operands_for("mask", 4001, 2192, 136)
    found = [x for x in tg.configs(EPILOGUES["mask"], a, b, keep) if f"gluon-{tile}" in str(x)]
    if not found:
        pytest.skip("needs Hopper")
    assert_rounded_once(EPILOGUES["mask"], a, b, keep, config=found[0])


def test_the_special_function_unit_is_as_accurate_as_float32():
    tiny, special = torch.logspace(-30, 0, 4096), [0, 1e30, -1e30, math.inf, -math.inf, math.nan]
    x = torch.cat([torch.linspace(-20, 20, 2**16), tiny, -tiny, torch.tensor(special)]).cuda()
    fused = tg.fuse(lambda x: (x.tanh(), x.sigmoid(), x / 7))
    found = fused(x[:, None], x.new_ones(1, 1), precision="ieee")
    for y, exact, rtol in zip(found, fused.function(x.double()), (2e-6, 5e-6, 2e-7), strict=True):
        torch.testing.assert_close(y[:, 0].double(), exact, rtol=rtol, atol=0, equal_nan=True)


@pytest.mark.parametrize(("name", "m"), [("soft cap", 16), ("mask", 16), ("two outputs", 300)])
def test_a_quantised_weight(name, m):
    x, b, *args = operands_for(name, m, 1024, 768)
    weight = tg.quantize(b.T, "int4")
    assert_rounded_once(EPILOGUES[name], x, weight.T, *args, dense=weight.dequantize().T)
    assert any(x.problem.packing and x.problem.op.startswith("fused_") for x in plans.held())


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_inductor_runs_the_same_kernel(mode):
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: capped(*x), fullgraph=True, mode=mode)
    a, b, bias, _ = operands_for("soft cap", *SIZES)
    for _ in range(3):  # the third call replays a CUDA graph
        assert compiled(a, b, bias, 4.0).equal(capped(a, b, bias, 4.0))
    for cap in 2.0, 8.0, 2.0:  # it then comes in a tensor
        torch.testing.assert_close(compiled(a, b, bias, cap), capped(a, b, bias, cap))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_gradients(is_compiled):
    torch.compiler.reset()
    run = torch.compile(lambda *x: capped(*x, 3.0), fullgraph=True, disable=not is_compiled)
    tensors = [x.requires_grad_() for x in operands_for("soft cap", *SIZES)[:3]]
    a, b, bias = (x.double() for x in tensors)
    given = normal(*SIZES[:2], dtype=torch.bfloat16, seed=1)
    found = torch.autograd.grad(run(*tensors), tensors, given)
    expected = torch.autograd.grad(capped.function(a @ b, bias, 3.0), (a, b, bias), given.double())
    for x, y in zip(found, expected, strict=True):
        assert (x - y).norm() < 2**-7 * y.norm()
