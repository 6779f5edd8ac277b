"""A short spell of `bench.fuzz`, and that its check sees a fault."""

import pytest
import torch

import triton_gemm as tg
from bench import fuzz, random_problems
from tests.support import DEVICE

KINDS = len(random_problems.PRODUCTS)


@pytest.mark.usefixtures("may_enable")
@pytest.mark.parametrize("kind", range(2 * KINDS))
def test_random_problems_are_right(kind):
    tg.enable()
    assert not fuzz.faults_of(kind, 0, 2, DEVICE, longest=24)


def one_element_off(a, b, out=None, **_):
    result = (a @ b).contiguous()
    result.detach().view(-1)[-1:] += 1
    return result if out is None else out.copy_(result)


def a_wrong_gradient(a, b, out=None, **_):
    return 2 * (a @ b) - (a @ b).detach() if out is None else out.copy_(a @ b)


def writing_past_out(a, b, out=None, **_):
    if out is None:
        return a @ b
    out.new_empty(0).set_(out.untyped_storage())[-1] = 0
    return out.copy_(a @ b)


@pytest.mark.parametrize("faulty", [None, one_element_off, a_wrong_gradient, writing_past_out])
def test_a_fault_is_seen(faulty, monkeypatch):
    def right(a, b, out=None, **_):
        return torch.matmul(a, b) if out is None else out.copy_(a @ b)

    monkeypatch.setattr(tg, "matmul", faulty or right)
    kinds = range(0, 12 * KINDS, KINDS)
    faults = [fault for kind in kinds for fault in fuzz.faults_of(kind, 0, 1, DEVICE, longest=24)]
    assert bool(faults) == bool(faulty)
    assert all("is wrong" in fault for fault in faults)
