"""An epilogue's backward pass in one kernel. The oracle is torch's autograd, in float64."""

import math
import random
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import triton_gemm as tg
from tests.backward import every_form, found_and_expected, layer_gradients, traced
from tests.fused import capped
from tests.interpreter.test_fuse import BINARY, SMOOTH, UNARY, random_steps
from tests.layers import ACTIVATIONS, EAGER
from tests.support import DEVICE, among_nans, integers, normal
from triton_gemm import runtime
from triton_gemm.epilogues import aten_spellings, derivation
from triton_gemm.kernels import elementwise as kernel
from triton_gemm.ops import elementwise
from triton_gemm.ops.epilogue_backward import gradients
from triton_gemm.runtime import compiler

BF16, F32 = torch.bfloat16, torch.float32
KINKS = [0.0, 1, -1, 2, 3, -3, -4, 6, 60, -60]


def floats(*shape, seed=0):
    return normal(*shape, dtype=F32, seed=seed)


def assert_exact(*arguments, **options):
    torch.testing.assert_close(*found_and_expected(*arguments, **options), rtol=0, atol=0)


@pytest.fixture
def launches(monkeypatch):
    """Those of the elementwise kernel that are prepared."""
    seen, describe = [], kernel.launch
    monkeypatch.setattr(kernel, "launch", lambda *x: seen.append(describe(*x)) or seen[-1])
    return seen


@pytest.mark.parametrize("name", [name for name in UNARY | SMOOTH if name != "casts"])
def test_each_slope_is_torchs_at_kinks_too(name):
    function = (UNARY | SMOOTH)[name]
    x = torch.cat([torch.linspace(-9, 9, 110), torch.tensor(KINKS)]).to(DEVICE)[None]
    found, expected = found_and_expected(function, x, given=[torch.ones_like(x)])
    rtol = 2e-5 if "**" in name else 5e-6
    torch.testing.assert_close(found, expected, rtol=rtol, atol=2e-6, equal_nan=True)

    # Here some functions differ from their steps, of which float64 takes torch's autograd.
    x = x.new_tensor([[math.nan, math.inf, -math.inf]])
    program, scalars, _ = traced(function, x)
    with torch.no_grad():
        found, expected = (
            gradients(program, scalars, [y], [torch.ones_like(y)], [True], F32)
            for y in (x, x.double())
        )
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("function", [*BINARY, torch.div, torch.pow, lambda x, y: x.clamp(max=y)])
def test_slopes_of_two_tensors_at_ties_and_infinities(function):
    values = torch.tensor([0, 1, -1, 2, 0.5, math.nan, math.inf, -math.inf], device=DEVICE)
    x, y = (x.contiguous() for x in torch.meshgrid(values, values, indexing="ij"))
    found, expected = found_and_expected(function, x, y, given=[torch.ones_like(x)])
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_a_cast_rounds_the_gradient_as_torchs_does():
    x = floats(4, 8)
    assert_exact(lambda x: x.to(BF16).float() + x.half().float(), x, given=[x], exact=F32)


@pytest.mark.parametrize("seed", range(12))
def test_random_functions(seed):
    draw = random.Random(seed)
    values_of = random_steps(draw, count=5, operands=5)

    def function(product, *others):
        values = values_of(product, *others)
        return values[-1] + product, values[-2] * 0.3

    shapes = (2, 9, 7), (7,), (2, 9, 1), draw.choice([(9, 7), (2, 1, 7), (9, 1)]), ()
    tensors = [floats(*x, seed=seed + i) for i, x in enumerate(shapes)]
    given = [floats(2, 9, 7, seed=50), floats(2, 9, 7, seed=51) if seed % 2 else None]
    found, expected = found_and_expected(function, *tensors, given=given)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("m", "n"), [(1, 1), (1, 9), (9, 1), (33, 136), (130, 8)])
def test_every_sum_at_any_size(m, n):
    shapes = (m, n), (m, n), (n,), (m, 1), (1,), (m, n)
    *tensors, given = (integers(*x, dtype=F32, seed=i) for i, x in enumerate(shapes))
    assert_exact(every_form, *tensors, given=[given])


@torch.no_grad()
@pytest.mark.parametrize(("m", "n"), [(0, 8), (8, 0)])
def test_empty_sums_are_zeros(m, n):
    program, scalars, _ = traced(torch.mul, floats(2, 2), floats(2))
    sources = [floats(m, n), floats(n)]
    found = gradients(program, scalars, sources, [floats(m, n)], [True, True], F32)
    torch.testing.assert_close(found, list(map(torch.zeros_like, sources)))


def test_more_partial_sums_than_are_loaded_at_once(monkeypatch):
    small = {"UNALIGNED_TILE": (8, 16, 1), "SUMMED_CHUNK_ROWS": 16, "_PARTIALS_IN_FLIGHT": 1}
    for name, value in small.items():
        monkeypatch.setattr(kernel, name, value)
    shapes = (35, 70), (35, 70), (70,), (35, 1), (), (35, 70)
    *tensors, given = (integers(*x, dtype=F32, seed=i) for i, x in enumerate(shapes))
    assert_exact(every_form, *tensors, given=[given])


@pytest.mark.parametrize(
    "placed",
    [
        lambda x: x[0, 0, 0].expand(x.shape),
        lambda x: x[0, 0].expand(x.shape),
        lambda x: among_nans(x, "t"),
        lambda x: among_nans(x, offset=1),
        lambda x: x.repeat(1, 1, 2)[..., ::2],
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    ],
)
def test_any_strides_and_dtypes(placed):
    x, given = (integers(2, 5, 16, dtype=BF16, seed=i) for i in range(2))
    scale, keep = among_nans(integers(1, 16))[0], integers(5, 16) > 0

    def function(x, scale, keep):
        return (x * scale).where(keep, 0)

    assert_exact(function, placed(x), scale, keep, given=[placed(given.float())])


