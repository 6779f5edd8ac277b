"""`tg.fuse` under `torch.compile`. The oracle is the function itself, in eager mode."""

import math

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import triton_gemm as tg
from tests.fused import EPILOGUES, capped, operands_for
from tests.support import DEVICE, integers, normal

pytestmark = pytest.mark.usefixtures("no_fallback")
F32 = torch.float32


class Compiled:
    """It keeps the names of the operators that are left in each forward graph."""

    def __init__(self, function, fullgraph=True, **options):
        torch.compiler.reset()
        self.graphs = []
        backend = aot_autograd(fw_compiler=self.keep, bw_compiler=lambda x, _: make_boxed_func(x))
        self.run = torch.compile(function, backend=backend, fullgraph=fullgraph, **options)

    def keep(self, module, _):
        module.graph.eliminate_dead_code()
        module.recompile()
        self.graphs.append([str(x.target) for x in module.graph.nodes if x.op == "call_function"])
        return make_boxed_func(module)

    def products(self):
        return [x.split(".")[1] for x in self.graphs[-1] if x.startswith("triton_gemm")]


def operands(m=8):
    return normal(m, 16, dtype=F32), normal(16, 8, dtype=F32), normal(8, dtype=F32)


@pytest.mark.parametrize("name", ["mask", "two outputs"])
def test_the_graph_has_only_the_kernel(name):
    fused, args = EPILOGUES[name], operands_for(name, 8, 8, 16)
    compiled = Compiled(lambda *x: fused(*x))
    torch.testing.assert_close(compiled.run(*args), fused(*args), rtol=0, atol=0)
    assert [x for x in compiled.graphs[0] if "getitem" not in x] == ["triton_gemm.fused.default"]


def test_gradients_with_new_sizes_and_numbers_in_one_graph():
    compiled = Compiled(lambda *x: capped(*x), dynamic=True)
    for m, cap in (5, 3.0), (7, 2.5):
        tensors = a, b, bias = [x.requires_grad_() for x in operands(m)]
        found, expected = (
            (y, *torch.autograd.grad(y.sum(), tensors))
            for y in (compiled.run(*tensors, cap), capped.function(a @ b, bias, cap))
        )
        torch.testing.assert_close(found, expected)
    assert (len(compiled.graphs), compiled.products()) == (1, ["fused"])


def test_it_follows_what_the_function_reads_from_outside():
    a, b, bias = operands()

    class Layer(torch.nn.Module):
        @tg.fuse
        def epilogue(self, x):
            return self.activation(x / math.sqrt(x.size(-1)) + self.shift).clamp(max=self.limit)

    layer = Layer()
    layer.limit, layer.shift, layer.activation = 2.0, bias, torch.nn.SiLU()
    compiled = Compiled(lambda: layer.epilogue(a, b))
    for name, value in ("shift", -bias), ("limit", 0.5), ("activation", torch.nn.Softplus()):
        compiled.run()
        setattr(layer, name, value)
        torch.testing.assert_close(compiled.run(), layer.epilogue.function(a @ b))
        assert compiled.products() == ["fused"]


def test_autocast_and_casts():
    a, b, bias = (x.float() for x in (integers(8, 16), integers(16, 8), integers(8)))
    fused = tg.fuse(lambda x, y: [functional.relu(x.to(x.dtype)), 1 - x * y, x > 0])
    compiled = Compiled(lambda: fused(a, b, y=bias))
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(compiled.run(), fused.function(a @ b, bias))
    assert compiled.products() == ["fused"]


def test_a_quantised_weight():
    weight, x = tg.quantize(normal(64, 128), "int4"), normal(5, 128).requires_grad_()
    compiled = Compiled(lambda x: capped(x, weight.T, 1.0, 30.0))
    found, expected = (
        (y, *torch.autograd.grad(y.sum(), x))
        for y in (compiled.run(x), capped(x, weight.T, 1.0, 30.0))
    )
    torch.testing.assert_close(found, expected)
    assert compiled.products() == ["fused"]


def changing_a_tensor(x):
    scale = torch.ones(8, device=x.device)
    first = x + scale
    scale += 1
    return first + scale


def breaking_the_graph(x):
    torch._dynamo.graph_break()
    return x + 1


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.floor()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@pytest.mark.parametrize(
    "function",
    [
        changing_a_tensor,
        breaking_the_graph,
        lambda x: x + Doubling.apply(x),
        lambda x: functional.hardswish(x * 2, inplace=True) + x,
        lambda x: functional.hardsigmoid(x) * x,
        lambda x: (x.double() / 3).float(),
    ],
)
def test_what_no_epilogue_could_do_is_still_right(function):
    a, fused = integers(8, 8).float().requires_grad_(), tg.fuse(function)
    compiled = Compiled(lambda x: fused(x, x), fullgraph=function is not breaking_the_graph)
    found, expected = (
        (y, *torch.autograd.grad(y.sum(), a)) for y in (compiled.run(a), function(a @ a))
    )
    torch.testing.assert_close(found, expected)
    assert not any("triton_gemm.fused.default" in graph for graph in compiled.graphs)


def test_in_a_checkpoint():
    tensors = a, b, bias = [x.requires_grad_() for x in operands()]
    compiled = Compiled(lambda: checkpoint(lambda: capped(*tensors, 3.0), use_reentrant=False))
    found, expected = (
        torch.autograd.grad(y.sum(), tensors)
        for y in (compiled.run(), capped.function(a @ b, bias, 3.0))
    )
    torch.testing.assert_close(found, expected)
    assert compiled.products() == ["fused"]


@pytest.mark.parametrize("fullgraph", [True, False])
def test_what_is_not_pointwise_is_refused_by_name(fullgraph):
    a, fused = integers(8, 8), tg.fuse(lambda x: x.softmax(-1))
    with pytest.raises(Exception, match="cannot fuse softmax"):
        Compiled(lambda: fused(a, a), fullgraph).run()


def test_an_exported_program_is_not_fused():
    class Layer(torch.nn.Module):
        def forward(self, a, b, bias):
            return capped(a, b, bias, 30.0)

    args = operands()
    exported = torch.export.export(Layer(), args, strict=True)
    assert "triton_gemm.fused" not in str(exported.graph)
    torch.testing.assert_close(exported.module()(*args), Layer()(*args))
