"""`triton_gemm::quantize_rows`: the inputs of a layer whose activations are 8-bit too."""

import torch
import triton
from torch import Tensor

from triton_gemm import runtime
from triton_gemm.internals import torch_internals
from triton_gemm.kernels import quantize_rows as kernel
from triton_gemm.ops import routing
from triton_gemm.ops.library import LIBRARY
from triton_gemm.runtime.public import run_once

LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
SMALLEST_SCALE = 2.0**-126  # so that its inverse is finite
_ELEMENTS_FOR_A_WARP = 1024


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Inductor gets torch's operators, which it fuses into the kernel that makes `x`."""
    is_compiled = torch_internals.is_traced() and not routing.is_being_saved()
    return (by_torch if is_compiled else quantize_rows)(x, dtype)


def by_torch(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What the kernel computes. It divides in float64, since Inductor's float32 is approximate."""
    x = x.float()
    most = x.abs().amax(1, keepdim=True) if x.shape[1] else x.new_zeros(len(x), 1)
    scales = (most.double() / LARGEST[dtype]).float().clamp(min=SMALLEST_SCALE)
    values = x * scales.double().reciprocal().float()
    return (values if dtype.is_floating_point else values.round()).to(dtype).contiguous(), scales


def _real(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    device = runtime.device_for(x.device) if x.is_cuda and x.numel() else None
    if device is None or (dtype.is_floating_point and not device.architecture.has_fp8):
        return by_torch(x, dtype)
    (m, k), (codes, scales) = x.shape, _empty(x, dtype)
    block = min(triton.next_power_of_2(k), kernel.LONGEST_BLOCK)
    with torch.cuda.device(x.device):
        run_once(
            kernel.quantize_rows, (m,),
            x.contiguous(), codes, scales, k, LARGEST[dtype], SMALLEST_SCALE, block,
            num_warps=max(block // _ELEMENTS_FOR_A_WARP, 1), enable_fp_fusion=False,
        )  # fmt: skip
    return codes, scales


def _empty(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((x.shape[0], 1), dtype=torch.float32)


LIBRARY.define("quantize_rows(Tensor x, ScalarType dtype) -> (Tensor, Tensor)")
quantize_rows = torch.ops.triton_gemm.quantize_rows.default
torch.library.register_kernel(quantize_rows, None, _real, lib=LIBRARY)
torch.library.register_fake(quantize_rows, _empty, lib=LIBRARY)
