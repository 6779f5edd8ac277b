"""The passes over the tokens (docs/internals/loss.md)."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from triton_gemm import dispatch
from triton_gemm.core.call import Call
from triton_gemm.kernels import cross_entropy as kernels
from triton_gemm.kernels.cross_entropy import COLS, WARPS, Statistics
from triton_gemm.loss.logits import Logits
from triton_gemm.loss.sums import Sums
from triton_gemm.runtime.public import run_once

Gradients = tuple[Tensor, Tensor, Tensor]  # of x, the weight and the bias; empty if not wanted
_SCALING_PROGRAMS = 1024
_FP16_BITS = 15  # the highest power of two that fp16 holds


def losses(logits: Logits) -> tuple[Tensor, Tensor, Tensor]:
    """As `Logits.losses`. It takes one product."""
    statistics = logits.new_statistics()
    for chunk in logits.chunks():
        logits.store_exponentials(chunk, statistics)
    return logits.losses(statistics)


def gradients(
    logits: Logits, log_sum: Tensor, share: Tensor, weights: Tensor, wanted: Sequence[bool]
) -> Gradients:
    """Of the losses' weighted sum, after `losses`. It takes three products more."""
    (of_x, of_weight, of_bias), mode = _allocate(logits, wanted), logits.options.mode
    weights, scale = weights / logits.options.temperature, None
    if logits.x.dtype is torch.float16:
        weights = weights / (scale := _scale_for_fp16(weights))
    for chunk in logits.chunks():
        logits.store_gradient(chunk, log_sum[chunk], share[chunk], weights[chunk])
        call, x = Call((logits.of(chunk), logits.weight), mode=mode), logits.x[chunk]
        if of_x is not None:
            if scale is None:
                dispatch.multiply(call._replace(out=of_x[chunk]))
            else:
                sums = dispatch.multiply(call._replace(out_dtype=torch.float32))
                torch.mul(sums, scale, out=of_x[chunk])
        if of_weight:
            _add(logits, chunk, of_weight, x, scale)
        if of_bias:
            _add(logits, chunk, of_bias, x.new_ones(len(x), 1), scale)
    return _results(logits, of_x, of_weight, of_bias)


def losses_and_gradients(
    logits: Logits, weights: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Gradients]:
    """Both in three products, whose operand is the exponentials as the epilogue has stored them."""
    (of_x, of_weight, of_bias), statistics = _allocate(logits, wanted), logits.new_statistics()
    weights = weights / logits.options.temperature
    factors, target_factors = torch.empty_like(weights), torch.empty_like(weights)
    for chunk in logits.chunks():
        x, vectors = logits.x[chunk], (factors[chunk], target_factors[chunk])
        shifts = logits.store_exponentials(chunk, statistics)
        scaled_x = torch.empty_like(x) if of_weight else None
        run_once(
            kernels.normalise, (len(x),),
            Statistics(*(each[chunk] for each in statistics)), weights[chunk], *vectors,
            x, scaled_x, logits.buffer, shifts, len(x), logits.blocks, logits.width,
        )  # fmt: skip
        del shifts
        if chunk.stop == len(logits.x):
            _subtract_targets(logits, target_factors, of_weight, of_bias)
        if of_weight and scaled_x is not None:
            _add(logits, chunk, of_weight, scaled_x)
        del scaled_x
        if of_bias:
            _add(logits, chunk, of_bias, factors[chunk, None].to(x.dtype))
        if of_x is not None:
            _store_input_gradient(logits, chunk, vectors, of_x[chunk])
    return logits.losses(statistics)[0], _results(logits, of_x, of_weight, of_bias)


def scale_in_place(gradient: Tensor, factor: Tensor) -> Tensor:
    gradient = gradient.contiguous()  # a hook for saved tensors may give it any strides
    with torch.cuda.device_of(gradient):
        programs = min(triton.cdiv(gradient.numel(), COLS.value), _SCALING_PROGRAMS)
        run_once(
            kernels.scale_in_place, (programs,), gradient, factor, gradient.numel(), num_warps=WARPS
        )
    return gradient


def _store_input_gradient(
    logits: Logits, chunk: slice, factors: tuple[Tensor, Tensor], out: Tensor
) -> None:
    call = Call(
        (logits.of(chunk), logits.weight), mode=logits.options.mode, out_dtype=torch.float32
    )
    run_once(
        kernels.finish_input_gradient,
        (len(out), triton.cdiv(logits.width, COLS.value)),
        dispatch.multiply(call),
        logits.weight,
        logits.target[chunk],
        *factors,
        out,
        logits.width,
    )


def _subtract_targets(
    logits: Logits, target_factors: Tensor, of_weight: Sums | None, of_bias: Sums | None
) -> None:
    if not (of_weight or of_bias):
        return
    ordered, count = logits.target.sort(stable=True), len(logits.x)
    for sums, x, width in ((of_weight, logits.x, logits.width), (of_bias, None, 1)):
        if sums:
            run_once(
                kernels.subtract_targets, (count, triton.cdiv(width, COLS.value)),
                *ordered, target_factors, x, *sums.panels(), count, sums.split, width,
                num_warps=WARPS,
            )  # fmt: skip


def _scale_for_fp16(weights: Tensor) -> Tensor:
    """A power of two that the logits' gradient is divided by, so that small ones do not flush."""
    most = weights.nan_to_num(0, 0, 0).abs().amax().clamp(min=2.0**-100)
    return (most.log2().ceil() - _FP16_BITS).exp2()


def _add(
    logits: Logits, chunk: slice, sums: Sums, right: Tensor, scale: Tensor | None = None
) -> None:
    if chunk.stop < len(logits.x):
        sums.add(logits.of(chunk).T, right)
    else:
        sums.finish(logits.of(chunk).T, right, scale)


def _allocate(
    logits: Logits, wanted: Sequence[bool]
) -> tuple[Tensor | None, Sums | None, Sums | None]:
    bias, mode = logits.bias, logits.options.mode
    return (
        torch.empty_like(logits.x) if wanted[0] else None,
        Sums(logits.weight, mode) if wanted[1] else None,
        Sums(bias[:, None], mode) if wanted[2] and bias is not None else None,
    )


def _results(
    logits: Logits, of_x: Tensor | None, of_weight: Sums | None, of_bias: Sums | None
) -> Gradients:
    return (
        logits.x.new_empty(0) if of_x is None else of_x,
        of_weight.result if of_weight else logits.x.new_empty(0),
        of_bias.result.squeeze_(1) if of_bias else logits.x.new_empty(0),
    )
