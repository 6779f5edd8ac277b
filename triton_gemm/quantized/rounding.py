"""`tg.quantize`: rounds each weight to its nearest code, with no calibration data."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_gemm.formats.packed import CODE_DTYPES, FP8_FACTOR, LARGEST_SCALE, PANEL, SCALE_DTYPES
from triton_gemm.ops.row_quantizer import LARGEST
from triton_gemm.quantized import storage
from triton_gemm.quantized.storage import Storage
from triton_gemm.quantized.tensor import QuantizedTensor

_SLICE_ELEMENTS = 2**22  # at a time, so that the float32 copies stay small
_LARGEST_WEIGHT = LARGEST_SCALE  # no format has a scale larger than its largest weight


def quantize(
    weight: Tensor,
    format: str,
    *,
    group_size: int | None = 128,
    zero_point: bool = True,
    activations: str | None = None,
) -> QuantizedTensor:
    """A layer's weight, of shape (N, K), in `"int4"`, `"int8"` or `"fp8"`.

    Args:
        group_size: For int4, the 32, 64 or 128 neighbours along K that share a scale, or None for
            all of a row. The 8-bit formats always have one scale for each row.
        zero_point: For int4, whether each group has an offset too, which is more accurate.
        activations: `"int8"` or `"fp8"`, the same as `format`, also quantises each input row.
    """
    storage.check_scheme(format, group_size, activations)
    check_weight(weight, "weight")
    group_size = group_size if format == "int4" else None

    def of_rows(rows: Tensor) -> Storage:
        parts: tuple[Any, ...]
        if format == "int4":
            parts = to_four_bits(rows, group_size, zero_point)
        else:
            parts = *_to_eight_bits(rows, CODE_DTYPES[format], activations is not None), None
        return storage.from_codes(
            *parts, group_size=group_size, order=None, activations=activations, dtype=weight.dtype
        )

    count = max(_SLICE_ELEMENTS // max(weight.shape[1], 1) // PANEL, 1) * PANEL
    headers, codes, scales, _ = zip(*map(of_rows, weight.detach().split(count)), strict=True)
    header = headers[0]._replace(n=len(weight))
    return QuantizedTensor(
        Storage(header, torch.cat(codes), torch.cat(scales) if activations else None)
    )


def check_weight(weight: object, name: str) -> None:
    if not isinstance(weight, Tensor):
        raise TypeError(f"{name} must be a tensor, but got {type(weight).__name__}")
    if isinstance(weight, QuantizedTensor):
        raise ValueError(f"{name} is quantised already")
    if type(weight) not in (Tensor, torch.nn.Parameter) or weight.layout != torch.strided:
        kind = f"{type(weight).__name__} of layout {weight.layout}"
        raise ValueError(f"{name} must be a plain tensor, but got a {kind}")
    if weight.dim() != 2 or weight.dtype not in SCALE_DTYPES.values():
        raise ValueError(
            f"{name} must be a matrix of bf16, fp16 or float32, "
            f"but got {weight.dtype} of shape {tuple(weight.shape)}"
        )
    if weight.numel() and not weight.is_meta:
        most = torch.stack(weight.detach().aminmax()).abs().max().item()
        if not most <= _LARGEST_WEIGHT:
            found = f"a value of {most:.3g}" if math.isfinite(most) else "a NaN or an infinity"
            raise ValueError(f"{name} has {found}, and codes hold up to {_LARGEST_WEIGHT:.3g}")


def to_four_bits(rows: Tensor, group_size: int | None, zero_point: bool) -> tuple[Tensor, ...]:
    (n, k), dtype = rows.shape, rows.dtype
    count, size = (-(-k // group_size), group_size) if group_size else (1, max(k, 1))
    groups = functional.pad(rows.float(), (0, count * size - k)).view(n, count, size)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    if zero_point:
        scales = _rounded_up(high / 15 - low / 15, dtype)
        zeros = (-low / scales).round()
    else:
        scales = _rounded_up(torch.maximum(high, -low) / 7.5, dtype)
        zeros = torch.full_like(scales, 8)
    most = (torch.finfo(dtype).max / scales).floor()  # or the largest weights could overflow
    codes = ((groups / scales).round().clamp(-most, most) + zeros).clamp(0, 15).flatten(1)[:, :k]
    return codes.to(torch.uint8), scales[..., 0], zeros[..., 0].to(torch.uint8)


def _to_eight_bits(rows: Tensor, codes: torch.dtype, is_plain: bool) -> tuple[Tensor, Tensor]:
    """A packed scale is rounded to the weight's dtype, and a plain one is float32."""
    values, factor = rows.float(), FP8_FACTOR if codes.is_floating_point else 1
    scales = functional.pad(values.abs(), (0, 1)).amax(1, keepdim=True) / LARGEST[codes]
    scales = _rounded_up(scales * factor, torch.float32 if is_plain else rows.dtype) / factor
    # Rounding a scale up can take the largest code past the dtype's range, but not the next one.
    overflows = (scales * LARGEST[codes]).to(rows.dtype).isinf()
    most = LARGEST[codes] - overflows * (32 if codes.is_floating_point else 1)
    values = (values / scales).clamp(-most, most)
    return (values if codes.is_floating_point else values.round()).to(codes), scales


def _rounded_up(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """To a value of `dtype` that is not 0, so that no weight is clipped."""
    nearest = scales.clamp(min=FP8_FACTOR * torch.finfo(torch.float32).tiny).to(dtype)
    is_short = (nearest < scales) | (nearest == 0)
    return nearest.nextafter(torch.full_like(nearest, torch.inf)).where(is_short, nearest).float()
