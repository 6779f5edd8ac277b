"""Bias, activations, residuals, gates, alpha and beta, in every family."""

import math
from functools import partial

import pytest
import torch

import triton_gemm as tg
from tests.layers import ACTIVATIONS, EAGER, Layer, eager_linear
from tests.support import (
    DEVICE,
    FLOATS,
    H100,
    among_nans,
    assert_only_wrote,
    each_family,
    integers,
    nans,
    normal,
    of_family,
    problem,
)
from triton_gemm import dispatch, kernels
from triton_gemm.dispatch import plans

SMOOTH = ["gelu", "gelu_tanh", "silu"]
KINDS = ["bias+gelu+residual", "relu+residual", "gated+bias+silu"]


def forced(family, op, *args, **options):
    config = of_family(family, tg.configs(op, *args, **options))[0]
    return op(*args, config=config, **options)


GATING = {
    route.family.name for route in kernels.routes(problem("256x256x256", op="gated+silu"), H100)
}


def test_the_tiled_families_take_a_gate():
    assert {"pointer", "tma", "gluon"} <= GATING


def assert_same(result, expected):
    torch.testing.assert_close(result, expected.to(result.dtype), rtol=0, atol=0, equal_nan=True)


@each_family
@pytest.mark.parametrize("kind", KINDS)
def test_ragged_tiles(family, kind):
    layer = Layer(kind, 70, 136, 1096 if " " in family else 72, torch.bfloat16)
    if "gated" in kind and family.split()[0] not in GATING:
        pytest.skip("this family has no gate")
    config = of_family(family, layer.configs())[0]
    layer.assert_right(layer(config=config))
    if "relu" not in kind:
        layer.assert_keeps(config=config)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("batch", "m", "n"), [((), 1, 19), ((5,), 3, 7)])
def test_the_vector_kernel(kind, batch, m, n):
    layer = Layer(kind, m, n, 37, batch=batch)
    configs = [
        c for c in of_family("vector", layer.configs()) if (c.block_batch > 1) == bool(batch)
    ]
    for config in configs if DEVICE == "cuda" else configs[:1]:
        layer.assert_right(layer(config=config))
    layer.assert_keeps(config=configs[0])


@pytest.mark.parametrize("kind", KINDS)
def test_repacked_and_unaligned(kind):
    layer = Layer(kind, 33, 45, 67, pad=1, offset=1)
    for family in ("pointer", "pointer repack"):
        layer.assert_right(layer(config=of_family(family, layer.configs())[0]))


def test_gated_weights_that_lie_differently():
    x, gate, up = integers(20, 24), integers(40, 24), among_nans(integers(40, 24, seed=1), "t")
    result = tg.gated_linear(x, gate, up, activation="relu")
    assert_same(result, (x.double() @ gate.double().T).relu() * (x.double() @ up.double().T))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_in_each_dtype(dtype, activation):
    for kind in (f"bias+{activation}", f"gated+{activation}"):
        layer = Layer(kind, 17, 24, 40, dtype)
        layer.assert_right(layer())


@pytest.mark.parametrize("activation", SMOOTH)
def test_activations_are_as_accurate_as_float32(activation):
    tiny = torch.logspace(-30, 0, 128)
    x = torch.cat([torch.linspace(-12, 12, 3584), tiny, -tiny, 1 / tiny, -1 / tiny]).to(DEVICE)
    zeros = x.new_zeros(64, 1)
    result = tg.linear(zeros, zeros, x.view(64, 64), activation=activation).flatten()
    error = (result.double() - ACTIVATIONS[activation](x.double())).abs()
    assert (error <= 2.0**-21 * x.abs()).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_and_infinity_give_what_the_definitions_do(activation):
    bias = torch.tensor([math.nan, math.inf, -math.inf, 6e4, -6e4, 0], device=DEVICE).half()
    zeros = bias.new_zeros(6, 8)
    at_minus_infinity = {None: -math.inf, "relu": 0, "gelu": 0}.get(activation, math.nan)
    expected = [math.nan, math.inf, at_minus_infinity, 6e4, 0 if activation else -6e4, 0]
    assert_same(tg.linear(zeros, zeros, bias, activation=activation)[0], bias.new_tensor(expected))


