"""`tg.quantize`, `tg.quantize_` and the tensor that they make. torch multiplies here."""

import copy
import io
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

import triton_gemm as tg
from tests.packed import SCHEME_IDS, SCHEMES
from tests.support import SAMPLES
from triton_gemm.quantized import rounding, tensor

pytestmark = pytest.mark.usefixtures("without_the_interpreter")
BF16 = torch.bfloat16
each_scheme = pytest.mark.parametrize(("format", "group_size"), SCHEMES, ids=SCHEME_IDS)
each_storage = pytest.mark.parametrize(("format", "activations"), [("int4", None), ("fp8", "fp8")])


def normal(*shape, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def model_of(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(40, 72), nn.ReLU(), nn.Linear(72, 8, bias=False)).to(BF16)


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@each_scheme
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
@pytest.mark.parametrize("zero_point", [False, True])
def test_each_weight_is_within_half_a_step(format, group_size, dtype, zero_point):
    dense = normal(70, 200, dtype=dtype) * torch.logspace(-2, 2, 70)[:, None].to(dtype)
    dense[0], dense[1] = 0, dense[1].abs()
    weight = tg.quantize(dense, format, group_size=group_size, zero_point=zero_point)
    found, dense = weight.dequantize().double(), dense.double()
    for part, error in zip(
        *(x.split(group_size or 200, 1) for x in (dense, found - dense)), strict=True
    ):
        low, high = part.amin(1, True).clamp(max=0), part.amax(1, True).clamp(min=0)
        most = torch.maximum(high, -low)
        step = {
            "int4": (high - low) / 15 if zero_point else most / 7.5,
            "int8": most / 127,
            "fp8": torch.maximum(part.abs() / 8, most / 448 / 512),
        }[format]
        assert (error.abs() <= 0.505 * step + part.abs() * torch.finfo(dtype).eps).all()


@pytest.mark.parametrize("format", ["int4", "int8", "fp8"])
def test_the_extremes_of_float16_stay_finite(format):
    dense = torch.tensor([[65504, -65504, 1], [65504, 3, 0], [6e-8, 0, -6e-8]], dtype=torch.float16)
    found = tg.quantize(dense, format).dequantize().float()
    assert ((found - dense).abs().amax(1) <= 0.15 * dense.float().abs().amax(1) + 6e-8).all()


@each_storage
def test_a_large_weight_goes_in_slices_and_gives_the_same(format, activations, monkeypatch):
    whole = tg.quantize(normal(200, 72), format, activations=activations)
    monkeypatch.setattr(rounding, "_SLICE_ELEMENTS", 1)
    sliced = tg.quantize(normal(200, 72), format, activations=activations)
    assert sliced.dequantize().equal(whole.dequantize())


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (normal(8, 8), {"format": "int3"}, "format must be one of"),
        (normal(8, 8), {"group_size": 16}, "group_size must be one of"),
        (normal(8, 8), {"activations": "fp8"}, "needs that format too"),
        (normal(8), {}, r"must be a matrix.*\(8,\)"),
        (normal(8, 8).double(), {}, "torch.float64"),
        (normal(8, 8) / 0, {}, "a NaN or an infinity"),
        (normal(8, 8) * 5e37, {}, "codes hold up to 5.3e.36"),
        (tg.quantize(normal(8, 8), "int8"), {}, "quantised already"),
    ],
)
def test_bad_input(weight, options, message):
    with pytest.raises(ValueError, match=message):
        tg.quantize(weight, **{"format": "int4"} | options)


def test_it_prints_and_has_the_size_of_its_codes():
    weight = tg.quantize(normal(128, 256), "int4")
    shown = "'int4', shape=(128, 256), group_size=128, dtype=torch.bfloat16, device='cpu'"
    assert repr(weight) == f"{weight}" == f"QuantizedTensor({shown})"
    assert weight.nbytes == 128 * 256 // 2 + 128 * 2 * 3


