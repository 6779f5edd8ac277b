"""`tg.nn.Linear` and `tg.convert`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import triton_gemm as tg
from tests.support import DEVICE, normal, run_python
from triton_gemm.dispatch import plans


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Zeroed(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)

    def reset_parameters(self):
        super().reset_parameters()
        nn.init.zeros_(self.bias)


def x():
    return normal(3, 8, dtype=torch.float32)


def runs_our_kernels(layer):
    plans.drop()
    layer(x())
    return bool(plans._plans)


def test_conversion_keeps_parameters_ties_hooks_and_keys():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8, bias=False)).to(DEVICE)
    model[2].weight = model[0].weight
    model[0].register_forward_hook(lambda module, args, result: result + 1)
    before, parameters, layers = copy.deepcopy(model), list(model.parameters()), list(model)

    assert tg.convert(model) is model
    assert list(model) == layers
    assert type(model[0]) is type(model[2]) is tg.nn.Linear
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == list(before.state_dict())
    assert runs_our_kernels(model)
    for each in (model, before):
        each(x()).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, before)))


def test_a_forward_of_its_own_is_left_alone():
    patched = nn.Linear(8, 8)
    patched.forward = lambda x: x
    model = tg.convert(nn.Sequential(Doubling(8, 8), patched).to(DEVICE))
    assert list(map(type, model)) == [Doubling, nn.Linear]
    assert not runs_our_kernels(model)


def test_other_subclasses_keep_their_class_and_can_be_pickled():
    layer = tg.convert(Zeroed(8).to(DEVICE))
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(each, Zeroed)
        assert isinstance(each, tg.nn.Linear)
        assert runs_our_kernels(each)
        assert torch.equal(each(x()), layer(x()))


def test_parametrised_and_lazy_layers():
    original = parametrizations.weight_norm(nn.Linear(8, 8, device=DEVICE))
    layer = tg.convert(copy.deepcopy(original))
    assert runs_our_kernels(layer)
    assert not runs_our_kernels(original)
    torch.testing.assert_close(layer(x()), original(x()))
    assert type(parametrize.remove_parametrizations(layer, "weight")) is tg.nn.Linear

    lazy = tg.convert(nn.LazyLinear(4, device=DEVICE))
    assert runs_our_kernels(lazy)
    assert type(lazy) is tg.nn.Linear


def test_a_weight_with_its_own_linear_keeps_it():
    class Quantised(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is nn.functional.linear:
                return "its own"
            return super().__torch_function__(function, types, args, kwargs)

    layer = tg.nn.Linear(8, 8, device=DEVICE)
    layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Quantised))
    assert layer(x()) == "its own"


def test_precision():
    layer = tg.nn.Linear(16, 16, bias=False, device=DEVICE, precision="tf32")
    nn.init.eye_(layer.weight)
    odd = torch.full((16, 16), 2049.0, device=DEVICE)
    assert "precision='tf32'" in repr(layer)
    assert layer(odd).unique().tolist() == [2048]
    assert tg.convert(layer, precision="ieee")(odd).unique().tolist() == [2049]


def test_bad_input_changes_nothing():
    layer = nn.Linear(8, 8)
    with pytest.raises(ValueError, match="'fp32', 'ieee', 'tf32'"):
        tg.convert(layer, precision="high")
    with pytest.raises(TypeError, match="Module, but got OrderedDict"):
        tg.convert(layer.state_dict())
    assert type(layer) is nn.Linear


@pytest.mark.filterwarnings("ignore")
def test_a_converted_model_compiles_and_traces():
    model = tg.convert(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), Zeroed(8)).to(DEVICE))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert runs_our_kernels(compiled)
    assert torch.equal(compiled(x()), model(x()))
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x()), model(x()))


def test_on_a_cpu_a_converted_model_is_torchs():
    script = """
import copy, torch, triton_gemm as tg
model = torch.nn.Linear(8, 8, dtype=torch.bfloat16)
converted, x = tg.convert(copy.deepcopy(model)), torch.randn(3, 8).bfloat16()
for each in (model, converted):
    each(x).sum().backward()
assert torch.equal(model(x), converted(x)) and torch.equal(model.weight.grad, converted.weight.grad)
w = model.weight
assert torch.equal(tg.gated_linear(x, w, w), torch.nn.functional.silu(x @ w.T) * (x @ w.T))
assert torch.equal(torch.vmap(converted)(x), x @ w.T + model.bias)
z = torch.randn(3, 3, dtype=torch.complex64, requires_grad=True)
assert torch.equal(tg.addmm(z, z, z, alpha=1j), torch.addmm(z, z, z, alpha=1j))
total = torch.ones(3, 3)
expected = torch.addmm(total, x.float(), x.float().T)
assert torch.equal(tg.addmm(total, x, x.T, out=total), expected)
"""
    run_python("-c", script, interpret=False)
