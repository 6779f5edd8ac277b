"""AWQ's GEMM version, as AutoAWQ writes it. With G groups:

qweight  int32 (K, N / 8)  a word holds eight consecutive outputs, the even ones first
qzeros   int32 (G, N / 8)  likewise
scales   (G, N)
"""

import torch

from triton_gemm.quantized.checkpoints.layer import Layer, ceil_div, unpack
from triton_gemm.quantized.checkpoints.settings import Settings
from triton_gemm.quantized.checkpoints.shards import Shards
from triton_gemm.quantized.tensor import QuantizedTensor


class Awq:
    def __init__(self, settings: Settings) -> None:
        for key in ("version", "checkpoint_format", "format"):
            settings.choice(key, "gemm", default="gemm")
        if settings.get("backend", str) == "llm-awq":
            raise settings.unsupported("backend", "it packs weights in another way")
        settings.choice(settings.spelling("bits", "w_bit"), 4)
        self._group_size = settings.group_size(settings.spelling("group_size", "q_group_size"))

    def is_marker(self, name: str, shards: Shards) -> bool:
        return name.endswith((".qweight", ".qzeros"))

    def is_unused(self, name: str) -> bool:
        return False

    def decode(self, layer: Layer) -> QuantizedTensor:
        groups = layer.groups(self._group_size)
        codes = _read_fields(layer, "qweight", layer.k)
        zeros = _read_fields(layer, "qzeros", groups)
        scales = layer.read_scales("scales", (groups, layer.n)).T
        return layer.int4(codes, scales, zeros, self._group_size)


def _read_fields(layer: Layer, part: str, rows: int) -> torch.Tensor:
    """The stored (rows, N / 8) words as (N, rows) values."""
    words = ceil_div(layer.n, 8)
    fields = unpack(layer.read_words(part, rows, words), 4, 8 * words)
    # Field 4 * odd + pair of a word is its output 2 * pair + odd.
    return fields.view(rows, words, 2, 4).permute(1, 3, 2, 0).reshape(-1, rows)[: layer.n]