@each_storage
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_moving_and_copying_keep_it_quantised(format, activations, mode):
    weight = tg.quantize(normal(8, 40), format, activations=activations)
    with mode():
        copies = weight.clone(), copy.deepcopy(weight), weight.detach(), weight.float().to(BF16)
        for each in copies:
            assert (type(each), each.format) == (tg.QuantizedTensor, format)
            assert each.dequantize().equal(weight.dequantize())
        assert copies[0].codes.data_ptr() != weight.codes.data_ptr()
        moved = weight.to("meta", torch.float16)
        assert (moved.codes.device.type, moved.dequantize().dtype) == ("meta", torch.float16)


def test_other_operators_read_its_values_and_none_writes_them():
    weight, x = tg.quantize(normal(8, 40), "int4"), normal(3, 40)
    dense = weight.dequantize()
    assert (x @ weight.T).equal(x @ dense.T)
    assert torch.cat([weight, dense])[:8].equal(dense)
    assert weight.double().equal(dense.double())
    writes = [
        lambda: weight.mul_(2),
        lambda: weight.data.add_(dense),
        lambda: torch.add(dense, 1, out=weight),
        lambda: weight.copy_(dense),
        lambda: weight.__setitem__(0, 1.0),
    ]
    for write in writes:
        with pytest.raises(RuntimeError, match=r"is frozen|quantised alike"):
            write()
    assert weight.dequantize().equal(dense)


@pytest.mark.parametrize(
    "new",
    [
        lambda old: old.float(),
        lambda old: old.double(),
        lambda old: normal(72, 40),
        lambda old: tg.quantize(normal(72, 40), "int8"),
    ],
)
def test_a_parameter_becomes_what_is_assigned_to_its_data(new):
    layer = tg.quantize_(model_of(), "int4")[0]
    parameter, value = layer.weight, new(layer.weight.data)
    parameter.data, x = value, normal(3, 40, dtype=value.dtype)
    assert layer.weight is parameter
    assert isinstance(parameter, nn.Parameter)
    assert not parameter.requires_grad
    assert isinstance(parameter, tg.QuantizedTensor) == isinstance(value, tg.QuantizedTensor)
    assert functional.linear(x, parameter).equal(functional.linear(x, value))


def test_a_model_in_float64_is_dense():
    model, x = tg.quantize_(model_of(), "int4"), normal(3, 40, dtype=torch.float64)
    expected = x @ model[0].weight.dequantize().double().T + model[0].bias.double()
    torch.testing.assert_close(model.double()[0](x), expected)


def test_views_in_inference_mode_and_a_quantised_input():
    weight = tg.quantize(normal(8, 40), "int4")
    dense = weight.dequantize()
    with torch.inference_mode():
        assert weight.t().equal(dense.t())
        assert weight[0].equal(dense[0])
    for multiply in (tg.linear, functional.linear):
        assert multiply(weight, weight).equal(multiply(dense, weight))
    assert functional.linear(weight, dense).equal(functional.linear(dense, dense))


def test_sharing_memory_and_refusing_safetensors(tmp_path):
    model = tg.quantize_(model_of(), "int4")
    assert not model[0].weight.is_shared()
    assert model.share_memory()[0].weight.is_shared()
    with pytest.raises(RuntimeError, match=r"Use torch\.save"):
        save_file(model.state_dict(), tmp_path / "model.safetensors")


def test_a_weight_that_is_to_be_trained_runs_but_stops_backward():
    model, x = tg.quantize_(model_of(), "int4"), normal(3, 40)
    expected, result = model(x), model.requires_grad_()(x)
    assert result.equal(expected)
    with pytest.raises(RuntimeError, match="cannot be trained"):
        result.sum().backward()


@each_storage
def test_a_state_dict_loads_with_weights_only(format, activations):
    def quantized(seed):
        return tg.quantize_(model_of(seed), format, activations=activations)

    model, x = quantized(0), normal(3, 40)
    state = saved_and_loaded(model.state_dict(), weights_only=True)
    assert list(state) == list(model_of().state_dict())
    (copied := quantized(1)).load_state_dict(state)
    (assigned := model_of(1).to("meta")).load_state_dict(state, assign=True)
    (emptied := quantized(1).to("meta").to_empty(device="cpu")).load_state_dict(state)
    whole = saved_and_loaded(model, weights_only=False)
    for other in (copied, assigned, emptied, whole, copy.deepcopy(model), model.half().bfloat16()):
        assert isinstance(other[0].weight, tg.QuantizedTensor)
        assert isinstance(other[0].weight, nn.Parameter)
        assert other(x).equal(model(x))
    assert saved_and_loaded(state, map_location="meta")["0.weight"].is_meta


