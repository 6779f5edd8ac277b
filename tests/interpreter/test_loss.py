"""`tg.linear_cross_entropy`, with chunks so small that every case has several."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import triton_gemm as tg
from tests.losses import assert_as_close_as_torch, eager, layer, ours, outcome, run_in_each_design
from tests.support import DEVICE, normal, run_python
from triton_gemm import dispatch
from triton_gemm.loss import logits, sums

pytestmark = pytest.mark.usefixtures("no_fallback")

BF16, FP16 = torch.bfloat16, torch.float16
SMALL = 40, 70, 24
each_route = pytest.mark.parametrize("reduction", ["sum", "none"])


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(logits, "CHUNK_BYTES", 1)
    monkeypatch.setattr(logits, "CHUNK_UNIT", 16)
    monkeypatch.setattr(sums, "FEWEST_TO_OVERLAY", 1024)
    monkeypatch.setattr(sums, "_ROW_UNIT", 8)


@pytest.fixture
def flops(monkeypatch):
    """Of each product that runs."""
    found = []

    def counting(call, plan, out, run=dispatch.run):
        found.append(plan.problem.flops)
        run(call, plan, out)

    monkeypatch.setattr(dispatch, "run", counting)
    return found


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (BF16, {}),
        (BF16, {"reduction": "sum", "softcap": 2.0, "temperature": 0.7}),
        (BF16, {"reduction": "none", "softcap": 2.0, "temperature": 1.5, "label_smoothing": 0.2}),
        (BF16, {"label_smoothing": 1.0}),
        (FP16, {}),
        (torch.float32, {"softcap": 2.0, "temperature": 0.7, "label_smoothing": 0.2}),
        (torch.float64, {"reduction": "none"}),
    ],
)
def test_it_is_as_close_to_float64_as_torch(dtype, options):
    assert_as_close_as_torch(layer(*SMALL, dtype, spread=2, bias=True), **options)


@pytest.mark.each_triton
@pytest.mark.parametrize("step", ["exponentials", "gradient", "adding", "rounding"])
def test_each_epilogue_follows_its_reference(step):
    run_in_each_design(step, "pointer", 37, 150, 200)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 2, 5), (9, 64, 8), (17, 129, 7), (33, 200, 16)])
def test_any_sizes(sizes):
    assert_as_close_as_torch(layer(*sizes, spread=3))


@each_route
@pytest.mark.parametrize(("spread", "offset"), [(100, 0), (1e9, 0), (1, -300), (3, 44)])
def test_logits_far_from_zero(spread, offset, reduction):
    """Blocks then have different shifts."""
    x, weight, bias, target = layer(12, 200, 16, spread=spread, bias=True)
    bias = torch.full_like(bias, offset).requires_grad_()
    assert_as_close_as_torch([x, weight, bias, target], reduction=reduction)


@pytest.mark.parametrize("mask", [-math.inf, -1e9, torch.finfo(BF16).min])
def test_a_bias_can_mask_whole_blocks(mask):
    x, weight, bias, target = layer(12, 200, 16, bias=True)
    bias.detach()[64:150] = mask
    found = assert_as_close_as_torch([x, weight, bias, target.clamp(max=63)])
    assert not found[2][64:150].any()


@each_route
def test_a_confident_token_keeps_its_small_loss_and_gradient(reduction):
    _, weight, _, target = layer(8, 100, 64, spread=1)
    x = (25 * weight.detach()[target.clamp(min=0)]).requires_grad_()
    tensors = [x, weight, None, target]
    found = outcome(ours, tensors, reduction=reduction)
    exact = outcome(eager, tensors, dtype=torch.float64, reduction=reduction)
    assert 0 < exact[0].sum() < 1e-3
    for mine, true in zip(found, exact, strict=True):
        assert (mine - true).norm() < 0.01 * true.norm()


def test_rows_that_are_no_target_keep_their_small_gradients():
    x, weight, bias, target = layer(20, 100, 16, bias=True)
    bias.detach()[70:] = -30
    tensors = [x, weight, bias, target.clamp(max=60)]
    mine, true = (
        outcome(f, tensors, dtype=d)[2][70:] for f, d in ((ours, None), (eager, torch.float64))
    )
    assert true.abs().max() < 1e-12
    assert (mine - true).norm() < 0.01 * true.norm()


@pytest.mark.parametrize(
    ("reduction", "frozen", "products"),
    [("mean", (), 3), ("mean", (1,), 2), ("mean", (0,), 2), ("none", (), 4), ("none", (1,), 3)],
)
def test_what_is_frozen_costs_no_product(reduction, frozen, products, flops):
    tensors = layer(*SMALL)
    for i in frozen:
        tensors[i].requires_grad_(False)
    assert_as_close_as_torch(tensors, reduction=reduction)
    assert sum(flops) == products * 2 * math.prod(SMALL)


def test_without_gradients_it_takes_one_product_and_gives_the_same_loss(flops):
    tensors = layer(*SMALL)
    with torch.no_grad():
        loss = ours(*tensors)
    assert sum(flops) == 2 * math.prod(SMALL)
    torch.testing.assert_close(loss, ours(*tensors).detach())


@each_route
@pytest.mark.parametrize("bad", [70, -1, 2**32 + 5, -(2**40)])
def test_a_target_out_of_range_gives_nans(bad, reduction):
    tensors = layer(5, 70, 8)
    tensors[3][3] = bad
    loss, of_x, of_weight = outcome(ours, tensors, reduction=reduction)
    assert loss.isnan().sum() == 1
    assert of_x.isnan().all(1).tolist() == [False, False, False, True, False]
    assert of_weight.isnan().all()


def test_a_cpu_raises_for_it_and_agrees_with_torch():
    script = """
