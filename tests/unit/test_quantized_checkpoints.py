"""`load_quantized` agrees with each scheme's own package, and a refusal changes nothing."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import SAMPLES
from triton_gemm.quantized.checkpoints import load_quantized
from triton_gemm.quantized.tensor import QuantizedTensor

CHECKPOINTS = SAMPLES / "quantized-checkpoints"
NAMES = sorted(path.stem for path in CHECKPOINTS.glob("expected/*"))
GROUP = "config_groups.group_0"
INDEX = "model.safetensors.index.json"


class Sample:
    """A copy of a sample checkpoint that a test may change, and a model that fits it."""

    def __init__(self, name, folder):
        self.folder = shutil.copytree(CHECKPOINTS / name, folder)
        (self.file,) = folder.glob("*.safetensors")
        (self.config,) = folder.glob("*.json")
        self.expected = load_file(CHECKPOINTS / f"expected/{name}.safetensors")
        self.tensors = load_file(CHECKPOINTS / name / self.file.name)
        self.model = nn.Module()
        for layer, weight in self.expected.items():
            self.model.add_module(layer, nn.Linear(*weight.T.shape, bias=False, dtype=weight.dtype))

    def store(self, changes):
        """None removes a tensor."""
        self.tensors = {k: v.clone() for k, v in (self.tensors | changes).items() if v is not None}
        save_file(self.tensors, self.file)

    def configure(self, path, value):
        content = json.loads(self.config.read_text())
        section = content.get("quantization_config", content)
        *parents, key = path.split(".")
        for parent in parents:
            section = section[parent]
        section[key] = value
        self.config.write_text(json.dumps(content))

    def shard(self):
        self.file.unlink()
        weight_map = {name: f"model-{i}.safetensors" for i, name in enumerate(self.tensors)}
        for name, shard in weight_map.items():
            save_file({name: self.tensors[name]}, self.folder / shard)
        self.index(weight_map)
        return weight_map

    def index(self, weight_map):
        (self.folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))

    def assert_loads(self, **options):
        assert load_quantized(self.model, self.folder, **options) is self.model
        for layer, expected in self.expected.items():
            weight = self.model.get_submodule(layer).weight
            assert isinstance(weight, QuantizedTensor)
            assert not weight.requires_grad
            torch.testing.assert_close(weight.dequantize(), expected, rtol=0, atol=0)

    def assert_refused(self, message):
        def everything():
            return [*self.model.parameters(), *self.model.buffers()]

        before = [(tensor, tensor.clone()) for tensor in everything()]
        with pytest.raises(ValueError, match=re.escape(message)):
            load_quantized(self.model, self.folder)
        for now, (tensor, values) in zip(everything(), before, strict=True):
            assert now is tensor
            assert now.is_meta or torch.equal(now, values)


@pytest.fixture
def sample(tmp_path):
    return lambda name="gptq-v1": Sample(name, tmp_path / name)


@pytest.fixture
def made_with(monkeypatch):
    """The zero points and options of each quantised tensor that is made."""
    calls = []

    def from_codes(codes, scales, zeros=None, make=QuantizedTensor.from_codes, **options):
        calls.append({"zeros": zeros, **options})
        return make(codes, scales, zeros, **options)

    monkeypatch.setattr(QuantizedTensor, "from_codes", from_codes)
    return calls


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", NAMES)
def test_weights_equal_those_of_the_makers_package(sample, name, device):
    checkpoint = sample(name)
    checkpoint.model.to(device)
    checkpoint.assert_loads()


def test_a_loaded_layer_multiplies_in_the_models_dtype(sample):
    checkpoint = sample("gptq-v2-ordered")
    checkpoint.model.proj = nn.Linear(80, 16, dtype=torch.bfloat16)
    bias = torch.randn(16).half()
    checkpoint.store({"proj.bias": bias})
    result = load_quantized(checkpoint.model, str(checkpoint.folder)).proj(torch.eye(80).bfloat16())
    expected = (checkpoint.expected["proj"].T + bias).bfloat16()
    torch.testing.assert_close(result, expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    ("name", "option", "expected"),
    [
        ("gptq-symmetric-channel", "zeros", None),
        ("gptq-symmetric-channel", "group_size", None),
        ("gptq-v1", "order", None),
        ("gptq-groups-of-256", "group_size", 128),
        ("ct-int8-dynamic", "activations", "int8"),
        ("ct-fp8-static", "activations", "fp8"),
        ("ct-fp8-weights", "activations", None),
    ],
)
def test_the_simplest_format_that_fits_is_chosen(sample, made_with, name, option, expected):
    sample(name).assert_loads()
    assert [call[option] for call in made_with] == [expected]


def test_each_layer_follows_its_most_specific_group(sample, made_with):
    checkpoint = sample("ct-mixed")
    checkpoint.configure(f"{GROUP}.targets", ["proj"])
    checkpoint.configure("config_groups.group_1.targets", ["re:.*"])
    checkpoint.assert_loads()
    assert {call.get("activations") for call in made_with} == {None, "fp8"}


def test_gptq_settings_may_differ_by_layer(sample):
    checkpoint = sample()
    checkpoint.configure("group_size", 64)
    checkpoint.configure("dynamic", {"-:x": {}, "+:pr.*": {"group_size": 32}, ".*": {"bits": 2}})
    checkpoint.assert_loads()


def test_settings_in_autoawqs_own_file(sample):
    checkpoint = sample("awq")
    checkpoint.config.write_text("{}")
    checkpoint.assert_refused("not a quantised checkpoint")
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    (checkpoint.folder / "quant_config.json").write_text(json.dumps(settings))
    checkpoint.assert_loads()


def test_gptqs_format_may_be_only_in_its_own_file(sample):
    checkpoint = sample("gptq-v2-ordered")
    (checkpoint.folder / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    checkpoint.configure("format", None)
    checkpoint.configure("checkpoint_format", "gptq")
    checkpoint.assert_refused("disagree on checkpoint_format")
    checkpoint.configure("checkpoint_format", None)
    checkpoint.assert_loads()


def test_early_compressed_tensors(sample):
    checkpoint = sample("ct-int4-asymmetric")
    settings = json.loads(checkpoint.config.read_text())["quantization_config"]
    checkpoint.config.write_text(json.dumps({"compression_config": settings}))
    words = checkpoint.tensors["proj.weight_zero_point"]
    zeros = torch.stack([(words[row // 8] >> 4 * (row % 8) & 15) - 8 for row in range(12)])
    checkpoint.store({"proj.weight_zero_point": zeros.to(torch.int8)})
    checkpoint.assert_loads()


def test_tensors_that_the_model_has_no_use_for(sample):
    checkpoint = sample("ct-fp8-static")
    checkpoint.store({"attention.k_scale": torch.ones(1), "a.rotary_emb.inv_freq": torch.ones(4)})
    checkpoint.assert_refused("no place for the checkpoint's attention.k_scale")
    checkpoint.configure("kv_cache_scheme", {"num_bits": 8})
    checkpoint.assert_loads()


def test_only_transforms_that_are_folded_into_weights_load(sample):
    checkpoint = sample("ct-int4")
    transform = {"apply": [{"location": "input"}]}
    checkpoint.configure("transform_config", {"config_groups": {"u": transform}})
    checkpoint.assert_refused("location = 'input' is not supported")
    checkpoint.configure("transform_config.config_groups.u.apply", [{"location": "weight_input"}])
    checkpoint.assert_loads()


# The rest of the model


def with_tied_head(checkpoint):
    model = checkpoint.model
    model.embedding = nn.Embedding(16, 64, dtype=torch.float16)
    model.head = nn.Linear(64, 16, bias=False)
    model.head.weight = model.embedding.weight
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("stored", [["embedding"], ["head"], ["embedding", "head"]])
def test_plain_tensors_load_and_stay_tied(sample, stored, device):
    checkpoint = sample()
    checkpoint.model.proj.to(device)
    with torch.device(device):
        model = with_tied_head(checkpoint)
        model.register_buffer("steps", torch.tensor(0))
    table = torch.randn(16, 64)
    checkpoint.store({f"{name}.weight": table for name in stored} | {"steps": torch.tensor(7)})
    checkpoint.assert_loads(device="cpu")
    checkpoint.file.write_bytes(bytes(checkpoint.file.stat().st_size))  # the model has its own copy
    assert model.head.weight is model.embedding.weight
    assert model.head.weight.requires_grad
    torch.testing.assert_close(model.head.weight.data, table.half(), rtol=0, atol=0)
    assert model.steps == 7


def test_tied_weights_that_differ_are_refused(sample):
    checkpoint = sample()
    with_tied_head(checkpoint)
    checkpoint.store({"embedding.weight": torch.ones(16, 64), "head.weight": torch.zeros(16, 64)})
    checkpoint.assert_refused("ties head.weight to embedding.weight")


def test_a_quantised_head_leaves_its_embedding_plain(sample):
    checkpoint = sample()
    model = with_tied_head(checkpoint)
    model.proj.weight = model.embedding.weight
    checkpoint.assert_refused("lacks embedding.weight")
    checkpoint.store({"embedding.weight": torch.ones(16, 64)})
    checkpoint.assert_loads()
    assert (model.embedding.weight == 1).all()


def test_linear_layers_share_a_quantised_weight(sample):
    checkpoint = sample()
    model = checkpoint.model
    model.twin = nn.Linear(64, 16, bias=False)
    model.twin.weight = model.proj.weight
    checkpoint.assert_loads()
    assert model.twin.weight is model.proj.weight


def test_a_meta_models_unsaved_buffers_are_computed(sample):
    class Model(nn.Module):
        def initialize_weights(self):
            self.frequencies.copy_(torch.arange(4))
            self.proj.weight.data.zero_()

    checkpoint = sample()
    checkpoint.model.register_buffer("frequencies", torch.ones(4, device="meta"), persistent=False)
    checkpoint.assert_refused("buffer frequencies is on the meta device")
    model = checkpoint.model
    model.__class__ = Model
    model.register_buffer("mask", torch.ones(4, device="meta"), persistent=False)
    checkpoint.assert_refused("buffer mask is on the meta device")
    model.mask = torch.ones(4)
    checkpoint.assert_loads()
    assert model.frequencies.tolist() == [0, 1, 2, 3]
    assert model.mask.tolist() == [1, 1, 1, 1]
    assert "frequencies" not in model.state_dict()


# Files


def test_shards_that_are_links_as_in_the_hubs_cache(sample, tmp_path):
    checkpoint = sample()
    checkpoint.shard()
    for i, path in enumerate(list(checkpoint.folder.iterdir())):
        path.rename(tmp_path / f"blob{i}")
        path.symlink_to(f"../blob{i}")
    checkpoint.assert_loads()


@pytest.mark.parametrize("shard", ["../outside.safetensors", "{}/outside.safetensors", "..", ""])
def test_an_index_cannot_lead_outside_its_folder(sample, tmp_path, shard):
    checkpoint = sample()
    shutil.copy(checkpoint.file, tmp_path / "outside.safetensors")
    checkpoint.index(dict.fromkeys(checkpoint.shard(), shard.format(tmp_path)))
    checkpoint.assert_refused("not a file name in its folder")


def test_a_file_or_swapped_arguments(sample):
    checkpoint = sample()
    with pytest.raises(ValueError, match="pass the checkpoint's folder"):
        load_quantized(checkpoint.model, checkpoint.file)
    with pytest.raises(TypeError, match=r"needs a torch\.nn\.Module"):
        load_quantized(checkpoint.folder, checkpoint.model)


def test_an_incomplete_download(sample):
    checkpoint = sample()
    weight_map = checkpoint.shard()
    checkpoint.index(weight_map | {"proj.bias": "model-0.safetensors"})
    checkpoint.assert_refused("model-0.safetensors lacks proj.bias")
    checkpoint.index(weight_map)
    shard = checkpoint.folder / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    checkpoint.assert_refused(f"cannot read {shard}")
    shard.unlink()
    checkpoint.assert_refused(f"cannot read {shard}")
    (checkpoint.folder / INDEX).unlink()
    checkpoint.assert_refused(f"has no {INDEX}")
    for path in checkpoint.folder.glob("*.safetensors"):
        path.unlink()
    checkpoint.assert_refused("has no .safetensors file")
    checkpoint.config.write_text("{")
    checkpoint.assert_refused("config.json is not valid JSON")
    shutil.rmtree(checkpoint.folder)
    checkpoint.assert_refused("is not a folder")


# Refusals


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("gptq-v1", "quant_method", "bitsandbytes"),
        ("gptq-v1", "bits", 3),
        ("gptq-v1", "group_size", 0),
        ("gptq-v1", "group_size", "32"),
        ("gptq-v1", "checkpoint_format", "marlin"),
        ("gptq-v1", "format", "gptq_v2"),
        ("gptq-v1", "is_marlin_format", True),
        ("gptq-v1", "pack_dtype", "int16"),
        ("gptq-v1", "rotation", "hadamard"),
        ("gptq-v1", "dynamic", {"(": {}}),
        ("gptq-v2-ordered", "group_size", [32]),
        ("awq", "version", "gemv"),
        ("awq", "backend", "llm-awq"),
        ("awq", "bits", 8),
        ("ct-int4", "format", "nvfp4-pack-quantized"),
        ("ct-int4", "sparsity_config", {"format": "sparse-24-bitmask"}),
        ("ct-int4", "config_groups", {}),
        ("ct-int4", f"{GROUP}.weights.type", "float"),
        ("ct-int4", f"{GROUP}.weights.num_bits", 2),
        ("ct-int4", f"{GROUP}.input_activations", {"num_bits": 8}),
        ("ct-int4", f"{GROUP}.output_activations", {"num_bits": 8}),
        ("ct-fp8-static", f"{GROUP}.weights.strategy", "block"),
        ("ct-int8-dynamic", f"{GROUP}.input_activations.symmetric", False),
        ("ct-int8-dynamic", f"{GROUP}.input_activations.type", "float"),
        ("ct-int8-dynamic", f"{GROUP}.input_activations.strategy", "group"),
    ],
)
def test_an_unsupported_setting_is_named(sample, name, setting, value):
    checkpoint = sample(name)
    checkpoint.configure(setting, value)
    checkpoint.assert_refused(setting.rpartition(".")[2])


@pytest.mark.parametrize(
    "name", ["gptq-v2-ordered", "awq", "ct-int4-asymmetric", "ct-int4-ordered", "ct-mixed"]
)
def test_each_tensor_must_be_there_with_its_shape_and_dtype(sample, name):
    checkpoint = sample(name)
    for key, tensor in checkpoint.tensors.items():
        for wrong, message in [
            (None, f"lacks {key}"),
            (tensor[1:], f"{key} has shape"),
            (torch.ones(tensor.shape, dtype=torch.int16), f"{key} is torch.int16"),
        ]:
            checkpoint.store({key: wrong})
            checkpoint.assert_refused(message)
        checkpoint.store({key: tensor})
    checkpoint.assert_loads()


@pytest.mark.parametrize(
    ("name", "key", "tensor", "message"),
    [
        ("gptq-v1", "extra", torch.ones(1), "no place for the checkpoint's extra"),
        ("gptq-v1", "proj.weight", torch.ones(16, 64), "no place for the checkpoint's proj.weight"),
        ("gptq-v1", "other.qweight", torch.ones(1), "the model has no other"),
        ("gptq-v1", "proj.bias", torch.ones(16), "proj.bias is not zero"),
        ("gptq-v1", "proj.g_idx", torch.zeros(64).int(), "proj.g_idx does not put 32 columns"),
        ("gptq-v1", "proj.scales", torch.full((2, 16), 1e6), "not finite in torch.float16"),
        ("gptq-int8", "proj.qzeros", torch.zeros(1, 2).int(), "8-bit weights with zero points"),
        ("ct-int4", "proj.weight_shape", torch.tensor([12, 63]), "proj.weight_shape is [12, 63]"),
        ("ct-int4-unpacked", "proj.weight", torch.full((12, 64), 8).char(), "do not fit in 4 bits"),
        ("ct-int8-dynamic", "proj.weight_zero_point", torch.ones(12, 1).char(), "with zero points"),
        (
            "ct-fp8-weights",
            "proj.weight",
            torch.full((12, 64), -torch.nan).to(torch.float8_e4m3fn),
            "proj.weight holds NaN",
        ),
    ],
)
def test_a_wrong_tensor_is_named(sample, name, key, tensor, message):
    checkpoint = sample(name)
    checkpoint.store({key: tensor})
    checkpoint.assert_refused(message)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("ct-int4", 16, "group_size = 16 is not"), ("ct-int8-packed", 32, "8-bit weights in groups")],
)
def test_unsupported_groups(sample, name, size, message):
    checkpoint = sample(name)
    checkpoint.configure(f"{GROUP}.weights.strategy", "group")
    checkpoint.configure(f"{GROUP}.weights.group_size", size)
    checkpoint.store({"proj.weight_scale": torch.ones(12, 64 // size)})
    checkpoint.assert_refused(message)


def test_another_model_is_refused(sample):
    checkpoint = sample()
    checkpoint.model.norm = nn.LayerNorm(4)
    checkpoint.assert_refused("lacks norm.weight")
    checkpoint.model.proj = nn.Embedding(16, 64)
    checkpoint.assert_refused("not for Embedding")
