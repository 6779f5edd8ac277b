"""A repeated call skips reading its tensors' layouts, and nothing else."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import triton_gemm as tg
from tests.layers import eager_linear
from tests.support import DEVICE, SMALL_CONFIG, assert_exact, config_of, integers, save_record
from triton_gemm import dispatch, runtime
from triton_gemm.core import rules
from triton_gemm.dispatch import planning, plans
from triton_gemm.internals import torch_internals
from triton_gemm.workloads.shapes import read_shapes


@pytest.fixture
def long_way(monkeypatch):
    monkeypatch.setattr(plans, "find_by_layout", spy := mock.Mock(wraps=plans.find_by_layout))
    return spy


def operands(seed=0):
    return integers(24, 24, seed=seed), integers(24, 24, seed=seed + 9)


def repeat(function, *args, **options):
    """Once to plan, and once to be remembered."""
    for _ in range(2):
        function(*args, **options)


def test_the_third_call_takes_it_with_its_own_tensors(long_way):
    for seed in range(4):
        (a, b), bias = operands(seed), integers(24, seed=seed)
        assert_exact(tg.mm(a, b), a, b)
        assert_exact(tg.mm(a.T, b), a.T, b)
        assert_exact(tg.linear(a, b, bias) - bias, a, b.T)
        assert_exact(tg.addmm(a.clone(), a, b) - a, a, b)
    assert long_way.call_count == 2 * 4


def test_so_do_a_trained_layers_three_products(long_way):
    for seed in range(4):
        x, weight = (tensor.requires_grad_() for tensor in operands(seed))
        tg.linear(x, weight).backward(gradient := integers(24, 24, seed=seed + 5))
        assert_exact(x.grad, gradient, weight)
        assert_exact(weight.grad, gradient.T, x)
    assert long_way.call_count == 2 * 3


def layers_gradients(seed, *, frozen=None, gradient=None, **options):
    """Ours and torch's, for a batch of sequences."""
    tensors = integers(2, 8, 24, seed=seed), integers(16, 24, seed=seed), integers(16, seed=seed)
    leaves = [x.requires_grad_() for i, x in enumerate(tensors) if i != frozen]
    gradient = integers(2, 8, 16, seed=seed) if gradient is None else gradient
    return [
        torch.autograd.grad(linear(*tensors), leaves, gradient, **options)
        for linear in (tg.linear, torch.nn.functional.linear)
    ]


@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_a_layers_backward_comes_to_look_for_no_plans(frozen, monkeypatch):
    for seed in range(5):
        monkeypatch.setattr(plans, "key_of", lookups := mock.Mock(wraps=plans.key_of))
        torch.testing.assert_close(*layers_gradients(seed, frozen=frozen), rtol=0, atol=0)
    assert lookups.call_count == 1  # forward's


@pytest.mark.parametrize("autocast", [False, True])
def test_so_does_each_kind_of_layer_that_shares_a_plan(autocast, monkeypatch):
    """The first has an input with no gradient, and the last gets a gradient that is broadcast."""
    plain = torch.nn.Sequential(*[torch.nn.Linear(16, 16) for _ in range(4)]).to(DEVICE)
    for seed, x in enumerate(plain.parameters()):
        x.data = integers(*x.shape, dtype=torch.float32, seed=seed).sign()
    plain[1].requires_grad_(False)
    plain.to(torch.float32 if autocast else torch.float16)

    def gradients(model):
        with torch.autocast(DEVICE, torch.float16, enabled=autocast):
            loss = model(integers(8, 16).sign()).sum()
        return torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad])

    expected, converted = gradients(plain), tg.convert(plain)
    for _ in range(4):
        monkeypatch.setattr(plans, "key_of", lookups := mock.Mock(wraps=plans.key_of))
        torch.testing.assert_close(gradients(converted), expected, rtol=0, atol=0)
    assert lookups.call_count == 4  # forward's


def test_a_weight_that_is_freed_before_a_warm_backward_is_refused():
    for seed in range(4):
        layers_gradients(seed)
    x, weight = integers(2, 8, 24).requires_grad_(), integers(16, 24).requires_grad_()
    y = tg.linear(x, weight, integers(16).requires_grad_())
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="it was freed"):
        y.backward(integers(2, 8, 16))


