"""torch.compile, torch.export, and the other tools that see the operator."""

import functools
import io

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import triton_gemm as tg
from tests.layers import eager_gated, eager_linear
from tests.quantised import INT8, Scaled, eager_grouped, offsets_of
from tests.support import DEVICE, integers, normal
from triton_gemm.dispatch import plans
from triton_gemm.ops.product import PRODUCT

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("no_fallback")]

# On a CPU, Inductor would spend its time building C++ for the elementwise steps.
BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def floats(*shape, seed=0):
    return normal(*shape, dtype=torch.float32, seed=seed).requires_grad_()


class Block(torch.nn.Module):
    def __init__(self, linear=tg.linear, gated=tg.gated_linear):
        super().__init__()
        self.linear, self.gated = linear, gated
        shapes = [(24, 16), (24, 16), (16, 24), (16,)]
        self.weights = torch.nn.ParameterList(floats(*s, seed=i) / 4 for i, s in enumerate(shapes))

    def forward(self, x):
        gate, up, down, bias = self.weights
        return self.linear(self.gated(x, gate, up), down, bias, activation="gelu", residual=x)


def assert_trains_as_eager_code(program, parameters, x):
    def outcome(function, parameters):
        result = function(x)
        return result.clone(), torch.autograd.grad(result.sin().sum(), [x, *parameters])

    eager = Block(eager_linear, eager_gated)
    expected = outcome(eager, eager.parameters())
    torch.testing.assert_close(outcome(program, parameters), expected, rtol=1e-4, atol=1e-4)


def test_one_graph_serves_every_size_with_that_sizes_choice():
    block = Block()
    compiled = torch.compile(block, backend=BACKEND, fullgraph=True, dynamic=True)
    assert_trains_as_eager_code(compiled, block.parameters(), floats(2, 35, 16))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_as_eager_code(compiled, block.parameters(), floats(2, 4, 16))
    assert {plan.problem.m for plan in plans.held()} >= {70, 8}


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_cuda_graphs():
    block = Block()
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    skipped = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_trains_as_eager_code(compiled, block.parameters(), floats(64, 16, seed=seed))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skipped


