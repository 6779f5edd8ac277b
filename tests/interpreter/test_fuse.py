"""`tg.fuse`. The oracle is the function itself, in float64."""

import copy
import math
import pickle
import random
import re

import pytest
import torch
from torch.nn import functional

import triton_gemm as tg
from tests.fused import EPILOGUES, capped, grown, operands_for
from tests.support import DEVICE, H100, each_family, integers, normal, of_family, run_python
from triton_gemm import api
from triton_gemm.core import fallback
from triton_gemm.core.call import Call
from triton_gemm.core.lowering import lower
from triton_gemm.dispatch import plans
from triton_gemm.fused import purity, spellings, tracing
from triton_gemm.tuning import cost_model
from triton_gemm.tuning.workbench import Workbench

pytestmark = pytest.mark.usefixtures("no_fallback")
BF16 = torch.bfloat16

SIMPLE = """abs neg exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos erf floor ceil sigmoid
    tanh square reciprocal sign isnan isfinite logical_not zeros_like ones_like"""
ACTIVATIONS = "relu relu6 elu mish softplus logsigmoid hardtanh hardsigmoid leaky_relu"
UNARY = {
    **{name: getattr(torch, name) for name in SIMPLE.split()},
    **{name: getattr(functional, name) for name in ACTIVATIONS.split()},
    **{f"x ** {y}": lambda x, y=y: x**y for y in (0, 2, 3, 0.5, -0.5, -1, 1.5, 4, 5)},
    "1.5 ** x": lambda x: 1.5**x,
    "softplus, steeper": lambda x: functional.softplus(x, beta=2, threshold=5),
    "clamp": lambda x: x.clamp(-1, 2) + x.clamp(max=3) + x.clamp_min(min=-4),
    "reflected": lambda x: (1 - x) / 3 + 2 / x,
    "logic": lambda x: ((x > 1) & ~(x >= 5)) | ((x < -2) ^ (x <= -7)) + (x == 0),
    "casts": lambda x: x.half().float() - (+x).to(BF16).type_as(x) + x.bool(),
}
SMOOTH = {
    "gelu": functional.gelu,
    "gelu_tanh": torch.nn.GELU("tanh"),
    "silu": torch.nn.SiLU(),
    "hardswish": functional.hardswish,
}
BINARY = [
    torch.add, torch.sub, torch.mul, torch.maximum, torch.min,
    lambda x, y: x / (1 + y * y),
    lambda x, y: torch.add(x, y, alpha=0.5),
    lambda x, y: x.where(y > 0.3, -y),
    lambda x, y: torch.where(x < y, x, 0.25),
    lambda x, y: x.masked_fill(y < -0.3, 2.0),
    lambda x, y: x.clamp(min=y.detach()),
]  # fmt: skip
BOUNDED = [torch.tanh, torch.sin, torch.abs, torch.sigmoid, functional.elu, *SMOOTH.values()]


def random_steps(draw, count, operands):
    """A function of the product and the other operands, which returns every value on the way."""
    steps = [
        (draw.choice(BINARY), draw.choice(BOUNDED), draw.randrange(operands + i))
        for i in range(count)
    ]

    def values_of(product, *others):
        values = [*others, product]
        for binary, unary, other in steps:
            values.append(unary(binary(values[-1], values[other])))
        return values

    return values_of


def in_float64(function, a, b, *args):
    args = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    return function(a.double() @ b.double(), *args)


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def surely_fused(function, *args, **kwargs):
    """Or a test could pass with the function running by itself."""
    fused = tg.fuse(function)
    assert "fused_" in str(tg.explain(fused, *args, **kwargs))
    return fused(*args, **kwargs)


