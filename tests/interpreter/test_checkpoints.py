"""A checkpoint's two passes may run under different modes, and must save the same tensors.

All operands are square, so that a tensor saved the wrong way round gives a wrong gradient.
"""

import itertools
import re
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import triton_gemm as tg
from tests.layers import EAGER
from tests.quantised import eager_grouped, offsets_of
from tests.support import DEVICE, integers, run_python
from triton_gemm import dispatch

pytestmark = pytest.mark.filterwarnings("ignore")

SIDE = 4
MATRIX, BATCH, ROW = (SIDE, SIDE), (SIDE, SIDE, SIDE), (SIDE,)


def both(op, **options):
    return partial(op, **options), partial(EAGER[op], **options)


def with_residual(op):
    return lambda x, weight, residual: op(x, weight, activation="relu", residual=residual)


def with_offsets(op):
    offsets = offsets_of([1, 0, 2, 1])
    return lambda a, b: op(a, b, offsets)


# Ours, torch's, and the shapes of the inputs.
PRODUCTS = {
    "mm": (*both(tg.mm), [MATRIX, MATRIX]),
    "bmm": (*both(tg.bmm), [BATCH, BATCH]),
    "matmul": (*both(tg.matmul), [BATCH, MATRIX]),
    "vector": (*both(tg.matmul), [MATRIX, ROW]),
    "addmm": (*both(tg.addmm, alpha=2), [MATRIX] * 3),
    "baddbmm": (*both(tg.baddbmm), [BATCH] * 3),
    "linear": (*both(tg.linear), [MATRIX, MATRIX, ROW]),
    "residual": (with_residual(tg.linear), with_residual(EAGER[tg.linear]), [MATRIX] * 3),
    "gated": (*both(tg.gated_linear, activation="relu"), [MATRIX] * 3),
    "grouped": (with_offsets(tg.grouped_mm), with_offsets(eager_grouped), [MATRIX, BATCH]),
}


def inside(context):
    def run(function, *arguments):
        with context():
            return function(*arguments)

    return run


def mapped(function, *arguments):
    """The product runs under the transform, though nothing of it is mapped."""
    return torch.vmap(lambda zero: function(*arguments) + zero)(torch.zeros(1, device=DEVICE))[0]


def compiled(function, *arguments):
    return torch.compile(function, backend="aot_eager")(*arguments)


# Each runs `function(*arguments)` in its own way.
WAYS = {
    "plain": lambda function, *arguments: function(*arguments),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "flop counter": inside(partial(FlopCounterMode, display=False)),
    "vmap": mapped,
    "dual level": inside(forward_ad.dual_level),
    "autocast": inside(partial(torch.autocast, DEVICE, torch.float16)),
    "compile": compiled,
}


def inputs_for(shapes, wanted=None):
    return [
        integers(*shape, seed=i).requires_grad_(wanted in (None, i))
        for i, shape in enumerate(shapes)
    ]


def gradients(function, inputs, forward, backward):
    result = forward(partial(checkpoint, function, use_reentrant=False), *inputs)
    wanted = [x for x in inputs if x.requires_grad]

    def differentiate(weights):
        found = torch.autograd.grad(result, wanted, weights.to(result.dtype))
        return torch.cat([x.flatten() for x in found])

    return backward(differentiate, integers(*result.shape, seed=9)).double()


@pytest.mark.usefixtures("without_the_interpreter")
@pytest.mark.parametrize("forward", WAYS)
@pytest.mark.parametrize("name", PRODUCTS)
def test_each_way_forward_with_each_way_backward(name, forward):
    torch.compiler.reset()
    ours, theirs, shapes = PRODUCTS[name]
    expected = gradients(theirs, inputs_for(shapes), WAYS["plain"], WAYS["plain"])
    for way, backward in WAYS.items():
        try:
            found = gradients(ours, inputs_for(shapes), WAYS[forward], backward)
        except RuntimeError as error:
            # torch cannot map a compiled function's backward, nor in older releases a checkpoint.
            if "vmap" not in (forward, way):
                raise
            with pytest.raises(RuntimeError, match=re.escape(str(error)[:60])):
                gradients(torch.sin, inputs_for([MATRIX]), WAYS[forward], backward)
        else:
            assert torch.equal(found, expected), way


@pytest.mark.usefixtures("without_the_interpreter")
@pytest.mark.parametrize("name", PRODUCTS)
def test_when_only_one_input_needs_a_gradient(name):
    ours, theirs, shapes = PRODUCTS[name]
    ways = [WAYS[way] for way in ("plain", "flop counter", "dual level")]
    for wanted in range(len(shapes)):
        expected = gradients(theirs, inputs_for(shapes, wanted), ways[0], ways[0])
        for pair in itertools.permutations(ways, 2):
            assert torch.equal(gradients(ours, inputs_for(shapes, wanted), *pair), expected)


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("rows", [32, 24])
def test_a_layer_that_is_counted_forward_and_not_backward(rows):
    x, weight = inputs_for([(32, 32), (rows, 32)])
    with FlopCounterMode(display=False):
        y = checkpoint(tg.linear, x, weight, use_reentrant=False)
    y.backward(gradient := integers(32, rows, seed=3))
    assert torch.equal(x.grad, gradient @ weight)


def test_likewise_on_a_cpu_where_torch_multiplies():
    script = """
import torch, triton_gemm as tg
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
x, weight, gradient = (torch.randn(8, 8, requires_grad=True) for _ in range(3))
with FlopCounterMode(display=False):
    y = checkpoint(tg.linear, x, weight, use_reentrant=False)
y.backward(gradient)
torch.testing.assert_close((x.grad, weight.grad), (gradient @ weight, gradient.T @ x))
"""
    run_python("-c", script, interpret=False)


aten = torch.ops.aten


@pytest.mark.parametrize("way", ["plain", "compile"])
@pytest.mark.parametrize(
    ("saved", "products"),
    [
        ([aten.mm.default, aten.addmm.default], 6),
        ([aten.addmm.default], 7),
        ([torch.ops.triton_gemm.product.default], 6),
        ([], 8),
    ],
    ids=["both", "addmm", "ours", "none"],
)
def test_selective_checkpointing_follows_a_policy_for_torchs_products(
    saved, products, way, monkeypatch
):
    layers = [torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8, False), torch.nn.Tanh()]
    model = torch.nn.Sequential(*layers).to(DEVICE)
    x = integers(2, 4, 8, dtype=torch.float32).requires_grad_()
    expected = torch.autograd.grad(model(x).sum(), [x, *model.parameters()])
    tg.convert(model)
    contexts = partial(create_selective_checkpoint_contexts, saved)

    calls, multiply = [], dispatch.multiply
    monkeypatch.setattr(dispatch, "multiply", lambda *args: calls.append(1) or multiply(*args))
    torch.compiler.reset()
    y = WAYS[way](lambda x: checkpoint(model, x, use_reentrant=False, context_fn=contexts), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), [x, *model.parameters()]), expected)
    assert len(calls) == products


def test_a_result_that_selective_checkpointing_saved_may_be_updated_in_place():
    x, weight = inputs_for([BATCH, MATRIX])
    contexts = partial(create_selective_checkpoint_contexts, [aten.mm.default])

    def block(linear):
        return linear(x, weight).add_(1).square()

    found = checkpoint(block, tg.linear, use_reentrant=False, context_fn=contexts)
    results = found, block(EAGER[tg.linear])
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in results))
