"""What the schemes share: reading one layer's tensors, and making its quantised weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from triton_gemm.core.problem import FLOATS
from triton_gemm.formats.packed import GROUP_SIZES
from triton_gemm.quantized.checkpoints.shards import Shards
from triton_gemm.quantized.tensor import QuantizedTensor


@dataclass(frozen=True)
class Layer:
    """A linear layer of the model, with a weight of shape (n, k), and its tensors in the files."""

    name: str
    module: torch.nn.Linear
    n: int
    k: int
    dtype: torch.dtype
    device: torch.device
    shards: Shards

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.shards

    def read(
        self, part: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int]
    ) -> torch.Tensor:
        return self.shards.read(f"{self.name}.{part}", dtypes, *shapes).to(self.device)

    def skip(self, part: str) -> None:
        self.shards.unread.discard(f"{self.name}.{part}")

    def read_words(self, part: str, *shape: int) -> torch.Tensor:
        return self.read(part, [torch.int32], shape)

    def read_scales(self, part: str, *shapes: Sequence[int]) -> torch.Tensor:
        scales = self.read(part, FLOATS, *shapes).to(self.dtype)
        if not scales.isfinite().all():
            raise ValueError(f"{self.name}.{part} has values that are not finite in {self.dtype}")
        return scales

    def groups(self, group_size: int | None) -> int:
        return 1 if group_size is None else ceil_div(self.k, group_size)

    def read_order(self, part: str, group_size: int | None) -> torch.Tensor | None:
        """From each column's group, the order that makes groups contiguous, unless they are."""
        group_of = self.read(part, [torch.int32, torch.int64], (self.k,)).long()
        contiguous = torch.arange(self.k, device=self.device) // (group_size or self.k)
        if torch.equal(group_of, contiguous):
            return None
        ascending, order = group_of.sort(stable=True)
        if not torch.equal(ascending, contiguous):
            size = group_size or self.k
            raise ValueError(f"{self.name}.{part} does not put {size} columns in each group")
        return order

    def int4(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        group_size: int | None,
        order: torch.Tensor | None = None,
    ) -> QuantizedTensor:
        """Unsigned codes in the weight's own column order, and (n, groups) scales and zeros."""
        if zeros is not None and (zeros == 8).all():
            zeros = None
        if group_size is None or (group_size >= self.k and group_size not in GROUP_SIZES):
            size = None
        else:
            size = max((size for size in GROUP_SIZES if group_size % size == 0), default=None)
            if size is None:
                raise ValueError(
                    f"{self.name}: group_size = {group_size} is not supported "
                    "(only multiples of 32)"
                )
            # A large group becomes several smaller ones with the same scale.
            parent = torch.arange(self.groups(size), device=self.device) // (group_size // size)
            scales = scales[:, parent]
            zeros = None if zeros is None else zeros[:, parent]
        return QuantizedTensor.from_codes(
            codes.contiguous() if order is None else codes[:, order].contiguous(),
            scales.contiguous(),
            None if zeros is None else zeros.contiguous(),
            group_size=size,
            order=order,
        )

    def eight_bit(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        is_symmetric: bool,
        activations: str | None = None,
    ) -> QuantizedTensor:
        if scales.shape[1] > 1:
            raise ValueError(f"{self.name}: 8-bit weights in groups are not supported")
        if not is_symmetric:
            raise ValueError(f"{self.name}: 8-bit weights with zero points are not supported")
        return QuantizedTensor.from_codes(
            codes.contiguous(), scales.contiguous(), activations=activations
        )


class Scheme(Protocol):
    def is_marker(self, name: str, shards: Shards) -> bool:
        """Whether this tensor shows that its layer is quantised."""

    def is_unused(self, name: str) -> bool:
        """Whether this tensor is the scheme's own, and the model has no use for it."""

    def decode(self, layer: Layer) -> QuantizedTensor: ...


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def unpack(words: torch.Tensor, bits: int, length: int) -> torch.Tensor:
    """Each row of int32 words as `length` uint8 fields of 4 or 8 bits, lowest bits first."""
    fields = words.contiguous().flatten().view(torch.uint8)
    if bits == 4:
        fields = torch.stack((fields & 15, fields >> 4), dim=-1)
    return fields.view(len(words), -1)[:, :length]


def signed(fields: torch.Tensor) -> torch.Tensor:
    """Bytes that are offset by 128, as int8."""
    return (fields ^ 128).view(torch.int8)
