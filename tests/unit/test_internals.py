"""Private names of torch and Triton: each exists, one module uses them, and losing one is safe."""

import re

import pytest

from tests.support import ROOT, run_python
from triton_gemm.internals import lookup, triton_internals

# Imports the package as if torch had renamed each private name that `is_lost` picks.
WITHOUT = """
import inspect, pkgutil, torch
resolve = pkgutil.resolve_name
def resolve_name(name):
    caller = inspect.currentframe().f_back
    if caller.f_code.co_name == "find":
        has_public_way = caller.f_locals["public"] is not caller.f_globals["NO_PUBLIC_WAY"]
        if name.startswith("torch") and {is_lost}:
            raise AttributeError(name)
    return resolve(name)
pkgutil.resolve_name = resolve_name
import triton_gemm as tg
assert len(tg.internals.lookup.missing) > 10
"""


def test_this_torch_has_every_name():
    assert [name for name in lookup.missing if name.startswith("torch")] == []


@pytest.mark.each_triton
def test_this_triton_has_every_name():
    for name in triton_internals.NAMES:
        getattr(triton_internals, name)
    with triton_internals.patched_interpreter():
        assert not lookup.missing


def test_no_other_module_reaches_into_triton():
    """Gluon's language is public, and so are the errors and the type of a compiled kernel."""
    imported = re.compile(r"(?m)^ *(?:from|import) (triton\.[\w.]+)")
    public = (
        r"triton\.(language|tools|compiler$|runtime\.errors|experimental(\.gluon(\.language.*)?)?$)"
    )
    users = {
        path.name
        for path in (ROOT / "triton_gemm").rglob("*.py")
        if any(not re.match(public, name) for name in imported.findall(path.read_text()))
    }
    assert users == {"triton_internals.py"}


def test_no_other_module_reaches_into_torch():
    """Reports and the tuner may race torch's own `_scaled_mm` and the like."""
    private = re.compile(
        r"\btorch\._(?!_|check\b)|from torch\S* import .*\b_[A-Za-z]|forward_ad\._"
    )
    users = {
        path.name
        for path in (ROOT / "triton_gemm").rglob("*.py")
        if "report" not in path.parts and private.search(re.sub(r'".*"', "", path.read_text()))
    }
    assert users == {"torch_internals.py", "dynamo_internals.py", "baselines.py"}


def test_the_public_ways_give_the_same_results():
    script = """
x, weight = (torch.randint(-3, 4, (8, 8)).float().requires_grad_() for _ in range(2))
def outcome(linear):
    with torch.autocast("cpu", torch.float16):
        y = linear(x, weight)
    return y, *torch.autograd.grad(y.sum(), (x, weight))
for _ in range(3):
    torch.testing.assert_close(outcome(tg.linear), outcome(torch.nn.functional.linear))
assert tg.dispatch.plans._plans
"""
    run_python("-c", WITHOUT.format(is_lost="has_public_way") + script, interpret=True)


def test_a_name_with_no_public_way_fails_the_call_and_not_the_import():
    script = WITHOUT.format(is_lost="True") + "tg.mm(torch.ones(2, 2), torch.ones(2, 2))"
    error = run_python("-c", script, check=False).stderr.splitlines()[-1]
    assert re.match(r"RuntimeError: this call needs torch\._C\.\w+, which torch \S+ lacks", error)
