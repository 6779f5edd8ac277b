"""The operators of torch that `tg.enable()` overrides, and which of their calls we may take.

We may take a call only if torch would accept it, and would lay out its result as we do. Any other
goes to torch's own kernel, which then gives torch's result or raises torch's error.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from triton_gemm.core import rules
from triton_gemm.core.call import Call
from triton_gemm.core.operand import VECTOR_BYTES, TensorSpec
from triton_gemm.core.problem import FLOATS, FP8
from triton_gemm.internals import torch_internals
from triton_gemm.ops.torch_products import UPDATES, TorchProduct, overloads_of

# `mv` has no kernel of its own: it calls `addmv_`.
_NAMES = ("mm", "bmm", *UPDATES, "_int_mm", "_scaled_mm", "_grouped_mm")
_RANKS = {"bmm": (3, 3), "baddbmm": (3, 3), "addmv": (2, 1)}

OTHER_FORM = "we have no kernel for this form of the call, or it is an error"
OTHER_DTYPE = "we have no kernel for this dtype"
EMPTY = "there is nothing to multiply"


def overridden(key: str) -> Iterator[Any]:
    """Each overload that torch has a kernel for, at this dispatch key."""
    return (x for x in overloads_of(_NAMES) if torch_internals.has_kernel(x.name(), key))


def as_call(product: TorchProduct) -> Call | str:
    """The call for our kernels, or why there is none."""
    name = product.name.removesuffix("_")
    if product.operands[0].dtype not in (*FLOATS, *FP8, torch.int8, torch.complex64):
        return OTHER_DTYPE
    if (call := product.whole()) is None or not all(map(_is_plain, call.all_tensors)):
        return OTHER_FORM
    a, b = call.tensors[:2]
    if not (a.numel() and b.numel()) or call.scalars[:1] == (0,):
        return EMPTY
    if name != "_grouped_mm" and (a.dim(), b.dim()) != _RANKS.get(name, (2, 2)):
        return OTHER_FORM
    try:
        shape, _ = rules.check(call)
    except RuntimeError:
        return OTHER_FORM
    may_resize = "out" in product.arguments and not product.arguments["out"].numel()
    fits = call.out is None or call.out.shape == shape or may_resize
    accepts = _RULES.get(name, _dense)
    return call if fits and accepts(call, product.arguments, shape) else OTHER_FORM


def _is_plain(x: Tensor) -> bool:
    """Whether its memory is all there is to it, and has not been freed."""
    needed = x.storage_offset() * x.itemsize + TensorSpec.of(x).span_bytes
    has_names = any(getattr(x, "names", ()))  # torch is dropping them
    return bool(needed <= x.untyped_storage().nbytes()) and not (x.is_neg() or has_names)


def _dense(call: Call, given: dict[str, Any], shape: tuple[int, ...]) -> bool:
    if any(isinstance(x, complex) for x in call.scalars):
        return False
    if any(math.isnan(x) or abs(x) > torch.finfo(torch.float32).max for x in call.scalars):
        return False
    # With `out_dtype`, some releases of torch do not broadcast the addend, or do not resize `out`.
    wanted = [x for x in (call.named.get("addend"), call.out) if x is not None]
    is_exact = call.out_dtype is None or all(x.shape == shape for x in wanted)
    if call.tensors[0].is_complex():
        lies_well = all(rules.has_real_rows(x, call) for x in wanted)
        return is_exact and lies_well and rules.suits_the_kernels(call)
    return call.tensors[0].dtype in FLOATS and is_exact


def _int8(call: Call, given: dict[str, Any], shape: tuple[int, ...]) -> bool:
    a, b = call.tensors
    (m, k), n = a.shape, b.shape[1]
    has_room = call.out is None or (call.out.shape == shape and call.out.is_contiguous())
    is_aligned = a.is_contiguous() and _is_aligned(a) and _is_aligned(b) and _is_dense(b)
    has_kernel = m % 32 == 0 or not b.is_contiguous()  # in cuBLAS
    return m > 16 and k % 8 == n % 8 == 0 and has_room and is_aligned and has_kernel


def _scaled(call: Call, given: dict[str, Any], shape: tuple[int, ...]) -> bool:
    a, b, of_a, of_b, *bias = call.tensors
    (m, k), n = a.shape, b.shape[1]
    if a.dtype not in FP8 or given["scale_result"] is not None or k % 16 or n % 16:
        return False
    if not all(x.is_contiguous() and _is_aligned(x) for x in (a, b.t(), *call.all_tensors[2:])):
        return False
    if bias and not bias[0].dtype == call.out_dtype != torch.float32:
        return False
    if of_a.numel() == of_b.numel() == 1:
        return max(of_a.dim(), of_b.dim()) <= 2 and torch.float8_e4m3fn in (a.dtype, b.dtype)
    by_row = (of_a.shape, of_b.shape) == ((m, 1), (1, n))
    return by_row and b.dtype == torch.float8_e4m3fn and call.out_dtype == torch.bfloat16


def _grouped(call: Call, given: dict[str, Any], shape: tuple[int, ...]) -> bool:
    a, b, offsets = call.tensors
    if given["bias"] is not None or given["out_dtype"] not in (None, a.dtype):
        return False
    has_offsets = offsets.dtype == torch.int32 and offsets.dim() == 1 and offsets.is_contiguous()
    is_padded = shape[-1] * a.itemsize % VECTOR_BYTES  # torch aligns each row of the result
    return has_offsets and not is_padded and all(_is_dense(x) and _is_aligned(x) for x in (a, b))


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or x.mT.is_contiguous()


def _is_aligned(x: Tensor) -> bool:
    """Whether each of its rows or columns starts on 16 bytes."""
    pitch = max(x.stride()[-2:], default=1)
    is_vector = x.dim() < 2 or (1 in x.shape and x.dtype == torch.float32)  # scales, or a bias
    return x.data_ptr() % VECTOR_BYTES == 0 and (
        is_vector or pitch * x.itemsize % VECTOR_BYTES == 0
    )


_RULES = {"_int_mm": _int8, "_scaled_mm": _scaled, "_grouped_mm": _grouped}
