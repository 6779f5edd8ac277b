"""An epilogue's backward pass where programs really race, and at sizes that need a GPU."""

import math

import pytest
import torch

import triton_gemm as tg
from tests.backward import every_form, found_and_expected, layer_gradients
from tests.fused import capped
from tests.layers import ACTIVATIONS, EAGER
from tests.support import integers, normal
from triton_gemm.epilogues import builtin
from triton_gemm.kernels import builtin_backward
from triton_gemm.ops import elementwise

pytestmark = pytest.mark.filterwarnings("error:.*kernel does not build")
BF16, F32 = torch.bfloat16, torch.float32


def one_pass(activation, *tensors):
    """Of the pre-activations and the gradient, with a bias for each pre-activation."""
    up = True if len(tensors) > 2 else None
    epilogue = builtin.select(True, None, up, up, activation, False)
    function, outputs = builtin_backward.describe(
        epilogue, tensors[0].shape, tensors[0].dtype, epilogue.inputs
    )
    return elementwise.run(function, tensors, (), outputs)


@pytest.mark.parametrize("activation", list(filter(None, ACTIVATIONS)))
def test_slopes_are_as_accurate_as_float32(activation):
    special = torch.tensor([0, 90, -90, 1e15, -1e15, math.nan, math.inf, -math.inf])
    x = torch.cat([torch.linspace(-20, 20, 2**16), special]).cuda().view(-1, 8)
    found, _ = one_pass(activation, x, torch.ones_like(x))
    exact = x.double().requires_grad_()
    (expected,) = torch.autograd.grad(ACTIVATIONS[activation](exact).sum(), exact)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=2**-18, equal_nan=True)


@pytest.mark.parametrize(("m", "n"), [(12608, 3072), (100_003, 8), (1, 8200), (3001, 1365)])
def test_a_gate_is_right_and_repeats_its_bits(m, n):
    *saved, given = (normal(m, n, dtype=BF16, seed=i) for i in range(3))
    x, up = exact = [y.double().requires_grad_() for y in saved]
    whole = torch.autograd.grad(ACTIVATIONS["silu"](x) * up, exact, given.double())
    found = one_pass("silu", *saved, given)
    for ours, expected in zip(found, (*whole, *(y.sum(0) for y in whole)), strict=True):
        terms = m if ours.dim() == 1 else 1
        torch.testing.assert_close(ours.double(), expected, rtol=2**-8, atol=1e-5 * terms**0.5)
    for sign in (-1, 1) * 10:  # so that stale partial sums would show
        again = one_pass("silu", *saved, sign * given)
        assert all(y.equal(sign * first) for y, first in zip(again, found, strict=True))


@pytest.mark.parametrize(("m", "n"), [(1031, 1000), (70_001, 8), (3, 70_000), (1031, 777)])
def test_every_sum(m, n):
    shapes = (m, n), (m, n), (n,), (m, 1), (), (m, n)
    *tensors, given = (integers(*x, dtype=F32, seed=i) for i, x in enumerate(shapes))
    for sign in (1, -1):
        found, expected = found_and_expected(every_form, *tensors, given=[sign * given])
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "placed", [lambda x: x, lambda x: x[0, 0, 0].expand(x.shape), lambda x: x.mT.contiguous().mT]
)
def test_a_users_function(placed):
    x, given = (normal(3, 1000, 1024, dtype=BF16, seed=i) for i in range(2))
    found, expected = found_and_expected(
        capped.function, x, normal(1024, dtype=BF16), 3.0, given=[placed(given)]
    )
    torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-3)


def test_past_two_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB")
    x = torch.zeros(2**19 + 3, 4096, dtype=BF16, device="cuda")
    x[0], x[-3:], given = 1, 1, integers(4096, dtype=BF16)
    of_x, of_bias = one_pass("relu", x, given.expand(x.shape))
    assert of_bias.equal(4 * given)
    assert of_x[-3:].equal(given.expand(3, -1))
    assert not of_x[1:-3].any()


def test_a_layers_step_in_a_cuda_graph():
    x, weight, bias = (normal(*s, dtype=BF16) / 4 for s in ((1024, 64), (256, 64), (256,)))
    given = normal(1024, 256, dtype=BF16)

    def step(layer=tg.linear, dtype=BF16):
        tensors = (y.to(dtype) for y in (given, x, weight, bias))
        return layer_gradients(layer, *tensors, activation="gelu")

    for _ in range(4):  # until it has its fast starts
        eager = step()
    for ours, expected in zip(eager, step(EAGER[tg.linear], torch.float64), strict=True):
        assert (ours - expected).norm() < 2**-7 * expected.norm()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for _ in range(2):
        given.neg_()
        graph.replay()
        assert all(map(torch.equal, captured, step()))