def on_values(function, x):
    """The product of a column and 1 is that column."""
    return surely_fused(function, x[:, None], x.new_ones(1, 1), precision="ieee")[:, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
@pytest.mark.parametrize("name", [*UNARY, *SMOOTH])
def test_each_operator_is_as_accurate_as_float32(name):
    function, tiny = (UNARY | SMOOTH)[name], torch.logspace(-12, 0, 25)
    special = torch.tensor([0, 1, -1, 60, -60] + [math.nan, math.inf, -math.inf] * (name in UNARY))
    x = torch.cat([torch.linspace(-9, 9, 190), tiny, -tiny, special]).to(DEVICE)
    found, expected = on_values(function, x), function(x if name == "casts" else x.double())
    assert found.dtype == function(x).dtype
    cancels = name in (*SMOOTH, "reflected", "clamp", "hardsigmoid", "sin", "cos")
    tolerances = {"rtol": 2e-5 if "**" in name else 5e-6, "atol": 2e-6 * cancels + 1e-37}
    torch.testing.assert_close(found, expected.to(found.dtype), equal_nan=True, **tolerances)


@pytest.mark.parametrize("seed", range(16))
def test_random_functions_and_their_gradients(seed):
    values_of = random_steps(random.Random(seed), count=4, operands=4)

    def function(product, *others):
        return values_of(product, *others)[-1] + product

    shapes = (2, 9, 12), (12, 7), (7,), (9, 1), (2, 9, 7)
    tensors = [normal(*x, dtype=torch.float32, seed=seed).requires_grad_() for x in shapes]
    gradient = normal(2, 9, 7, dtype=torch.float32)
    found, expected = (
        (y.float(), *torch.autograd.grad(y, tensors, gradient.to(y), materialize_grads=True))
        for y in (surely_fused(function, *tensors), in_float64(function, *tensors))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@each_family
@pytest.mark.parametrize("name", EPILOGUES)
def test_every_family_runs_it_and_rounds_once(family, name):
    fused, args = EPILOGUES[name], operands_for(name, 40, 72, 1096 if " " in family else 64)
    config = of_family(family, tg.configs(fused, *args))[0]
    found, expected = (
        surely_fused(fused.function, *args, config=config),
        in_float64(fused.function, *args),
    )
    for x, y in zip(as_tuple(found), as_tuple(expected), strict=True):
        assert x.dtype == BF16
        torch.testing.assert_close(x.double(), y, rtol=2**-8, atol=1e-4)


def test_numbers_cost_no_plan_and_outside_values_are_read_at_each_call():
    a, b, outside = integers(8, 16), integers(16, 8), {"gain": 2.0, "shift": integers(8)}
    fused = tg.fuse(
        lambda product, depth: product * outside["gain"] / math.sqrt(depth) + outside["shift"]
    )
    for seed, (gain, depth) in enumerate([(2.0, 4), (-3.0, 16)]):
        outside.update(gain=gain, shift=integers(8, seed=seed))
        assert fused(a, b, depth=depth).equal(fused.function(a @ b, depth))
    assert len(list(plans.held())) == 1


GAIN = 2.0


def test_a_function_that_names_only_operators_runs_again_when_a_value_changes(monkeypatch):
    a, shift, runs = integers(8, 8), 1.0, []

    def function(x, y, z, power=2):
        return torch.abs(x * GAIN + shift) ** power * y - z

    def check(*args):
        assert tg.fuse(function)(a, a, *args).equal(function(a @ a, *args))
        return len(runs)

    monkeypatch.setattr(tracing._Trace, "_follow", counted(tracing._Trace._follow, runs))
    monkeypatch.setattr(tracing, "_known", {})
    monkeypatch.setitem(globals(), "GAIN", 0.0)
    assert check(a, -a) == check(-a, a) == 1
    assert check(a, a) == 2
    assert check(a, a.float()) == 3
    shift = 3.0
    assert check(a, a) == 4
    function.__defaults__ = (3,)
    assert check(a, a) == 5
    monkeypatch.setitem(globals(), "GAIN", -0.0)
    assert check(a, a) == 6


def counted(function, calls):
    return lambda *args: calls.append(None) or function(*args)


def writing_outside(x):
    global GAIN
    GAIN = 2.0
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * random.random(),
        lambda x: x * torch.rand(()).item(),
        lambda x: x * x.shape[0],
        lambda x: x * FLOAT,
        lambda x: as_tuple(x),
        writing_outside,
        torch.nn.ReLU(),
    ],
)
def test_any_other_function_runs_at_every_call(function):
    assert purity.outside_values(function) is None


def test_a_value_from_an_earlier_call_is_refused():
    a, kept = integers(8, 8), []
    fused = tg.fuse(lambda x: kept.append(x) or x + kept[0])
    fused(a, a)
    with pytest.raises(ValueError, match="another call"):
        fused(a, a)