import pytest, torch, triton_gemm as tg
x, weight, target = torch.randn(5, 8), torch.randn(7, 8), torch.arange(5)
expected = torch.nn.functional.cross_entropy(x @ weight.T, target)
torch.testing.assert_close(tg.linear_cross_entropy(x, weight, target), expected)
with pytest.raises(IndexError, match="target 7 is out of range for 7 classes"):
    tg.linear_cross_entropy(x, weight, target + 3)
"""
    run_python("-c", script, interpret=False)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("tokens", [0, 4])
def test_with_no_token_that_counts_it_follows_torch(tokens, reduction):
    x, weight, bias, target = layer(tokens, 20, 8, bias=True)
    tensors, options = (
        [x, weight, bias, target * 0 + 3],
        {"ignore_index": 3, "reduction": reduction},
    )
    found, expected = (outcome(f, tensors, **options) for f in (ours, eager))
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_a_nan_stays_in_its_token():
    x, weight, _, target = layer(6, 70, 8)
    x.detach()[1, 0] = x.detach()[2, 0] = math.nan  # the second is ignored
    losses = ours(x, weight, None, target, reduction="none")
    assert losses.isnan().tolist() == [False, True, False, False, False, False]


def test_batches_views_and_other_target_dtypes():
    x, weight, _, target = layer(12, 70, 8)
    expected = outcome(ours, [x, weight, None, target], reduction="none")

    def on_views(x, weight, bias, target, **options):
        x, target = x.view(3, 4, 8).transpose(0, 1), target.view(3, 4).T.int()
        return ours(x, weight.T.contiguous().T, bias, target, **options).T.flatten()

    found = outcome(on_views, [x, weight, None, target], reduction="none")
    torch.testing.assert_close(found, expected)


def test_a_scaled_loss_and_a_second_backward():
    tensors = layer(20, 70, 8)
    once = outcome(ours, tensors)[1:]
    loss = ours(*tensors)
    for factor, is_kept in ((0.3, True), (1, True), (4, False)):
        found = torch.autograd.grad(loss * factor, tensors[:2], retain_graph=is_kept)
        expected = tuple((x.float() * factor).to(BF16) for x in once)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_hook_may_unpack_any_strides():
    tensors = layer(20, 70, 8, bias=True)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: torch.stack([x, x], -1)[..., 0], lambda x: x
    ):
        found = outcome(ours, tensors, 3)
    torch.testing.assert_close(found, outcome(ours, tensors, 3), rtol=0, atol=0)


def test_fp16_keeps_small_gradients_with_no_loss_scale():
    x, weight, bias, target = layer(40, 70, 16, FP16, bias=True)
    bias.detach()[50:] = -14
    tensors = [x * 1000, weight / 1000, bias, target.clamp(max=40)]
    mine, true = (
        outcome(f, tensors, dtype=d)[2][50:] for f, d in ((ours, None), (eager, torch.float64))
    )
    assert (mine - true).norm() < 0.01 * true.norm()


def test_forward_mode_and_then_backward():
    x, weight, _, target = tensors = layer(6, 20, 8)
    with forward_ad.dual_level():
        loss, tangent = forward_ad.unpack_dual(
            ours(forward_ad.make_dual(x, x.detach()), weight, None, target)
        )
    (found,), expected = (
        torch.autograd.grad(loss, x),
        outcome(eager, tensors, dtype=torch.float64)[1],
    )
    assert (found - expected).norm() < 0.01 * expected.norm()
    torch.testing.assert_close(tangent.double(), (expected * x).sum(), rtol=1e-3, atol=1e-4)


def test_numpy_numbers_as_options():
    tensors = layer(6, 20, 8)
    found = ours(*tensors, temperature=np.float32(2), ignore_index=np.int64(-100))
    assert torch.equal(found, ours(*tensors, temperature=2))


def test_fp16_gradients_follow_the_loss_scale():
    x, weight, _, target = layer(20, 70, 8, FP16)
    assert_as_close_as_torch([x * 1e-4, weight, None, target], factor=2**14)


@each_route
def test_second_derivatives(reduction):
    def penalty(function):
        def of(x, weight, bias, target):
            loss = function(x, weight, bias, target, reduction=reduction).sum()
            return torch.autograd.grad(loss, x, create_graph=True)[0].double().square().sum()

        return of

    tensors = layer(6, 20, 8)
    found = outcome(penalty(ours), tensors)
    for mine, true in zip(
        found, outcome(penalty(eager), tensors, dtype=torch.float64), strict=True
    ):
        assert (mine - true).norm() < 0.02 * true.norm()


def test_autocast_and_a_checkpoint():
    tensors = layer(20, 70, 8, torch.float32, bias=True)
    expected = outcome(ours, tensors, dtype=BF16)
    with torch.autocast(DEVICE, BF16):
        found = outcome(lambda *x: checkpoint(ours, *x, use_reentrant=False), tensors)
    torch.testing.assert_close(found, tuple(x.float() for x in expected), rtol=0, atol=0)


@each_route
def test_compiled_with_any_number_of_tokens(reduction):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (20, 9):
        tensors = layer(tokens, 70, 8, bias=True)
        found, expected = (
            outcome(f, tensors, 0.3, reduction=reduction, softcap=5.0) for f in (compiled, ours)
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_transforms_and_export_take_the_plain_route():
    x, weight, _, target = tensors = layer(6, 20, 8)
    expected = outcome(ours, tensors)
    found = torch.func.grad(lambda x: ours(x, weight, None, target))(x)
    assert (found - expected[1]).norm() < 0.01 * found.norm()

    class Head(torch.nn.Module):
        def forward(self, x, weight, target):
            return ours(x, weight, None, target)

    inputs = x.detach(), weight.detach(), target
    tokens = {0: torch.export.Dim("tokens")}
    program = torch.export.export(Head(), inputs, dynamic_shapes=(tokens, None, tokens))
    assert "triton_gemm.cross_entropy" not in str(program.graph)
    torch.testing.assert_close(program.module()(*inputs), expected[0])
    x, weight, _, target = layer(40, 20, 8)
    torch.testing.assert_close(program.module()(x, weight, target), ours(x, weight, None, target))


def test_a_quantised_weight_is_frozen():
    x, weight, _, target = layer(6, 64, 128)
    quantised = tg.quantize(weight.detach(), "int8")
    found = outcome(lambda x, _, __, t: ours(x, quantised, None, t), [x, None, None, target])
    expected = outcome(ours, [x, quantised.dequantize(), None, target])
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_tokens_loss_is_batch_invariant():
    x, weight, _, target = layer(40, 200, 24)
    with torch.no_grad(), tg.batch_invariant():
        whole = ours(x, weight, None, target, reduction="none")
        assert torch.equal(
            whole[19:20], ours(x[19:20], weight, None, target[19:20], reduction="none")
        )


def test_a_recording_says_what_it_leaves_out(tmp_path):
    with pytest.warns(match="tg.linear_cross_entropy"), tg.record(tmp_path / "shapes.csv"):
        ours(*layer(20, 64, 8))


def test_a_transformers_like_head_with_tied_weights():
    embedding = torch.nn.Embedding(70, 16).to(DEVICE, BF16)
    twin, tokens = copy.deepcopy(embedding), torch.arange(21, device=DEVICE)
    for table, function in ((embedding, ours), (twin, eager)):
        function(table(tokens[:-1]) / 4, table.weight, None, tokens[1:]).backward()
    assert (embedding.weight.grad - twin.weight.grad).norm() < 0.02 * twin.weight.grad.norm()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"reduction": "avg"}, ValueError, "reduction must be one of"),
        ({"label_smoothing": 1.5}, ValueError, "from 0 to 1, but got 1.5"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"temperature": math.nan}, ValueError, "temperature must be positive"),
        ({"temperature": torch.ones(())}, TypeError, "a number for temperature"),
        ({"ignore_index": None}, TypeError, "an int for ignore_index"),
        ({"target": [0, 1]}, TypeError, "a tensor for target"),
        ({"target": lambda t: t[1:]}, RuntimeError, r"of shape \(4,\), but got torch.int64"),
        ({"target": lambda t: t.float()}, RuntimeError, "integer class indices"),
        ({"target": lambda t: t.to("meta")}, RuntimeError, "target is on meta"),
        ({"linear_weight": lambda w: w.T}, RuntimeError, r"got \(4, 8\) and \(8, 6\)"),
        ({"linear_weight": lambda w: w[:0]}, RuntimeError, "at least one row"),
        ({"linear_weight": lambda w: w.float()}, RuntimeError, "bfloat16 and torch.float32"),
        ({"linear_bias": normal(5, dtype=BF16)}, RuntimeError, r"linear_bias of shape \(6,\)"),
    ],
)
def test_bad_input_is_refused_by_name(changes, error, message):
    x, weight, _, target = layer(4, 6, 8)
    given = {"input": x, "linear_weight": weight, "target": target}
    given |= {name: x(given[name]) if callable(x) else x for name, x in changes.items()}
    with pytest.raises(error, match=message):
        tg.linear_cross_entropy(**given)
