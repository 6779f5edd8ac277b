"""What a quantised weight holds: a few plain tensors, and a header that says how to read them."""

from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_gemm.core import rules
from triton_gemm.formats.packed import (
    CODE_DTYPES,
    DEPTH,
    FP8_FACTOR,
    GROUP_SIZES,
    LARGEST_SCALE,
    SCALE_DTYPES,
    PackedShape,
    Packing,
)
from triton_gemm.ops import unpacking

_NO_ZERO_POINT = 8  # the middle of int4's codes
_LARGEST_ZERO_POINT = 16  # some checkpoints store it less one


class Header(NamedTuple):
    format: str
    group_size: int | None  # None for a scale by channel
    activations: str | None
    n: int
    k: int
    dtype: torch.dtype  # of the values
    scale_dtype: torch.dtype

    @property
    def packed(self) -> PackedShape:
        """`index` makes Dynamo take the sizes as constants, even with `dynamic=True`."""
        packing = Packing(self.format, index(self.group_size or DEPTH), self.scale_dtype)
        return PackedShape(packing, index(self.n), index(self.k))


class Storage(NamedTuple):
    """With 8-bit activations, `codes` and `scales` are plain, as `scaled_mm` takes them.

    Otherwise `codes` has the blocks of `formats/packed.py`, which hold the scales too.
    """

    header: Header
    codes: Tensor
    scales: Tensor | None = None
    order: Tensor | None = None  # column j of the codes is column `order[j]` of the weight

    def dequantize(self) -> Tensor:
        if self.scales is None:
            weight = unpacking.unpack(self.codes, self.header.packed, self.header.dtype)
        else:
            weight = (self.codes.float() * self.scales).to(self.header.dtype)
        return weight if self.order is None else weight.index_select(1, self.order.argsort())

    def map(self, function: Any) -> "Storage":
        scales, order = (x if x is None else function(x) for x in self[2:])
        return Storage(self.header, function(self.codes), scales, order)

    def check(self) -> None:
        """Raises `ValueError` unless the kernels can safely read it."""
        header = self.header
        check_scheme(header.format, header.group_size, header.activations)
        _check_dtype(header.dtype)
        _check_dtype(header.scale_dtype)
        if header.activations:
            _check("codes", self.codes, (header.n, header.k), CODE_DTYPES[header.format])
            _check("scales", self.scales, (header.n, 1), torch.float32)
        elif self.scales is not None:
            raise ValueError("a packed weight holds its own scales")
        else:
            try:
                rules.check_blocks(self.codes, header.packed)
            except RuntimeError as error:
                raise ValueError(str(error)) from None
        if self.order is not None:
            _check("order", self.order, (header.k,), torch.int64)
            every = torch.arange(header.k, device=self.order.device)
            if not (self.order.is_meta or self.order.sort()[0].equal(every)):
                raise ValueError(f"order must hold each number from 0 to {header.k - 1} once")


def check_scheme(format: object, group_size: object, activations: object) -> None:
    if format not in tuple(CODE_DTYPES):
        raise ValueError(f"format must be one of {tuple(CODE_DTYPES)}, but got {format!r}")
    if group_size is not None and (group_size not in GROUP_SIZES or type(group_size) is not int):
        raise ValueError(
            f"group_size must be one of {GROUP_SIZES}, or None for a scale by channel, "
            f"but got {group_size!r}"
        )
    if activations not in (None, "int8", "fp8"):
        raise ValueError(f"activations must be None, 'int8' or 'fp8', but got {activations!r}")
    if activations not in (None, format):
        raise ValueError(f"activations={activations!r} needs that format too, but got {format!r}")


def from_codes(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, *, group_size: int | None,
    order: Tensor | None, activations: str | None, dtype: torch.dtype,
) -> Storage:  # fmt: skip
    format = next((name for name, x in CODE_DTYPES.items() if x == codes.dtype), None)
    if format is None or codes.dim() != 2:
        raise ValueError(
            f"codes must be a matrix of {' or '.join(map(str, CODE_DTYPES.values()))}, "
            f"but got {codes.dtype} of shape {tuple(codes.shape)}"
        )
    check_scheme(format, group_size, activations)
    _check_dtype(dtype)
    n, k = codes.shape
    _check("scales", scales, shape := (n, -(-k // group_size) if group_size else 1), scales.dtype)
    if format == "int4":
        zeros = codes.new_full(shape, _NO_ZERO_POINT) if zeros is None else zeros
        _check("zeros", zeros, shape, torch.uint8)
        _check_values(codes > 15, "int4's codes must be from 0 to 15")
        _check_values(zeros > _LARGEST_ZERO_POINT, "int4's zero points must be from 0 to 16")
    elif zeros is not None or group_size:
        raise ValueError(f"{format} has one scale for each channel, and no zero points")
    if format == "fp8":  # the kernels would read it as a number
        _check_values(codes.view(torch.uint8) & 0x7F == 0x7F, "fp8's codes must not be NaN")
    most = min(LARGEST_SCALE, torch.finfo(dtype).max / (FP8_FACTOR if format == "fp8" else 1))
    if not activations:
        _check_values(
            ~(scales.abs() <= most), f"{format}'s scales must be finite, and {most:.3g} at most"
        )

    header = Header(format, group_size, activations, n, k, dtype, dtype)
    if activations:
        header = header._replace(scale_dtype=torch.float32)
        storage = Storage(header, codes.contiguous(), scales.float().contiguous(), order)
    else:
        storage = Storage(header, header.packed.pack(codes, scales, zeros), None, order)
    storage.check()
    return storage


def _check(name: str, x: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if x is None or x.shape != shape or x.dtype != dtype:
        got = None if x is None else f"{x.dtype} of shape {tuple(x.shape)}"
        raise ValueError(f"{name} must be {dtype} of shape {shape}, but got {got}")


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in SCALE_DTYPES.values():
        raise ValueError(f"a quantised weight is bf16, fp16 or float32, not {dtype}")


def _check_values(is_wrong: Tensor, rule: str) -> None:
    if not is_wrong.is_meta and is_wrong.any():
        raise ValueError(rule)
