"""`triton_gemm::unpack`: a packed weight as a dense tensor, in one kernel on a GPU."""

from typing import Any

import torch
from torch import Tensor

from triton_gemm import runtime
from triton_gemm.core import rules
from triton_gemm.formats.packed import PackedShape, Packing
from triton_gemm.kernels.packed import PackingTraits, unpack_weight
from triton_gemm.ops.library import LIBRARY

# A `PackedShape`, as an operator's arguments.
SHAPE_SCHEMA = "str codes, int group_size, ScalarType scale_dtype, SymInt n, SymInt k"


def flattened(packed: PackedShape) -> tuple[Any, ...]:
    return *packed.packing, packed.n, packed.k


def shape_from(*arguments: Any) -> PackedShape:
    *packing, n, k = arguments
    return PackedShape(Packing(*packing), n, k)


def unpack(blocks: Tensor, packed: PackedShape, dtype: torch.dtype) -> Tensor:
    return _UNPACK(blocks, dtype, *flattened(packed))


def _real(blocks: Tensor, dtype: torch.dtype, *shape: Any) -> Tensor:
    packed, weight = shape_from(*shape), _empty(blocks, dtype, *shape)
    if not (blocks.is_cuda and runtime.device_for(blocks.device) and weight.numel()):
        return packed.decode(blocks, dtype)
    arguments = blocks.contiguous(), weight, packed.n, packed.k
    with torch.cuda.device(blocks.device):
        grid = (blocks.shape[0] * blocks.shape[1],)
        unpack_weight[grid](*arguments, PackingTraits.of(packed.packing, dtype))
    return weight


def _empty(blocks: Tensor, dtype: torch.dtype, *shape: Any) -> Tensor:
    rules.check_blocks(blocks, packed := shape_from(*shape))
    return blocks.new_empty((packed.n, packed.k), dtype=dtype)


LIBRARY.define(f"unpack(Tensor blocks, ScalarType dtype, {SHAPE_SCHEMA}) -> Tensor")
_UNPACK = torch.ops.triton_gemm.unpack.default
torch.library.register_kernel(_UNPACK, None, _real, lib=LIBRARY)
torch.library.register_fake(_UNPACK, _empty, lib=LIBRARY)
