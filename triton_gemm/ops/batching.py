"""`torch.vmap`: the mapped dimension becomes one more that the product broadcasts over."""

from collections.abc import Sequence
from typing import Any

import torch

from triton_gemm.ops import library
from triton_gemm.ops.product import PRODUCT


@torch.library.register_vmap(PRODUCT, lib=library.LIBRARY)
def _batched(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> Any:
    mapped = list(zip(arguments[: library.TENSORS], in_dims, strict=False))
    dims = max(x.dim() - (dim is not None) for x, dim in mapped[:2])

    def in_front(tensor: torch.Tensor | None, dim: int | None) -> Any:
        if tensor is None or dim is None:
            return tensor
        return tensor.movedim(dim, 0)[(slice(None), *[None] * (dims + 1 - tensor.dim()))]

    a, b, addend, residual, up, up_addend = (in_front(*pair) for pair in mapped)
    if up is not None:
        b, up = torch.broadcast_tensors(b, up)
    if max(a.dim(), b.dim()) == dims:  # only what is added is mapped
        a = a.expand(info.batch_size, *[1] * (dims - a.dim()), *a.shape)
    tensors = a, b, addend, residual, up, up_addend
    return PRODUCT(*tensors, *arguments[library.TENSORS :]), (0, 1)