def test_compiled_autograd():
    block, x = Block(), floats(2, 5, 16)
    loss = tg.linear(block(x), block.weights[0]).sin().sum()
    expected = torch.autograd.grad(loss, [x, *block.weights], retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close([each.grad for each in (x, *block.weights)], expected)


def test_checkpointing():
    block = Block()
    recomputed = functools.partial(checkpoint, block, use_reentrant=False)
    assert_trains_as_eager_code(recomputed, block.parameters(), floats(2, 5, 16))


def test_inductor_with_out_scalars_and_a_config():
    def update(total, a, b):
        tg.addmm(total, a, b, beta=2, alpha=0.5, out=total, config=config)

    a, b, total = integers(8, 16), integers(16, 8), integers(8, 8, dtype=torch.float32)
    config, expected = tg.configs(tg.addmm, total, a, b, out=total)[-1], 2 * total + (a @ b) / 2
    torch.compile(update, fullgraph=True, backend=BACKEND)(total, a, b)
    assert torch.equal(total, expected)


def test_autocast_and_transforms_inside_a_compiled_function():
    def per_sample(weight, x):
        def loss(weight, row):
            with torch.autocast(DEVICE, torch.bfloat16):
                return tg.linear(row, weight).float().sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(weight, x)

    weight, x = integers(5, 8, dtype=torch.float32), integers(3, 8, dtype=torch.float32)
    result = torch.compile(per_sample, fullgraph=True, backend=BACKEND)(weight, x)
    assert torch.equal(result, x[:, None].expand(3, 5, 8))


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_follows_the_modes_of_its_forward_call(compiled):
    program = torch.compile(tg.linear, backend=BACKEND, fullgraph=True) if compiled else tg.linear

    def were_invariant():
        found = {bool(plan.problem.split_length) for plan in plans.held()}
        plans.drop()
        return found

    x, weight = floats(4, 8), floats(6, 8)
    outside = program(x, weight)
    assert were_invariant() == {False}
    with tg.batch_invariant():
        inside = program(x, weight)
        assert were_invariant() == {True}
        outside.sum().backward()
        assert were_invariant() == {False}
    inside.sum().backward()
    assert were_invariant() == {True}


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_loaded_and_trained(strict):
    rows = {"x": {0: torch.export.Dim("rows")}}
    exported = torch.export.export(Block(), (floats(4, 16),), dynamic_shapes=rows, strict=strict)
    assert [node.target for node in exported.graph.nodes].count(PRODUCT) == 2
    torch.export.save(exported, file := io.BytesIO())
    file.seek(0)
    module = torch.export.load(file).module()
    with tg.batch_invariant():
        assert_trains_as_eager_code(module, module.parameters(), floats(9, 16))
    assert all(plan.problem.split_length for plan in plans.held())


@pytest.mark.parametrize(
    "rest",
    [
        lambda: (None, None, None, None, None, 1.0, 1.0, None, None, None, None, False),
        lambda: (
            floats(5),
            floats(3, 5),
            None,
            None,
            "gelu",
            0.5,
            2.0,
            None,
            "ieee",
            None,
            0,
            False,
        ),
        lambda: (None, None, floats(4, 5, seed=1), floats(5), "silu", 1.0, 1.0, *[None] * 4, True),
    ],
    ids=["plain", "epilogue", "gated"],
)
def test_opcheck(rest):
    outcomes = torch.library.opcheck(PRODUCT, (floats(2, 3, 4), floats(4, 5), *rest()))
    assert set(outcomes.values()) == {"SUCCESS"}


def test_meta_and_fake_tensors_launch_nothing():
    def gradient_shape(block, where):
        x = torch.empty(2, 3, 16, device=where, requires_grad=True)
        return torch.autograd.grad(block(x).sum(), x)[0].shape

    block = Block()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert gradient_shape(block, DEVICE) == (2, 3, 16)
    assert gradient_shape(block.to("meta"), "meta") == (2, 3, 16)
    assert not plans._plans


def test_flops_are_counted_as_torch_counts_them():
    def flops(block):
        with FlopCounterMode(display=False) as counter:
            block(floats(2, 3, 16)).sum().backward()
        return counter.get_total_flops()

    assert flops(Block()) == flops(Block(eager_linear, eager_gated)) == 9 * 2 * 6 * 16 * 24


def quantised_block(x, weight, scale_x, scale_weight, experts, offsets):
    hidden = tg.scaled_mm(x, weight, scale_x, scale_weight, out_dtype=torch.float16)
    return tg.grouped_mm(hidden, experts, offsets), tg.mm(x, weight, out_dtype=torch.int32)


def quantised_inputs(m, form="block"):
    call = Scaled(form, m, 16, 136, (INT8, INT8))
    tensors = (x.clone() for x in (call.a, call.b, *call.scales))
    return *tensors, integers(2, 16, 8).requires_grad_(), offsets_of([m // 3, m // 2])


def assert_same_with_gradients(program, inputs):
    def outcome(function):
        results = function(*inputs)
        return *(x.clone() for x in results), torch.autograd.grad(results[0].sum(), inputs[4])

    torch.testing.assert_close(outcome(program), outcome(quantised_block), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["row", "block"])
def test_quantised_and_grouped_products_in_one_graph_for_every_size(form):
    compiled = torch.compile(quantised_block, backend=BACKEND, fullgraph=True, dynamic=True)
    assert_same_with_gradients(compiled, quantised_inputs(21, form))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_with_gradients(compiled, quantised_inputs(35, form))


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_quantised_and_grouped_products_in_cuda_graphs():
    compiled = torch.compile(quantised_block, fullgraph=True, mode="reduce-overhead")
    skipped = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for first in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_with_gradients(compiled, (*quantised_inputs(21)[:5], offsets_of([first, 9])))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skipped


@pytest.mark.parametrize("strict", [False, True])
def test_quantised_and_grouped_products_are_exported(strict):
    class Quantised(torch.nn.Module):
        def forward(self, *inputs):
            return quantised_block(*inputs)

    inputs = quantised_inputs(21)
    assert_same_with_gradients(
        torch.export.export(Quantised(), inputs, strict=strict).module(), inputs
    )


def through_duals(function, x, change):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, change))).tangent


def through_jvp(function, x, change):
    return torch.func.jvp(function, (x,), (change,))[1]


def of_the_gradient(function, x, change):
    return through_jvp(torch.func.grad(lambda x: (function(x) * x).sum()), x, change)


@pytest.mark.parametrize("backend", ["eager", BACKEND])
@pytest.mark.parametrize("tangent", [through_duals, through_jvp, of_the_gradient])
def test_forward_mode_inside_a_compiled_function(tangent, backend):
    x, change, b = integers(8, 8), integers(8, 8, seed=1), integers(2, 8, 8)
    weight, offsets = b[0].clone(), offsets_of([3, 4])

    def ours(x):
        return tg.linear(x, weight, activation="relu") + tg.grouped_mm(x, b, offsets) + x

    def eager(x):
        return eager_linear(x, weight, activation="relu") + eager_grouped(x, b, offsets) + x

    compiled = torch.compile(lambda x, y: tangent(ours, x, y), backend=backend, fullgraph=True)
    assert torch.equal(compiled(x, change), tangent(eager, x, change))
    assert forward_ad._current_level == -1
