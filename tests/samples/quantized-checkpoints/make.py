"""Makes the checkpoints in this folder, from random weights, with each scheme's own package.

Each has float16 linear layers, and `expected/<name>.safetensors` holds their weights as the same
package dequantises them. Run `python make.py PACKAGE` in an environment that has one of these:

    auto-gptq==0.7.1  gptqmodel==7.7.0  autoawq==0.2.9
    compressed-tensors==0.21.0  compressed-tensors==0.12.2 (which still has activation order)

PACKAGE is the name without its version.
"""

import json
import runpy
import sys
from importlib.metadata import distribution
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

HERE = Path(__file__).parent


def save(name, tensors, expected, settings, file="config.json", weights="model.safetensors"):
    for folder in (name, "expected"):
        (HERE / folder).mkdir(exist_ok=True)
    for path, values in (f"{name}/{weights}", tensors), (f"expected/{name}.safetensors", expected):
        save_file({key: value.contiguous() for key, value in values.items()}, HERE / path)
    content = {"quantization_config": settings} if file == "config.json" else settings
    (HERE / name / file).write_text(json.dumps(content) + "\n")


def linear(n, k=64):
    return nn.Linear(k, n, bias=False, dtype=torch.float16).requires_grad_(False)


def rounded(n, k, group_size, bits=4, symmetric=False, reorder=False, lowest_zero=0):
    """A layer whose weights lie on a random grid, and the grid's scales, zeros and groups."""
    size = k if group_size == -1 else group_size
    g_idx = torch.arange(k, dtype=torch.int32) // size
    g_idx = g_idx[torch.randperm(k)] if reorder else g_idx
    scales = (torch.rand(n, -(-k // size)) / 2**bits + 0.001).half().float()
    zeros = torch.randint(lowest_zero, 2**bits, scales.shape).float()
    if symmetric:
        zeros.fill_(2 ** (bits - 1))
    layer = linear(n, k).float()
    layer.weight.copy_((torch.randint(2**bits, (n, k)) - zeros[:, g_idx]) * scales[:, g_idx])
    return layer, scales, zeros, g_idx


def as_proj(module):
    return {f"proj.{key}": value.clone() for key, value in module.state_dict().items()}


def auto_gptq():
    # The package no longer imports with transformers 5, but this file of it runs alone.
    path = distribution("auto_gptq").locate_file("auto_gptq/nn_modules/qlinear/qlinear_cuda.py")
    packed = runpy.run_path(str(path))["QuantLinear"](4, 32, 64, 32, bias=True)
    # Its packer spoils a word that has a zero point of 0.
    layer, scales, zeros, g_idx = rounded(32, 64, 32, reorder=True, lowest_zero=1)
    packed.pack(layer.half(), scales, zeros, g_idx)
    packed.autogptq_cuda_available = False
    expected = {"proj": packed(torch.eye(64, dtype=torch.float16)).T}
    settings = {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}
    names = "quantize_config.json", "gptq_model-4bit-32g.safetensors"
    save("autogptq-ordered", as_proj(packed), expected, settings, *names)


def gptqmodel():
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for name, form, n, k, bits, size, symmetric, reorder in [
        ("gptq-v1", "gptq", 16, 64, 4, 32, False, False),
        ("gptq-v2-ordered", "gptq_v2", 16, 80, 4, 32, False, True),
        ("gptq-symmetric-channel", "gptq", 16, 64, 4, -1, True, False),
        ("gptq-groups-of-256", "gptq", 8, 320, 4, 256, False, True),
        ("gptq-int8", "gptq", 8, 64, 8, -1, True, False),
    ]:
        options = {"bits": bits, "group_size": size, "sym": symmetric, "desc_act": reorder}
        config = QuantizeConfig(**options, format=form, offload_to_disk=False)
        packed = TorchLinear(**options, in_features=k, out_features=n)
        layer, scales, zeros, g_idx = rounded(n, k, size, bits, symmetric, reorder)
        if not symmetric:
            layer.weight[1] += (zeros[1] * scales[1])[g_idx]
            zeros[1] = 0  # which version 1 stores by borrowing from the next
        packed.pack_original(layer, scales, zeros, g_idx)
        expected = {"proj": packed.dequantize_weight().T}
        if form == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        settings = {key: value for key, value in config.to_dict().items() if key != "meta"}
        save(name, as_proj(packed), expected, settings)


def autoawq():
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer, scales, zeros, _ = rounded(32, 64, 32)
    packed = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T, zeros=zeros.T)
    expected = {"proj": dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32).T}
    save("awq", as_proj(packed), expected, AwqConfig(q_group_size=32).to_transformers_dict())


def compressed_tensors():
    import compressed_tensors as ct
    from compressed_tensors.quantization import apply_quantization_config

    def scheme(target="Linear", inputs=None, **weights):
        return {"targets": [target], "weights": weights, "input_activations": inputs}

    int4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
    by_channel = {"num_bits": 8, "strategy": "channel"}
    by_token = {"num_bits": 8, "strategy": "token", "dynamic": True}
    fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    if ct.__version__ == "0.12.2":
        ordered_with_compressed_tensors(scheme(**int4, actorder="group"))
        return
    for name, form, schemes in [
        ("ct-int4", "pack-quantized", [scheme(**int4)]),
        ("ct-int4-asymmetric", "pack-quantized", [scheme(**int4, symmetric=False)]),
        ("ct-int4-unpacked", "naive-quantized", [scheme(**int4, symmetric=False)]),
        ("ct-int8-packed", "pack-quantized", [scheme(**by_channel)]),
        ("ct-int8-dynamic", "int-quantized", [scheme(inputs=by_token, **by_channel)]),
        ("ct-fp8-static", "float-quantized", [scheme(inputs=fp8, **fp8)]),
        ("ct-fp8-weights", "naive-quantized", [scheme(**by_channel, type="float")]),
        (
            "ct-mixed",
            None,
            [
                scheme(**int4),
                scheme("re:.*own$", by_token | {"type": "float"}, **by_channel, type="float"),
            ],
        ),
    ]:
        model = nn.ModuleDict({key: linear(12) for key in ["proj", "down"][: len(schemes)]})
        groups = {f"group_{i}": group for i, group in enumerate(schemes)}
        apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups))
        for layer in model.values():
            calibrate(layer)
        compressor = ct.ModelCompressor.from_pretrained_model(model, quantization_format=form)
        compressor.compress_model(model)
        tensors = {key: value.clone() for key, value in model.state_dict().items()}
        settings = compressor.quantization_config.model_dump(mode="json")
        compressor.decompress_model(model)
        save(name, tensors, {key: layer.weight.data for key, layer in model.items()}, settings)