@each_family
def test_there_is_one_rounding(family):
    """The sum 257 is no bf16. Rounded first, it would give 256 - 256."""
    x, weight = torch.ones(2, 16, 264, dtype=torch.bfloat16, device=DEVICE)
    x[:, 257:] = 0
    result = forced(family, tg.linear, x, weight, residual=x.new_full((16,), -256))
    assert result.unique().tolist() == [1]


@pytest.mark.parametrize("family", ["pointer split", "gluon stream"])
def test_the_epilogue_of_a_cut_tile_runs_once(family):
    x, weight = torch.ones(2, 16, 8192, dtype=torch.bfloat16, device=DEVICE)
    weight[:, 4096:], weight[:, 0] = -1, 2
    result = forced(family, tg.linear, x, weight, x.new_full((16,), 2), activation="relu")
    assert result.unique().tolist() == [3]


@each_family
@pytest.mark.parametrize(
    "shape", [(), (40,), (24, 1), (24, 40), (3, 1, 1), (3, 1, 40), (3, 24, 40)]
)
def test_any_addend_that_broadcasts(family, shape):
    c, a, b = integers(*shape, seed=1), integers(3, 24, 16), integers(3, 16, 40)
    result = forced(family, tg.baddbmm, c, a, b, beta=-3, alpha=0.5)
    assert_same(result, -3 * c.double() + 0.5 * a.double() @ b.double())


@pytest.mark.parametrize("layout", "nt")
def test_an_addend_in_any_layout_and_alignment(layout):
    c, a, b = (
        among_nans(integers(24, 40), layout, pad=3, offset=1),
        integers(24, 16),
        integers(16, 40),
    )
    assert_same(tg.addmm(c, a, b), c.double() + a.double() @ b.double())


@each_family
def test_beta_0_does_not_read_the_addend(family):
    a, b = integers(16, 2048), integers(2048, 24)
    result = forced(family, tg.addmm, nans(16, 24), a, b, beta=0, alpha=2)
    assert_same(result, 2 * a.double() @ b.double())


def test_alpha_0_does_not_read_the_operands():
    c, a, b = integers(24), nans(2, 16, 40), nans(2, 40, 24)
    assert tg.baddbmm(c, a, b, beta=3, alpha=2).isnan().all()
    assert_same(tg.baddbmm(c, a, b, beta=3, alpha=0), 3 * c.double().expand(2, 16, 24))


def test_new_values_of_alpha_and_beta_need_no_new_plan():
    c, a, b = (integers(8, 8, dtype=torch.float64, seed=seed) for seed in range(3))
    for alpha, beta in [(0.5, 2.0), (1 + 2.0**-40, -0.25), (4.0, 3.0), (-(2.0**300), 2.0**299)]:
        assert_same(tg.addmm(c, a, b, alpha=alpha, beta=beta), beta * c + alpha * (a @ b))
    assert len(list(plans.held())) == 1
    assert_same(tg.addmm(c, a, b, alpha=torch.tensor(2), beta=True), c + 2 * (a @ b))


@each_family
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_accumulating_into_float32(family, out_dtype):
    a, b = integers(72, 1096, dtype=torch.bfloat16), integers(1096, 40, dtype=torch.bfloat16)
    total = among_nans(torch.full((72, 40), 2.0**-10, device=DEVICE))
    for _ in range(2):
        assert forced(family, tg.addmm, total, a, b, out=total, out_dtype=out_dtype) is total
    assert_same(total, 2 * a.double() @ b.double() + 2.0**-10)
    assert_only_wrote(total)


def test_an_addend_that_overlaps_out_in_another_way():
    a, memory = integers(40, 40), integers(41, 40, seed=1)
    for c in (memory[1:], memory[:40].T, memory[0]):
        expected = c.double() + a.double() @ a.double()
        assert_same(tg.addmm(c, a, a, out=memory[:40]), expected)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 3), (4, 0, 3), (4, 5, 0)])
@pytest.mark.parametrize("kind", KINDS)
def test_empty_sizes(kind, m, n, k):
    layer = Layer(kind, m, n, k, torch.float32)
    torch.testing.assert_close(layer(), EAGER[layer.op](*layer.args, **layer.options))


@pytest.mark.parametrize("x_shape", [(6,), (4, 6), (2, 3, 4, 6)])
@pytest.mark.parametrize("weight_shape", [(6,), (5, 6)])
def test_vectors_and_batches(x_shape, weight_shape):
    x, weight = integers(*x_shape), integers(*weight_shape, seed=1)
    product = x.double() @ weight.double().t()
    bias, residual = integers(*weight_shape[:-1], seed=2), integers(*product.shape, seed=3)
    result = tg.linear(x, weight, bias, activation="relu", residual=residual)
    assert_same(result, (product + bias).relu() + residual)