@pytest.mark.parametrize("divisor", [7, -0.0, 1e-40, 3e38, math.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_division_by_any_number(divisor):
    x = torch.tensor([0, 1e-30, -3, 1e38], device=DEVICE)
    expected = (x.double() / divisor).float()
    found = on_values(lambda y: y / divisor, x)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("name", ["soft cap", "mask", "two outputs"])
def test_a_quantised_weight_stays_packed(name):
    fused, (x, b, *args) = EPILOGUES[name], operands_for(name, 5, 64, 128)
    weight, x = tg.quantize(b.T, "int4"), x.requires_grad_()
    assert re.search(r"int4.*fused_", str(tg.explain(fused, x, weight.T, *args)))
    found, expected = (
        (y[-1], *torch.autograd.grad(y[-1].sum(), x))
        for y in (as_tuple(fused(x, w.T, *args)) for w in (weight, weight.dequantize()))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_other_quantised_layers(mode):
    x, dense = normal(2, 3, 128), normal(64, 128)
    fused, weight = tg.fuse(lambda x: x * 2), tg.quantize(dense, "int8")
    eight_bit = tg.quantize(dense, "int8", group_size=None, activations="int8")
    with mode():
        for y, w in (x, weight), (x[0, 0], weight), (x.float(), weight.float()), (x, eight_bit):
            torch.testing.assert_close(fused(y, w.t()), tg.linear(y, w) * 2)
        with torch.autocast(DEVICE, BF16):
            torch.testing.assert_close(fused(x, weight.mT), tg.linear(x, weight) * 2)


def test_any_other_use_of_a_transposed_weight_reads_its_values():
    weight = tg.quantize(normal(64, 128), "int4")
    found, expected = weight.T, weight.dequantize().T
    for use in torch.clone, torch.t, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)):
        assert use(found).equal(use(expected))
    assert found.tolist() == expected.tolist()
    with pytest.raises(RuntimeError, match="frozen"):
        found.mul_(2)


def test_the_cost_model_prices_the_steps_as_it_does_an_activation():
    a, b, bias, _ = operands_for("soft cap", 8, 8, 8)
    calls = [
        tg.fuse(lambda x, y: functional.gelu(x + y.exp())).examine(a, b, bias),
        Call.fused(a, b, bias, activation="gelu"),
        Call.fused(a, b, bias, activation="relu"),
    ]
    ours, gelu, relu = (
        next(cost_model.predictions(lower(grown(call, 4096)), H100))[1] for call in calls
    )
    assert relu < gelu < ours < 1.005 * gelu


def test_the_function_sees_tensors_with_the_real_shapes():
    def function(x, bias):
        assert isinstance(x, torch.Tensor)
        assert (x.shape, x.size(-1), x.ndim, bias.shape) == ((3, 5), 5, 2, (5,))
        assert (x.dtype, x.device) == (bias.dtype, bias.device)
        x += 0 if x.dim() == 2 else bias
        return x

    with pytest.raises(ValueError, match="cannot fuse add_"):
        tg.fuse(function)(integers(3, 8), integers(8, 5), integers(5))


def test_an_edited_function_is_another_epilogue():
    a = integers(8, 8)
    names = [
        api._examine(tg.fuse(function), (a, a), {}).problem.op
        for function in (lambda x: x.sin(), torch.sin, lambda x: x.cos())
    ]
    assert names[0] == names[1] != names[2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x + y.float(),
        lambda x, y: (x > y, x.half(), x * FLOAT),
        lambda x, y: [x.float() / 3, (x > 0) * 0.5],
    ],
)
def test_dtypes_are_torchs(function):
    a, y = integers(8, 8, dtype=BF16), integers(8, dtype=BF16)
    found, expected = surely_fused(function, a, a, y), function(a @ a, y)
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected)


FLOAT = integers(8, dtype=BF16)[0].float()  # with no dimensions, it does not widen a result


def test_autocast():
    a, b, bias = (
        x.float().requires_grad_() for x in (integers(8, 16), integers(16, 8), integers(8))
    )
    with torch.autocast(DEVICE, BF16):
        found, expected = capped(a, b, bias, 30.0), capped.function(a @ b, bias, 30.0)
        assert re.search("bf16.*fused_", str(tg.explain(capped, a, b, bias, 30.0)))
    torch.testing.assert_close(found, expected)
    found, expected = (torch.autograd.grad(y.sum(), (a, b, bias)) for y in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)


