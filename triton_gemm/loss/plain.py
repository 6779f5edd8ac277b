"""The loss under torch's own autograd, for all that the fused kernels do not take.

Each chunk is a checkpoint, so its logits are computed again in backward and are never kept.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from triton_gemm.core.call import Call
from triton_gemm.internals import torch_internals
from triton_gemm.internals.symbolic import surely
from triton_gemm.loss.logits import Options, chunk_size
from triton_gemm.ops import routing

_COPIES = 2  # of a chunk's logits that count towards its size


def losses(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Options
) -> Tensor:
    """Each token's. A target of -1 counts as 0."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    if weight.requires_grad and torch.is_grad_enabled():  # or autograd would sum in 16 bits
        x, weight = x.to(dtype), weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    # A saved program must take any number of tokens, so it cannot have a number of chunks.
    if routing.is_being_saved() or surely(x.shape[0] == 0):
        return _of_a_chunk(x, weight, bias, target, options)
    run: Any = _of_a_chunk
    if torch.is_grad_enabled() and not torch_internals.is_transforming_or_dual():
        run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
    size = chunk_size(x.shape[0], _COPIES * weight.shape[0] * dtype.itemsize)
    chunks = zip(x.split(size), target.split(size), strict=True)
    return torch.cat([run(rows, weight, bias, targets, options) for rows, targets in chunks])


def _of_a_chunk(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Options
) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    call = Call.fused(x, weight.T, bias, mode=options.mode, out_dtype=dtype)
    logits = routing.multiply(call)
    if options.softcap is not None:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    if options.temperature != 1:
        logits = logits / options.temperature
    return torch.nn.functional.cross_entropy(
        logits, target.clamp(min=0).long(), reduction="none", label_smoothing=options.smoothing
    )
