"""Under autocast a weight is cast once for each region, as in torch."""

import copy
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import triton_gemm as tg
from tests.support import DEVICE, integers

pytestmark = pytest.mark.usefixtures("no_fallback")


def region(**options):
    return torch.autocast(DEVICE, torch.bfloat16, **options)


def weight():
    return torch.nn.Parameter(integers(8, 8, dtype=torch.float32, seed=1))


X = integers(2, 8, dtype=torch.bfloat16)


def saved_bytes(layer, calls, **options):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        x = X.clone().requires_grad_()
        with region(**options):
            total = sum(layer(x) for _ in range(calls))
    total.sum().backward()
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in saved}
    return sum(storages.values())


@pytest.mark.parametrize("mode", [nullcontext, lambda: FlopCounterMode(display=False)])
@pytest.mark.parametrize("cache_enabled", [True, False])
def test_a_layer_that_is_called_again_and_again_saves_what_torchs_does(cache_enabled, mode):
    plain = torch.nn.Linear(8, 8, device=DEVICE)
    converted = tg.convert(copy.deepcopy(plain))
    with mode():
        found = [saved_bytes(layer, 5, cache_enabled=cache_enabled) for layer in (plain, converted)]
    assert found[0] == found[1]
    assert torch.equal(plain.weight.grad, converted.weight.grad)


def test_a_cast_lasts_until_the_outermost_region_ends():
    w = weight()

    def saved_weight():
        result = tg.mm(X.clone().requires_grad_(), w)
        return result.grad_fn.saved_tensors[1]._base  # it saves the transpose

    gc.disable()
    try:
        with region():
            with region():
                cast = weakref.ref(saved_weight())
            assert saved_weight() is cast()
        assert cast() is None
    finally:
        gc.enable()


def test_a_weight_that_has_changed_is_cast_again():
    w = weight()
    with region():
        before = tg.mm(X, w)
        with torch.no_grad():
            w.mul_(2)
        assert torch.equal(tg.mm(X, w), 2 * before)
    w.data.mul_(2)  # which its version does not show
    with region():
        assert torch.equal(tg.mm(X, w), 4 * before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cast_with_no_gradient_is_not_used_for_training(mode):
    w = weight()
    with region():
        with mode():
            tg.mm(X, w)
        tg.mm(X, w).sum().backward()
    assert torch.equal(w.grad, X.float().sum(0)[:, None].expand(8, 8))


def test_a_region_within_another_may_have_another_dtype():
    w = weight()
    with region():
        assert tg.mm(X, w).dtype == torch.bfloat16
        with torch.autocast(DEVICE, torch.float16):
            assert tg.mm(X, w).dtype == torch.float16


def test_the_cache_needs_no_hooks_and_shows_no_product():
    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            assert function not in (torch.mm, torch.addmm)
            return function(*args, **kwargs or {})

    w = weight()
    with region(), Watcher(), torch.autograd.graph.disable_saved_tensors_hooks("no hooks"):
        found = tg.mm(X, w)
    assert torch.equal(found, X @ w.bfloat16())