def calibrate(layer):
    from compressed_tensors.quantization.utils import calculate_qparams

    args = layer.quantization_scheme.weights
    groups = layer.weight.view(*layer.weight_scale.shape, -1)
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), args)
    layer.weight_scale.data.copy_(scales)
    layer.weight_zero_point.data.copy_(zeros)
    if hasattr(layer, "input_scale"):
        layer.input_scale.data.fill_(0.01)


def ordered_with_compressed_tensors(scheme):
    import compressed_tensors as ct

    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    args = config.config_groups["group_0"].weights
    layer, scales, _, g_idx = rounded(12, 64, 32, symmetric=True, reorder=True)
    packer = ct.PackedQuantizationCompressor()
    parts = {"weight_scale": scales.half(), "weight_g_idx": g_idx}
    parts |= packer.compress_weight(layer.weight.half(), scales.half(), args, g_idx=g_idx)
    expected = {"proj": packer.decompress_weight(parts, args)}
    tensors = {f"proj.{key}": value for key, value in parts.items()}
    save("ct-int4-ordered", tensors, expected, config.model_dump(mode="json"))


if __name__ == "__main__":
    torch.manual_seed(0)
    makers = [auto_gptq, gptqmodel, autoawq, compressed_tensors]
    {maker.__name__: maker for maker in makers}[sys.argv[1].replace("-", "_")]()
