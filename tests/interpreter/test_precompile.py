"""After `precompile`, a recorded program compiles nothing, whatever its number of tokens."""

import copy
import random

import pytest
import torch
from torch import nn

import triton_gemm as tg
from tests.support import H100
from triton_gemm import runtime
from triton_gemm.core.lowering import lower
from triton_gemm.core.operand import TensorSpec
from triton_gemm.dispatch import planning
from triton_gemm.kernels import elementwise as kernel
from triton_gemm.ops import elementwise
from triton_gemm.override import extension
from triton_gemm.runtime import compiler
from triton_gemm.tuning import selection
from triton_gemm.tuning.store import Records

WIDTH, BF16 = 64, torch.bfloat16
MODEL = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)).to(BF16)


def rows(tokens):
    return torch.zeros(tokens, WIDTH, dtype=BF16, device=MODEL[0].weight.device)


def enabled(tokens):
    x, weight, bias = rows(tokens), MODEL[0].weight.detach(), MODEL[0].bias.detach()
    with tg.enable():
        MODEL(x).square().sum().backward()
        torch.addmm(rows(tokens), x, weight, alpha=2)
        torch._addmm_activation(bias, x, weight.T)


def converted(tokens):
    x, weight, bias = rows(tokens), MODEL[0].weight, MODEL[0].bias
    tg.convert(copy.deepcopy(MODEL))(x)
    tg.linear(x, weight, bias, activation="gelu", residual=rows(tokens))
    with torch.no_grad(), tg.batch_invariant():
        tg.gated_linear(x, weight, weight, None, bias)


def trained(tokens):
    x, weight, bias = rows(tokens), MODEL[0].weight, MODEL[0].bias
    tg.linear(x, weight, bias, activation="relu").sum().backward()
    tg.gated_linear(x, weight, weight, None, bias.detach()).square().sum().backward()


@pytest.mark.parametrize("program", [enabled, converted, trained])
def test_it_is_complete(program, cli, tmp_path, monkeypatch, may_enable):
    """The binaries are counted for an H100, and torch computes the products meanwhile."""
    MODEL.to("cpu" if runtime.INTERPRETING else "cuda")
    needed, for_slopes, built = set(), set(), set()

    def examine(call):
        out = None if call.out is None else TensorSpec.of(call.out)
        problem = lower(call.map(TensorSpec.of)._replace(out=out))
        _, launches = selection.first_that_loads(problem, H100, Records(), list)
        needed.update(map(compiler.variant_of, launches))
        return "it is only counted"

    def plan_for(function, layouts, outputs):
        specs = [TensorSpec(tuple(x[0]), *x[1:3], x[-1]) for x in layouts]
        for_slopes.add(compiler.variant_of(kernel.launch(function, specs, outputs, H100)))

    monkeypatch.setattr(planning, "examine", examine)
    monkeypatch.setattr(elementwise, "plan_for", plan_for)
    with tg.record(shapes := tmp_path / "shapes.csv"):
        program(300)
    first, draw = set(needed), random.Random(0)
    for tokens in [1, 2, 17, *(round(2 ** draw.uniform(2, 14)) for _ in range(30))]:
        program(tokens)

    monkeypatch.setattr(runtime, "INTERPRETING", False)
    monkeypatch.setattr(extension.Build, "_start", lambda _: None)
    monkeypatch.setattr(extension.Build, "result", lambda _: built.add("extension"))
    monkeypatch.setattr(compiler, "build", lambda launch, _: built.add(compiler.variant_of(launch)))
    cli("precompile", "--shapes", shapes, "--gpu=h100", "--only-listed")
    # A shapes file does not say whether a bias, or a layer with ReLU, is trained.
    possible = {x for x in built - {"extension"} if x.function is kernel.elementwise.fn}
    assert built - possible == first | {"extension"}
    assert for_slopes <= possible
    assert len(for_slopes) == 2 * (program is trained)
    assert needed - built
    cli("precompile", "--shapes", shapes, "--gpu=h100")
    assert not needed - built