def test_gradients_of_one_result_of_two_and_of_a_batch_of_weights():
    fused = tg.fuse(lambda x, bias: (x * bias, x.relu(), x > 0))
    a, b, bias = (integers(*x).requires_grad_() for x in ((5, 8), (3, 8, 4), (4,)))
    for i in range(2):
        found, expected = (
            torch.autograd.grad(y[i].sum(), (a, b, bias), materialize_grads=True)
            for y in (fused(a, b, bias), fused.function(a @ b, bias))
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_what_no_epilogue_holds_runs_after_the_product(dtype):
    fused = tg.fuse(lambda x, y: x * y)
    a, large = integers(8, 8, dtype=dtype), torch.full((8,), 2**24 + 1, device=DEVICE)
    assert fused(a, a, large).equal(a @ a * large)
    assert tg.fuse(lambda x: (x / 3).long() | 1)(a, a).equal((a @ a / 3).long() | 1)
    assert fused(a[0], a, 2).equal(a[0] @ a * 2)
    assert fused(a, a, torch.tensor(3.0)).equal(a @ a * 3)
    with tg.batch_invariant():
        assert "fused" not in str(tg.explain(fused, a, a, 2))


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.floor())
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


@pytest.mark.parametrize("inner", [Doubling.apply, torch.no_grad()(lambda x: x * x.amax())])
def test_a_function_with_gradients_of_its_own(inner):
    fused, a = tg.fuse(lambda x: x + inner(x)), integers(8, 8).requires_grad_()
    found, expected = (
        torch.autograd.grad(y.sum(), a) for y in (fused(a, a), fused.function(a @ a))
    )
    assert found[0].equal(expected[0])


@pytest.mark.parametrize("sizes", [(0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 1, 1)])
def test_sizes_of_0_and_1(sizes):
    m, n, k = sizes
    a, b, bias = integers(m, k).requires_grad_(), integers(k, n), integers(n)
    fused = tg.fuse(lambda x, y: (x + y, x * 2))
    found, expected = fused(a, b, bias), fused.function(a @ b, bias)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y[1].sum(), a) for y in (found, expected)))


def changing_a_tensor(product, gain):
    scale = torch.ones(8, device=product.device)
    first = product * scale
    scale += 1
    return first * scale


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "function",
    [
        changing_a_tensor,
        lambda x, gain: x * torch.as_tensor(gain, dtype=torch.float32),
        lambda x, gain: x * torch.full((), gain, device=x.device),
    ],
)
def test_what_tracing_cannot_follow_runs_after_the_product(function, mode):
    a, gain = integers(8, 8).float(), torch.tensor(3.0, device=DEVICE).half()
    with mode():
        assert tg.fuse(function)(a, a, gain).equal(function(a @ a, gain))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.masked_fill(y == 0.1, 7),
        lambda x, y: (x.clamp(max=0.1) >= 0.1) | torch.greater(y, 0.1),
        lambda x, y: (x + 8192).to(x.dtype).float() - 8192,
    ],
)
def test_comparisons_and_casts_round_as_torchs_do(function, dtype):
    a, y = integers(8, 8, dtype=dtype), torch.full((8,), 0.1, dtype=dtype, device=DEVICE)
    assert surely_fused(function, a, a, y).equal(function(a @ a, y))


@pytest.mark.parametrize(
    "function",
    [
        *(UNARY[name] for name in ("abs", "clamp", *ACTIVATIONS.split())),
        lambda x: x.clamp(0, 1),
        lambda x: functional.elu(x, 2.0),
        lambda x: x.maximum(-x),
    ],
)
def test_slopes_at_the_kinks(function):
    x = torch.arange(-7.0, 8, device=DEVICE, requires_grad=True)
    found, expected = (
        torch.autograd.grad(y.sum(), x) for y in (on_values(function, x), function(x))
    )
    torch.testing.assert_close(found, expected)


def test_second_derivatives():
    a, bias = (normal(*x, dtype=torch.float32).requires_grad_() for x in ((8, 8), (8,)))

    def penalised(y):
        (slope,) = torch.autograd.grad(y.sum(), a, create_graph=True)
        return torch.autograd.grad(y.sum() + slope.square().sum(), (a, bias))

    results = surely_fused(capped.function, a, a, bias, 3.0), capped.function(a @ a, bias, 3.0)
    torch.testing.assert_close(*map(penalised, results), rtol=1e-4, atol=1e-4)


