"""torch computes the products whose devices, dtypes or layouts the kernels do not take."""

import warnings
from contextlib import nullcontext

import torch
from torch.nn import functional

from triton_gemm import scales
from triton_gemm.core import rules
from triton_gemm.fusion import Fusion, group_slices
from triton_gemm.internals import torch_internals


def multiply(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    fusion: Fusion | None,
) -> torch.Tensor:
    """For operands that autocast has already seen."""
    terms = () if fusion is None else fusion.terms
    if any(x is not None and x.is_nested for x in (a, b, *terms)):  # no one shape to check
        rules.result_dtype(op, a.dtype, b.dtype, out_dtype)
    else:
        rules.check_operands(op, a, b, out, out_dtype, fusion)
    if a.is_cuda and a.dtype == (out_dtype or a.dtype) == torch.int8 and a.numel() * b.numel():
        raise NotImplementedError(f"{op} on int8 operands needs out_dtype=torch.int32 on a GPU")
    if fusion is not None and fusion.scales:
        pairs = zip((a, b), fusion.scales, strict=True)
        a, b = (scales.dequantised(*pair, torch.float32) for pair in pairs)
    elif a.is_cuda and out_dtype == torch.int32:  # a GPU has no integer matmul, and this is exact
        a, b = a.double(), b.double()
    elif out_dtype is not None:  # torch has `out_dtype` on CUDA alone, so widen instead
        a, b = a.to(out_dtype), b.to(out_dtype)
        fusion = fusion and fusion.map(lambda term: term.to(out_dtype))
    casting = torch_internals.is_any_autocast_enabled()
    with (
        torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False) if casting else nullcontext()
    ):
        result = eager(op, a, b, fusion)
    result = result if out_dtype is None else result.to(out_dtype)
    return result if out is None else deliver(result, out)


def eager(op: str, a: torch.Tensor, b: torch.Tensor, fusion: Fusion | None) -> torch.Tensor:
    """The torch code that a user would write for the same result."""
    if op in rules.LAYERS:
        fusion = fusion or Fusion()
        up_sums = None if fusion.up is None else _linear(a, fusion.up, fusion.up_addend)
        rest = fusion._replace(addend=None, up_addend=None)
        return rest.finish(_linear(a, b, fusion.addend), up_sums)
    if fusion is None:
        return getattr(torch, op)(a, b)
    if fusion.offsets is not None:
        offsets = fusion.offsets
        return group_by_group(a, b, [0] * len(offsets) if offsets.is_meta else offsets.tolist())
    if op in rules.UPDATES:
        return getattr(torch, op)(fusion.addend, a, b, beta=fusion.beta, alpha=fusion.alpha)
    return fusion.finish(a @ b, None if fusion.up is None else a @ fusion.up)


def group_by_group(a: torch.Tensor, b: torch.Tensor, offsets: list[int]) -> torch.Tensor:
    if b.dim() == 2:
        products = [a[:, part] @ b[part] for part in group_slices(offsets, len(b))]
        return torch.stack(products) if products else a.new_empty(0, len(a), b.shape[1])
    result = a.new_zeros(len(a), b.shape[2])
    for part, matrix in zip(group_slices(offsets, len(a)), b, strict=True):
        result[part] = a[part] @ matrix
    return result


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if bias is None or (bias.dim(), weight.dim()) == (1, 2):
        return functional.linear(x, weight, bias)
    return functional.linear(x, weight) + bias  # `linear` takes such a bias for some x only


def deliver(result: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Give `out` a result that was computed elsewhere."""
    if out.shape != result.shape:
        if out.numel():
            message = f"out had shape {tuple(out.shape)} and is resized to {tuple(result.shape)}"
            warnings.warn(f"{message}; as in torch, only an empty one should be", stacklevel=2)
        out.resize_(result.shape)
    return out.copy_(result)
