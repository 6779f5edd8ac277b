"""A converted model goes where the plain one goes."""

import copy
import io
import sys
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import triton_gemm as tg
from tests.layers import EAGER
from tests.quantised import Scaled, eager_grouped, offsets_of
from tests.support import DEVICE, integers, normal
from triton_gemm.ops import sharding

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def floats(*shape, seed=0):
    return normal(*shape, dtype=torch.float32, seed=seed)


def models():
    plain = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8, bias=False)).to(DEVICE)
    return plain, tg.convert(copy.deepcopy(plain))


class Masked(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, mask):
        return self.inner(x[mask])


MASKS = [torch.arange(5, device=DEVICE) < count for count in (3, 1, 0)]
capturing_sizes = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)


@pytest.mark.parametrize("shape", [(5, 8), (5, 4, 8)], ids=str)
@pytest.mark.parametrize("tool", ["compile", "export", "strict export"])
def test_rows_that_depend_on_data(tool, shape):
    plain, converted = map(Masked, models())
    x = floats(*shape)
    if tool == "compile":
        traced = capturing_sizes(torch.compile(converted, backend="aot_eager", fullgraph=True))
    else:
        program = torch.export.export(converted, (x, MASKS[0]), strict=tool != "export")
        assert "triton_gemm.product" in str(program.graph)
        traced = program.module()
    for mask in MASKS:
        found, expected = traced(x, mask), plain(x, mask)
        torch.testing.assert_close(found, expected)
        if tool == "compile":
            pairs = (found, converted), (expected, plain)
            gradients = (torch.autograd.grad(y.sum(), [*model.parameters()]) for y, model in pairs)
            torch.testing.assert_close(*gradients)


USES = {
    "batch": lambda op, x, w: op(tg.bmm)(x, x.mT),
    "broadcast": lambda op, x, w: op(tg.matmul)(w, x[:, None]),
    "two batches": lambda op, x, w: op(tg.matmul)(x[:, None], x.mT[None]),
    "k": lambda op, x, w: op(tg.mm)(x[:, 0].T, x[:, 1]),
    "n": lambda op, x, w: op(tg.linear)(w, x[:, 0], x[:, 0, 0]),
    "addend": lambda op, x, w: op(tg.baddbmm)(x, x, x),
    "residual": lambda op, x, w: op(tg.linear)(x, w, activation="gelu", residual=x),
    "gate": lambda op, x, w: op(tg.gated_linear)(x, w, w.T),
}


@pytest.mark.parametrize("use", USES)
def test_any_size_of_any_product_may_depend_on_data(use):
    x, w = floats(5, 4, 4).requires_grad_(), floats(4, 4, seed=1).requires_grad_()
    ours = torch.compile(
        lambda x, w, mask: USES[use](lambda op: op, x[mask], w), backend="aot_eager", fullgraph=True
    )
    for mask in MASKS[:2]:
        results = capturing_sizes(ours)(x, w, mask), USES[use](EAGER.get, x[mask], w)
        outcomes = (
            (y, torch.autograd.grad(y.sin().sum(), (x, w), materialize_grads=True)) for y in results
        )
        torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


def test_so_may_the_rows_of_scaled_and_grouped_products():
    call, offsets = Scaled("row", 5, 16, 16), offsets_of([1, 1])
    a, b = integers(5, 16).requires_grad_(), integers(2, 16, 16).requires_grad_()

    def both(mask):
        rows = mask.nonzero()[:, 0]
        bytes_ = call.a.view(torch.int8)[rows].view(call.a.dtype)
        scaled = tg.scaled_mm(bytes_, call.b, call.scales[0][rows], call.scales[1])
        return scaled, tg.grouped_mm(a[rows], b, offsets)

    traced = capturing_sizes(torch.compile(both, backend="aot_eager", fullgraph=True))
    for mask in MASKS[:2]:
        torch.testing.assert_close(traced(mask), both(mask), rtol=0, atol=0)


class KnowsOnlyTorch(torch.Tensor):
    """Like a 2:4 sparse or a quantised tensor, it refuses operators that it was not written for."""

    @staticmethod
    def __new__(cls, inner):
        fields = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **fields)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator.namespace != "aten":
            raise NotImplementedError(operator)
        result = operator(*tree_map_only(cls, lambda x: x.inner, args), **kwargs or {})
        return tree_map_only(torch.Tensor, cls, result) if operator.is_view else result


