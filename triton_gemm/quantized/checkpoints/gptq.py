"""GPTQ, as AutoGPTQ and GPTQModel write it. For 4 bits, with G groups:

qweight  int32 (K / 8, N)  a word holds eight consecutive inputs
qzeros   int32 (G, N / 8)  a word holds eight consecutive outputs
scales   (G, N)
g_idx    (K,)              each input's group
"""

from triton_gemm.core.problem import FLOATS
from triton_gemm.quantized.checkpoints.layer import Layer, ceil_div, signed, unpack
from triton_gemm.quantized.checkpoints.settings import Settings
from triton_gemm.quantized.checkpoints.shards import Shards
from triton_gemm.quantized.tensor import QuantizedTensor

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class Gptq:
    def __init__(self, settings: Settings) -> None:
        settings.refuse("is_marlin_format", "rotation", "activation", "adapter")
        settings.choice("pack_dtype", "int32", default="int32")
        formats = {
            settings.choice(key, "gptq", "gptq_v2")
            for key in ("checkpoint_format", "format")
            if settings.values.get(key) is not None
        }
        if len(formats) > 1:
            raise settings.unsupported("format", "it differs from checkpoint_format")
        self._is_v1 = "gptq_v2" not in formats
        self._settings = settings

    def is_marker(self, name: str, shards: Shards) -> bool:
        return name.endswith((".qweight", ".qzeros", ".g_idx"))

    def is_unused(self, name: str) -> bool:
        return False

    def decode(self, layer: Layer) -> QuantizedTensor:
        settings = self._settings_of(layer.name)
        bits = settings.choice("bits", 4, 8)
        group_size = settings.group_size()
        n, k, groups = layer.n, layer.k, layer.groups(group_size)
        codes = unpack(layer.read_words("qweight", ceil_div(k * bits, 32), n).T, bits, k)
        scales = layer.read_scales("scales", (groups, n)).T
        zero_words = layer.read_words("qzeros", groups, ceil_div(n * bits, 32))
        if self._is_v1:
            # Version 1 stores each zero point less one. GPTQModel subtracts from whole words, where
            # a zero point of 0 borrows from the next, so this addition must carry.
            zero_words = zero_words + _ONE_IN_EACH_FIELD[bits]
        zeros = unpack(zero_words, bits, n).T
        order = None
        if layer.has("g_idx") or (settings.get("desc_act", bool) and groups > 1):
            order = layer.read_order("g_idx", group_size)
        # AutoGPTQ gives every layer a bias.
        if (
            layer.module.bias is None
            and layer.has("bias")
            and layer.read("bias", FLOATS, (n,)).any()
        ):
            raise ValueError(f"{layer.name}.bias is not zero, but the model's layer has no bias")
        if bits == 8:
            return layer.eight_bit(signed(codes), scales, bool((zeros == 128).all()))
        return layer.int4(codes, scales, zeros, group_size, order)

    def _settings_of(self, layer: str) -> Settings:
        """GPTQModel's `dynamic` changes the settings of the layers that a pattern matches first."""
        dynamic = self._settings.section("dynamic")
        for pattern, changes in dynamic.sections().items():
            if dynamic.matches(pattern.removeprefix("+:").removeprefix("-:"), layer):
                return Settings(self._settings.values | changes.values, changes.source)
        return self._settings