def test_but_not_for_a_backward_that_differs(tmp_path):
    for seed in range(4):
        layers_gradients(seed)
    for options in (
        {"frozen": 0},
        {"frozen": 1},
        {"gradient": integers(2, 16, 8).mT},
        {"gradient": integers(1).expand(2, 8, 16)},
        {"gradient": integers(257)[1:].view(2, 8, 16)},
    ):
        torch.testing.assert_close(*layers_gradients(7, **options), rtol=0, atol=0)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous().mT, lambda x: x):
        torch.testing.assert_close(*layers_gradients(8), rtol=0, atol=0)
    ours, _ = layers_gradients(9, create_graph=True)
    assert ours[0].requires_grad
    with tg.record(tmp_path / "shapes.csv"):
        layers_gradients(9)
    assert [case.count for case in read_shapes(tmp_path / "shapes.csv")] == [2, 2, 2]


def test_a_call_without_gradients_does_not_speak_for_one_with_them():
    tensors = [*operands(), integers(24)]
    for i, tensor in enumerate(tensors):
        args = [*tensors[:i], tensor.detach().requires_grad_(), *tensors[i + 1 :]]
        with torch.no_grad():
            repeat(tg.linear, *args)
        assert tg.linear(*args).requires_grad


@pytest.mark.parametrize("change", ["a record", "deterministic algorithms"])
def test_it_ends_when_its_plan_does(change, long_way, request):
    a, b = operands()
    repeat(tg.mm, a, b)
    if change == "a record":
        save_record(a, b, SMALL_CONFIG)
        planning.current_records()
    else:
        request.getfixturevalue("deterministic")
    tg.mm(a, b)
    assert long_way.call_count == 3


def test_a_recording_sees_it(tmp_path):
    repeat(tg.mm, *operands())
    with tg.record(tmp_path / "shapes.csv"):
        repeat(tg.mm, *operands())
    assert [case.count for case in read_shapes(tmp_path / "shapes.csv")] == [2]


def test_with_no_room_for_scratch_another_route_runs(monkeypatch):
    scratch, allocator = mock.Mock(), runtime.allocator

    def with_our_scratch(spec, where):
        if spec.dtype != torch.uint8:
            return allocator(spec, where)
        scratch.side_effect = allocator(spec, where)
        return scratch

    monkeypatch.setattr(runtime, "allocator", with_our_scratch)
    a, b = integers(8, 2048), integers(2048, 16)
    config = config_of("pointer split", a, b)
    repeat(tg.mm, a, b, config=config)
    scratch.side_effect = torch.OutOfMemoryError
    with pytest.warns(UserWarning, match="no room for its scratch"):
        assert_exact(tg.mm(a, b, config=config), a, b)


def test_they_are_bounded_and_hold_no_tensors(monkeypatch):
    monkeypatch.setattr(plans, "MAX_KEYS", 3)
    monkeypatch.setattr(plans, "_MAX_PLANS", 2)
    b, seen = integers(8, 8), []
    for m in range(2, 7):
        for pitch in (8, 16, 24):
            a = integers(m, pitch)[:, :8]
            repeat(tg.mm, a, b)
            seen.append(weakref.ref(a))
    del a
    gc.collect()
    assert [len(alike) for alike in plans._plans.values()] == [2, 2, 2]
    assert [tensor() for tensor in seen] == [None] * len(seen)


def test_a_torch_without_the_guard_goes_the_long_way(monkeypatch, long_way):
    monkeypatch.setattr(torch_internals, "_TensorGuards", None)
    a, b = operands()
    repeat(tg.mm, a, b)
    assert_exact(tg.mm(a, b), a, b)
    assert long_way.call_count == 3


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_layer_with_an_activation_has_both_fast_starts(activation, monkeypatch):
    def gradients(linear, seed, wanted=slice(3), shape=(2, 8, 16)):
        shapes = (2, 8, 24), (16, 24), (16,), shape
        *tensors, residual = everything = [integers(*x, seed=seed).float() for x in shapes]
        leaves = [x.requires_grad_() for x in everything[wanted]]
        residual = residual if activation == "gelu" else None
        y = linear(*tensors, activation=activation, residual=residual)
        return y, *torch.autograd.grad(y, leaves, integers(2, 8, 16, seed=seed).float())

    for seed in range(6):
        monkeypatch.setattr(rules, "check", checks := mock.Mock(wraps=rules.check))
        monkeypatch.setattr(dispatch, "multiply", products := mock.Mock(wraps=dispatch.multiply))
        torch.testing.assert_close(gradients(tg.linear, seed), gradients(eager_linear, seed))
    assert (checks.call_count, products.call_count) == (0, 1)  # forward's
    if activation == "gelu":
        only_residual = (gradients(f, 7, slice(3, 4)) for f in (tg.linear, eager_linear))
        torch.testing.assert_close(*only_residual)
        with pytest.raises(RuntimeError, match="broadcast"):
            gradients(tg.linear, 7, shape=(5,))