def test_a_sum_is_rounded_once():
    given = torch.full((48, 8), 1 + 2.0**-9, device=DEVICE)
    given[1::2] = -1
    assert_exact(torch.add, integers(48, 8, dtype=BF16), integers(8, dtype=BF16), given=[given])


def test_what_is_unwanted_or_unused_is_none_and_a_plain_addend_is_not_copied():
    x, y, z, given = (floats(4, 8, seed=i) for i in range(4))
    program, scalars, sources = traced(lambda x, y, z: x * y.detach() + z, x, y, z)
    with torch.no_grad():
        found = gradients(program, scalars, sources, [given], [False, True, True], F32)
        assert gradients(program, scalars, sources, [None], [True] * 3, F32) == [None] * 3
    assert found[:2] == [None, None]
    assert found[2] is given


def capped_case(dtype=F32):
    x, bias, given = floats(4, 8), floats(8), floats(4, 8, seed=1)
    program, scalars, _ = traced(capped.function, x, bias, 3.0)

    def ours(x, bias, given):
        return gradients(program, scalars, [x, bias], [given], [True, True], dtype)

    def torchs(x, bias, given):
        return list(torch.func.vjp(lambda *x: capped.function(*x, 3.0), x, bias)[1](given))

    return ours, torchs, [y.to(dtype) for y in (x, bias, given)]


def second_derivative(function, *tensors):
    tensors = [x.detach().requires_grad_() for x in tensors]
    return torch.autograd.grad(sum(x.square().sum() for x in function(*tensors)), tensors)


@pytest.mark.parametrize(
    "way",
    [
        second_derivative,
        lambda f, *xs: torch.vmap(f)(*(torch.stack([x, -x]) for x in xs)),
        lambda f, *xs: torch.func.jvp(f, xs, xs),
        torch.no_grad()(lambda f, *xs: make_fx(f)(*xs)(*(-x for x in xs))),
    ],
)
def test_torch_runs_the_steps_where_they_must_be_seen(way, launches):
    ours, torchs, tensors = capped_case()
    torch.testing.assert_close(way(ours, *tensors), way(torchs, *tensors))
    assert not launches


@torch.no_grad()
def test_float64_keeps_its_precision():
    ours, torchs, tensors = capped_case(torch.float64)
    torch.testing.assert_close(ours(*tensors), torchs(*tensors), rtol=1e-12, atol=1e-12)


@torch.no_grad()
@pytest.mark.parametrize("is_spelt", [False, True])
def test_deriving_sees_none_of_the_callers_state_and_may_fail(is_spelt, monkeypatch, launches):
    ours, torchs, tensors = capped_case()
    expected = torchs(*tensors)
    monkeypatch.setattr(derivation, "backward_of", derivation.backward_of.__wrapped__)
    if not is_spelt:
        monkeypatch.delitem(aten_spellings._SPELLINGS, "tanh_backward")
    pack = mock.Mock(side_effect=lambda x: x)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x), torch.autocast(DEVICE, BF16):
        torch.testing.assert_close(ours(*tensors), expected)
    assert (len(launches), pack.called) == (is_spelt, not is_spelt)


@torch.no_grad()
def test_a_kernel_that_does_not_build_leaves_it_to_torch(monkeypatch):
    ours, torchs, tensors = capped_case()
    monkeypatch.setattr(runtime, "prepare", mock.Mock(side_effect=RuntimeError("no ptxas")))
    with pytest.warns(UserWarning, match="no ptxas"):
        torch.testing.assert_close(ours(*tensors), torchs(*tensors))


@torch.no_grad()
def test_a_freed_storage_is_refused():
    ours, _, (x, bias, given) = capped_case()
    bias.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="it was freed"):
        ours(x, bias, given)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("biases", ["linear", "gate", "up", "both", "neither"])
def test_built_in_epilogues(activation, biases, launches):
    x, weight, up, given = floats(2, 9, 8), floats(24, 8), floats(24, 8, seed=1), floats(2, 9, 24)
    bias = floats(24) if biases in ("linear", "gate", "both") else None
    up_bias = floats(24, seed=1) if biases in ("up", "both") else None
    layer, tensors = tg.gated_linear, (x, weight / 3, up / 3, bias, up_bias)
    if biases == "linear":
        layer, tensors = tg.linear, (x, weight / 3, bias)
    found = layer_gradients(layer, given, *tensors, activation=activation)
    doubles = [x if x is None else x.double() for x in (given, *tensors)]
    expected = layer_gradients(EAGER[layer], *doubles, activation=activation)
    torch.testing.assert_close(found, [x.float() for x in expected])
    if layer is tg.linear and activation is None:
        assert not launches
    else:
        (launch,) = launches
        assert len(launch.arguments["outputs"]) == sum(x is not None for x in tensors[1:])


@pytest.mark.parametrize("n", [16, 13])
def test_a_layer_has_one_binary_and_a_row_the_same_bits_for_any_rows(n, launches):
    x, given = normal(35, 8, dtype=BF16), normal(35, n, dtype=BF16)
    weights = [normal(*shape, dtype=BF16, seed=i) for i, shape in enumerate([(n, 8)] * 2 + [(n,)])]
    with tg.batch_invariant():
        first, *others = (
            layer_gradients(tg.gated_linear, y, x[-len(y) :], *weights)[0][-1]
            for y in (given, given[-1:], given[-2:].T.contiguous().T, given[-1].expand(3, n))
        )
    assert all(map(first.equal, others))
    assert len(set(map(compiler.variant_of, launches))) == 1
    assert elementwise.plan_for.cache_info().currsize == 4