def test_only_results_with_a_slope_need_gradients():
    a = integers(8, 8).requires_grad_()
    results = surely_fused(lambda x: (x, x.detach(), (x > 0).half()), a, a)
    assert [x.requires_grad for x in results] == [True, False, False]


def test_as_a_method_with_a_keyword_b_and_pickled():
    class Layer:
        gain = 3

        @tg.fuse
        def forward(self, product, b):
            return self.gain * product + b

    a = integers(8, 8)
    assert Layer().forward(a, a, b=a).equal(3 * (a @ a) + a)
    assert pickle.loads(pickle.dumps(capped)) is capped
    assert pickle.loads(pickle.dumps(tg.fuse(torch.neg)))(a, a).equal(-(a @ a))


def test_compiled_and_mapped():
    a, b, bias = integers(2, 8, 16).float(), integers(16, 8).float(), integers(8).float()
    expected = capped.function(a @ b, bias, 30.0)
    compiled = torch.compile(
        lambda x: capped(x, b, bias, 30.0), fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(compiled(a), expected)
    torch.testing.assert_close(torch.vmap(lambda x: capped(x, b, bias, 30.0))(a), expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: x.softmax(-1), "fuse softmax"),
        (lambda x, y: torch.cat([x, x]), "fuse cat"),
        (lambda x, y: x - x.max(), "form of max"),
        (lambda x, y: x.max(0), "form of max"),
        (lambda x, y: x.T, "fuse T"),
        (lambda x, y: x + y[None], "fuse getitem"),
        (lambda x, y: x.add_(1), "fuse add_"),
        (lambda x, y: functional.relu(x, inplace=True), "form of relu"),
        (lambda x, y: functional.dropout(x), "fuse dropout"),
        (lambda x, y: x.div(2, rounding_mode="floor"), "form of div"),
        (lambda x, y: x * float(y), "as a number"),
        (lambda x, y: x if x > 0 else y, "a branch"),
        (lambda x, y: (x, y * 2), "each made from the product"),
        (lambda x, y: None, "must return a tensor"),
    ],
)
def test_what_is_not_pointwise_is_refused_by_name(function, message):
    with pytest.raises(ValueError, match=message):
        tg.fuse(function)(integers(8, 8), integers(8, 8), integers(8))


def test_an_input_that_does_not_broadcast():
    with pytest.raises(RuntimeError, match=r"an input of shape \(5,\) does not broadcast"):
        capped(integers(8, 8), integers(8, 8), integers(5), 30.0)


def test_each_spelling_is_one_of_torchs():
    homes = torch, functional, torch.Tensor, torch._C._nn, torch._C._special
    for name in spellings.SPELLINGS:
        assert any(hasattr(x, name) or hasattr(x, f"__{name}__") for x in homes), name


@pytest.mark.parametrize("name", EPILOGUES)
def test_the_tuner_can_check_it(name):
    seen = api._examine(EPILOGUES[name], operands_for(name, 40, 72, 64), {})
    bench = Workbench(seen.problem, seen.device, seen.where)
    assert bench.torchs_call() is None

    def runner(error):
        def run(tensors, out, scalars):
            call = seen.specs._replace(tensors=tensors, scalars=scalars).map(torch.Tensor.double)
            out.copy_(fallback.eager(call.map(lambda a: a * (1 + error), ("a",))))

        return run

    verdicts = bench.judge([bench.try_out(runner(error)) for error in (0, 0.02)])
    assert [verdict.right for verdict in verdicts] == [True, False]


def test_another_process_can_unpickle_its_problem(tmp_path):
    problem = api._examine(capped, operands_for("soft cap", 8, 8, 8), {}).problem
    (path := tmp_path / "problem").write_bytes(pickle.dumps(problem))
    program = f"import pickle; print(pickle.load(open({str(path)!r}, 'rb')).op)"
    assert run_python("-c", program).stdout.strip() == problem.op


def test_a_recording_says_that_it_leaves_them_out(tmp_path):
    with pytest.warns(UserWarning, match=r"tg\.fuse \(1\)"), tg.record(tmp_path / "shapes.csv"):
        capped(*operands_for("soft cap", 8, 8, 8))