def test_a_residual_that_keeps_a_batch_from_folding():
    x, weight, positions = integers(3, 4, 6), integers(5, 6), integers(4, 5)
    assert_same(
        tg.linear(x, weight, residual=positions), eager_linear(x, weight, residual=positions)
    )


def test_a_float32_residual_widens_the_result_as_in_eager_code():
    x, weight = (normal(8, 16, dtype=torch.float32, seed=seed) for seed in (0, 1))
    residual = normal(8, 8, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        result = tg.linear(x, weight, residual[0], residual=residual)
        assert result.dtype == eager_linear(x, weight, residual=residual).dtype == torch.float32
    rounded = [tensor.bfloat16().float() for tensor in (x, weight, residual[0])]
    torch.testing.assert_close(result, eager_linear(*rounded, residual=residual))


X, W = torch.ones(4, 6, device=DEVICE), torch.ones(5, 6, device=DEVICE)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: tg.linear(X, W, activation="tanh"),
            ValueError,
            "'relu', 'gelu', 'gelu_tanh', 'silu'.*'tanh'",
        ),
        (lambda: tg.gated_linear(X, W, W, activation=torch.relu), ValueError, "'silu'"),
        (lambda: tg.linear(X, W, X[0]), RuntimeError, r"\(4, 5\).* bias of shape \(6,\)"),
        (lambda: tg.linear(X, W, residual=W), RuntimeError, r"residual of shape \(5, 6\)"),
        (lambda: tg.linear(X, W.T), RuntimeError, r"\(4, 6\) and \(6, 5\)"),
        (lambda: tg.linear(X, W[None]), RuntimeError, "at most 2 dimensions"),
        (
            lambda: tg.linear(X, W, W[:, 0].half()),
            RuntimeError,
            "bias to be torch.float32.*float16",
        ),
        (lambda: tg.linear(X, W, W[:, 0].to("meta")), RuntimeError, "bias is on meta"),
        (lambda: tg.linear(X, W, 1.0), TypeError, "tensor for bias, but got float"),
        (lambda: tg.gated_linear(X, W, X), RuntimeError, r"up_weight .*\(5, 6\) and \(4, 6\)"),
        (lambda: tg.gated_linear(X, W, None), TypeError, "tensor for up_weight"),
        (lambda: tg.gated_linear(X, W, W, None, X[0]), RuntimeError, r"up_bias of shape \(6,\)"),
        (lambda: tg.addmm(X[None, :, :5], X, W.T), RuntimeError, r"c of shape \(1, 4, 5\)"),
        (lambda: tg.addmm(None, X, W.T), TypeError, "tensor for c"),
        (lambda: tg.addmm(X[0, 0], X, W.T, alpha="2"), TypeError, "number for alpha"),
        (lambda: tg.addmm(X[0, 0], X, W.T, beta=1j), RuntimeError, "real beta"),
        (lambda: tg.baddbmm(X[0, 0], X, W.T), RuntimeError, "3 dimensions"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("beta", [0, 1, 2])
def test_an_update_of_the_addend_in_place_needs_no_temporary(beta, monkeypatch):
    a, b, c = integers(24, 16), integers(16, 8), integers(24, 8)
    expected = torch.addmm(c.double(), a.double(), b.double(), beta=beta).half()
    monkeypatch.setattr(dispatch, "_by_way_of_a_copy", None)
    assert torch.equal(tg.addmm(c, a, b, beta=beta, out=c), expected)


@each_family
def test_both_biases_of_a_gate_may_be_matrices(family):
    x, gate, up = integers(72, 32), integers(64, 32), integers(64, 32, seed=1)
    for biases in ((None, integers(72, 64)), (integers(72, 64, seed=1), integers(72, 64))):
        call = partial(tg.gated_linear, x, gate, up, *biases, activation="relu")
        left, right = x.double() @ gate.double().T, x.double() @ up.double().T + biases[1]
        expected = (left if biases[0] is None else left + biases[0]).relu() * right
        configs = of_family(family, tg.configs(call.func, *call.args, **call.keywords))
        for config in {c.block_m < 64: c for c in configs[::-1]}.values():
            assert torch.equal(call(config=config), expected.half())