def test_a_state_dict_of_another_format_is_refused():
    state = tg.quantize_(model_of(), "int4", group_size=32).state_dict()
    with pytest.raises(RuntimeError, match="assign=True"):
        tg.quantize_(model_of(), "int4").load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"torch\.float32 scales.*torch\.bfloat16 scales"):
        tg.quantize_(model_of().float(), "int4", group_size=32).bfloat16().load_state_dict(state)


def test_version_1_opens():
    saved = torch.load(SAMPLES / "quantized-v1.pt", weights_only=True)
    assert len(saved) == 8
    for name, (weight, values) in saved.items():
        assert weight.dequantize().equal(values), name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2 of its format"),
        ({"k": 400}, "is stored as"),
        ({"order": torch.zeros(40, dtype=torch.int64)}, "each number from 0 to 39 once"),
    ],
)
def test_a_newer_or_damaged_one_is_refused(change, message):
    _, (saved,) = tg.quantize(normal(8, 40), "int4").__reduce_ex__(2)
    with pytest.raises(ValueError, match=message):
        tensor.restore(saved | change)


def test_an_exported_program_keeps_its_weights_packed():
    model, x = tg.quantize_(model_of(), "int4"), normal(3, 40)
    program = torch.export.export(model, (x,)).run_decompositions()
    assert str(program.graph).count("triton_gemm.packed_linear") == 2
    assert program.module()(x).equal(model(x))


def test_quantize_leaves_ties_and_what_it_is_told_to_skip():
    names = "first", "second", "lm_head", "head", "mlp_head"
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in names})
    model.update({"embedding": nn.Embedding(8, 8), "mlp": nn.Sequential(nn.Linear(8, 8))})
    model.second.weight, model.head.weight = model.first.weight, model.embedding.weight
    assert tg.quantize_(model, "int8", skip=["lm_head", "mlp"]) is model
    found = model.named_parameters(remove_duplicate=False)
    quantised = [name for name, x in found if isinstance(x, tg.QuantizedTensor)]
    assert quantised == ["first.weight", "second.weight", "mlp_head.weight"]
    assert model.second.weight is model.first.weight
    assert model.head.weight is model.embedding.weight


@pytest.mark.parametrize(
    ("skip", "message"), [(["3"], "no module has"), (None, "NoneType"), ([nn.ReLU()], "got ReLU")]
)
def test_a_skip_that_names_no_module_is_refused(skip, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tg.quantize_(model_of(), "int4", skip=skip)


def test_each_dense_weight_is_freed_before_the_next_is_quantised(monkeypatch):
    model, quantize, alive = model_of(), rounding.quantize, []
    first = weakref.ref(model[0].weight)
    monkeypatch.setattr(
        rounding, "quantize", lambda *a, **k: alive.append(first() is not None) or quantize(*a, **k)
    )
    tg.quantize_(model, "int4")
    assert alive == [True, False]


@pytest.mark.parametrize("value", [torch.nan, 3e38])
def test_a_refusal_leaves_the_model_as_it_was(value):
    model = model_of()
    model[2].weight.data[0, 0] = value
    with pytest.raises(ValueError, match=r"^2\.weight has"):
        tg.quantize_(model, "int4")
    assert type(model[0].weight) is nn.Parameter


def test_an_adapter_trains_on_a_frozen_model():
    model, x, target = tg.quantize_(model_of(), "int4"), normal(16, 40), normal(16, 8) / 4
    adapter = nn.Parameter(torch.zeros(40, 40))
    optimizer, losses = torch.optim.Adam([adapter], 0.03), []
    for _ in range(30):
        loss = functional.mse_loss(model(x + x @ adapter.to(BF16)), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 4
    assert model[0].weight.grad is None
