"""compressed-tensors, as LLM Compressor writes it. For 4 bits packed, with G groups:

weight_packed      int32 (N, K / 8)  a word holds eight consecutive inputs, each offset by 8
weight_zero_point  int32 (N / 8, G)  a word holds eight consecutive outputs, likewise
weight_scale       (N, G)
weight_shape       N and K
weight_g_idx       (K,)              each input's group

The other formats have an int8 or FP8 `weight`, and zero points that are not packed.
"""

import torch

from triton_gemm.core.problem import FLOATS
from triton_gemm.quantized.checkpoints.layer import Layer, ceil_div, signed, unpack
from triton_gemm.quantized.checkpoints.settings import Settings
from triton_gemm.quantized.checkpoints.shards import Shards
from triton_gemm.quantized.tensor import QuantizedTensor

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_CACHE_SCALES = (".k_scale", ".v_scale", ".k_zero_point", ".v_zero_point")


class CompressedTensors:
    def __init__(self, settings: Settings) -> None:
        settings.section("sparsity_config").choice("format", "dense", default="dense")
        _refuse_online_transforms(settings.section("transform_config"))
        self._format = settings.choice("format", *_FORMATS, "mixed-precision")
        self._has_cache_scales = bool(settings.values.get("kv_cache_scheme"))
        self._groups = {
            str(target): group
            for group in settings.section("config_groups").sections().values()
            for target in group.get("targets", list, [])
        }

    def is_marker(self, name: str, shards: Shards) -> bool:
        if name.endswith(".weight"):
            return shards.has_8_bits(name)
        return name.endswith((".weight_packed", ".weight_scale"))

    def is_unused(self, name: str) -> bool:
        return self._has_cache_scales and name.endswith(_CACHE_SCALES)

    def decode(self, layer: Layer) -> QuantizedTensor:
        group = self._group_of(layer)
        group.refuse("output_activations")
        is_packed = group.choice("format", *_FORMATS, default=self._format) == "pack-quantized"
        weights = group.section("weights")
        kind = weights.choice("type", "int", *([] if is_packed else ["float"]), default="int")
        bits = weights.choice("num_bits", *([4, 8] if kind == "int" else [8]))
        strategy = weights.choice("strategy", "tensor", "channel", "group")
        group_size = weights.group_size() if strategy == "group" else None
        activations = _activations(layer, group.section("input_activations"), kind, bits)

        if strategy == "tensor":
            stored = layer.read_scales("weight_scale", (1,), (), (1, 1))
        else:
            stored = layer.read_scales("weight_scale", (layer.n, layer.groups(group_size)))
        scales = stored.expand(layer.n, layer.groups(group_size))
        zeros = None
        if layer.has("weight_zero_point") or not weights.get("symmetric", bool, True):
            zeros = _read_zeros(layer, bits, stored.shape).expand_as(scales)
        order = None
        is_reordered = weights.values.get("actorder") in (True, "group", "dynamic")
        if layer.has("weight_g_idx") or (is_reordered and group_size):
            order = layer.read_order("weight_g_idx", group_size)
        codes = _read_packed(layer, bits) if is_packed else _read_unpacked(layer, kind, bits)
        if bits == 8:
            return layer.eight_bit(codes, scales, zeros is None or not zeros.any(), activations)
        if zeros is not None:
            zeros = _offset_by_8(zeros, f"{layer.name}.weight_zero_point")
        return layer.int4(codes, scales, zeros, group_size, order)

    def _group_of(self, layer: Layer) -> Settings:
        """A layer's name comes before a pattern, and a pattern before its class."""
        if layer.name in self._groups:
            return self._groups[layer.name]
        targets = sorted(self._groups.items())
        for target, group in targets:
            if target.startswith("re:") and group.matches(target[3:], layer.name):
                return group
        for target, group in targets:
            if any(base.__name__ == target for base in type(layer.module).__mro__):
                return group
        raise ValueError(f"{layer.name} is quantised, but none of the config_groups targets it")


def _refuse_online_transforms(transforms: Settings) -> None:
    """A rotation that is already folded into the weights needs nothing from us."""
    for group in transforms.section("config_groups").sections().values():
        for use in group.get("apply", list, []):
            Settings({"apply": use}, group.source).section("apply").choice(
                "location", "weight_input", "weight_output"
            )


def _activations(layer: Layer, inputs: Settings, kind: str, bits: int) -> str | None:
    if not inputs.values:
        return None
    if bits != 8:
        raise ValueError(f"{inputs.source}: not supported with {bits}-bit weights")
    inputs.choice("num_bits", 8)
    inputs.choice("type", kind, default="int")
    inputs.choice("symmetric", True, default=True)
    inputs.choice("strategy", "token", "tensor")
    # A scale for each row, found at run time, replaces a calibrated one. It never clips.
    layer.skip("input_scale")
    layer.skip("input_zero_point")
    return "int8" if kind == "int" else "fp8"


def _read_packed(layer: Layer, bits: int) -> torch.Tensor:
    shape = layer.read("weight_shape", [torch.int64, torch.int32], (2,)).tolist()
    if shape != [layer.n, layer.k]:
        raise ValueError(
            f"{layer.name}.weight_shape is {shape}, but the model needs {[layer.n, layer.k]}"
        )
    words = layer.read_words("weight_packed", layer.n, ceil_div(layer.k * bits, 32))
    fields = unpack(words, bits, layer.k)
    return fields if bits == 4 else signed(fields)


def _read_unpacked(layer: Layer, kind: str, bits: int) -> torch.Tensor:
    dtype = torch.int8 if kind == "int" else torch.float8_e4m3fn
    codes = layer.read("weight", [dtype], (layer.n, layer.k))
    if kind == "float" and ((codes.view(torch.uint8) & 127) == 127).any():
        raise ValueError(f"{layer.name}.weight holds NaN")
    return codes if bits == 8 else _offset_by_8(codes, f"{layer.name}.weight")


def _read_zeros(layer: Layer, bits: int, shape: torch.Size) -> torch.Tensor:
    """Signed zero points. Early releases left them unpacked in every format."""
    part = "weight_zero_point"
    packed = (ceil_div(layer.n * bits, 32), shape[-1] if shape else 1)
    zeros = layer.read(part, [torch.int32, torch.int8, torch.float8_e4m3fn, *FLOATS], shape, packed)
    # The dtype says which of the two shapes is right.
    if zeros.dtype == torch.int32:
        return unpack(layer.read_words(part, *packed).T, bits, layer.n).T.float() - 2 ** (bits - 1)
    return layer.read(part, [zeros.dtype], shape).float()


def _offset_by_8(values: torch.Tensor, name: str) -> torch.Tensor:
    if not ((values >= -8) & (values <= 7)).all():
        raise ValueError(f"{name} has values that do not fit in 4 bits")
    return (values + 8).to(torch.uint8)