@pytest.mark.parametrize("which", ["weight", "bias", "input", "gradient"])
def test_a_subclass_that_knows_only_torchs_operators(which):
    def outcome(model):
        def wrapped(name, tensor):
            return KnowsOnlyTorch(tensor.detach()) if name == which else tensor

        for name in ("weight", "bias"):
            setattr(model[0], name, nn.Parameter(wrapped(name, getattr(model[0], name))))
        y = model(wrapped("input", floats(3, 8)))
        return y, torch.autograd.grad(y, model[2].weight, wrapped("gradient", floats(3, 8)))

    torch.testing.assert_close(*map(outcome, models()))


def test_such_a_subclass_in_the_other_products_and_in_explain():
    a, b, offsets = integers(4, 8), integers(2, 8, 8), offsets_of([1, 3])
    assert torch.equal(tg.grouped_mm(KnowsOnlyTorch(a), b, offsets), eager_grouped(a, b, offsets))
    assert torch.equal(tg.matmul(KnowsOnlyTorch(a), b), a @ b)
    assert "KnowsOnlyTorch has products" in str(tg.explain(tg.matmul, KnowsOnlyTorch(a), b))
    call = Scaled("tensor", 4, 16, 16)
    expected, call.a = call.expected(), KnowsOnlyTorch(call.a)
    assert torch.equal(call(), expected)


def test_such_a_subclass_never_loses_what_the_caller_asked_for():
    a, b = KnowsOnlyTorch(floats(4, 8)), floats(8, 8)
    for options in ({"precision": "ieee"}, {"config": tg.configs(tg.mm, a.inner, b)[0]}):
        with pytest.raises(NotImplementedError, match="triton_gemm"):
            tg.mm(a, b, **options)
    with tg.batch_invariant(), pytest.raises(NotImplementedError, match="triton_gemm"):
        tg.mm(a, b)


def test_onnx_is_not_given_one_calls_offsets():
    pytest.importorskip("onnx")

    class Experts(nn.Module):
        def forward(self, *arguments):
            return tg.grouped_mm(*arguments)

    arguments = integers(4, 8), integers(2, 8, 8), offsets_of([1, 3])
    with pytest.raises(NotImplementedError, match="ONNX"):
        torch.onnx.export(Experts(), arguments, io.BytesIO(), dynamo=False)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_weight_that_is_two_in_four_sparse():
    layer, x = nn.Linear(128, 128).to(DEVICE, torch.half), integers(64, 128)
    dense = integers(128, 128, seed=1) * (torch.arange(128, device=DEVICE) % 4 < 2)
    layer.weight = nn.Parameter(torch.sparse.to_sparse_semi_structured(dense))
    with torch.no_grad():
        expected = layer(x)
        assert torch.equal(tg.convert(layer)(x), expected)


@pytest.mark.parametrize("source", ["model", "program", "torchscript"])
def test_onnx_gets_an_ordinary_graph(source):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    (plain, converted), x = models(), floats(2, 3, 8)
    if source == "torchscript":
        torch.onnx.export(converted, (x,), file := io.BytesIO(), dynamo=False)
        exported = onnx.load_from_string(file.getvalue())
    else:
        model = converted if source == "model" else torch.export.export(converted, (x,))
        exported = torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto
    assert {node.domain for node in exported.graph.node} == {""}
    (found,) = ReferenceEvaluator(exported).run(
        None, {exported.graph.input[0].name: x.cpu().numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(found), plain(x).detach().cpu())


@pytest.mark.skipif(DEVICE != "cuda", reason="its C++ build takes half a minute of CI")
def test_an_aotinductor_package_runs_our_kernels(tmp_path):
    (plain, converted), x = models(), floats(3, 8)
    program = torch.export.export(converted, (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "m.pt2"))
    loaded, x = torch._inductor.aoti_load_package(path), floats(7, 8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.testing.assert_close(loaded(x), plain(x))
    assert sum(event.name == "triton_gemm::product" for event in profile.events()) >= 2


@pytest.mark.parametrize("module", ["torch.distributed.tensor", "torch.onnx"])
def test_a_module_that_another_thread_is_still_importing_is_left_alone(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, ModuleType(module))
    monkeypatch.setattr(torch, "onnx", sys.modules[module], raising=False)
    monkeypatch.setattr(sharding, "_register", lambda: pytest.fail("it was imported from"))
    vector = integers(8).requires_grad_()  # this takes no fast start
    assert tg.matmul(vector, vector) == vector.float().square().sum()
