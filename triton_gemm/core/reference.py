"""The float64 oracle, and the rule for whether a result is right (docs/internals/error-rule.md)."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from triton_gemm import scales
from triton_gemm.fusion import ACTIVATIONS, Fusion, group_slices

# The oracle works in pieces, so that checking needs little memory beside the operands.
_PIECE_ELEMENTS = 2**24
_PIECE_DEPTH = 4096
_STEPS = 3  # the product, the bias and the activation
_FP8_ROUNDING = 2.0**-13  # of an addition inside a tensor core
_STEEPEST = 1.13  # no activation's slope is more

_Pieces = Iterator[tuple[torch.Tensor, torch.Tensor, Fusion, Sequence[torch.Tensor]]]


class Verdict(NamedTuple):
    right: bool
    error: float  # ||result - C|| / ||C||; NaN if the result holds one
    worst: float  # the largest element of |result - C| / (|A||B|), with 0/0 as 0; NaN likewise


def judge(
    a: torch.Tensor,
    b: torch.Tensor,
    results: Sequence[torch.Tensor],
    *,
    fusion: Fusion | None = None,
    stepwise: bool = False,
    tf32: bool = False,
    torch_result: torch.Tensor | None = None,
) -> list[Verdict]:
    """Hold each result to the error rule for `a @ b`, both of two or more dimensions.

    With `torch_result`, twice its error in norm also passes. `stepwise` allows for eager code,
    which rounds after each step of the `fusion`.
    """
    entries = [*results] if torch_result is None else [*results, torch_result]
    if not entries[0].is_floating_point():
        return _judge_exactly(a, b, results)
    k, fusion = a.shape[-1], fusion or Fusion()
    output = torch.finfo(entries[0].dtype)
    output_rounding = output.eps / 2
    underflow = output.smallest_normal * output.eps
    # A whole ulp for each addition, because tensor cores round toward zero.
    sum_rounding = 2.0**-52 if a.dtype == torch.float64 else 2.0**-23
    input_rounding = 2.0**-10 + 2.0**-22 if tf32 else 0.0
    step = output if fusion.scales else torch.finfo(a.dtype)
    step_rounding = _STEPS * step.eps / 2 if stepwise else 0.0
    run = 0  # the FP8 products that are summed before they are promoted
    if fusion.scales:
        if a.is_floating_point():
            run = k if fusion.fast_accum else min(k, scales.BLOCK)
        pairs = zip((a, b), fusion.scales, strict=True)
        a, b = (scales.dequantised(*pair, torch.float64) for pair in pairs)
    run_rounding = math.sqrt(run) * _FP8_ROUNDING

    exact_squares = drift_squares = magnitude_squares = 0.0
    each_rounding = (k + 16) * sum_rounding + input_rounding + 2 * run * _FP8_ROUNDING
    error_squares = [0.0] * len(entries)
    elements_right = [True] * len(entries)
    worst = a.new_zeros(len(entries), dtype=torch.float64)
    for a_piece, b_piece, fused, pieces in _all_pieces(a, b, fusion, entries):
        exact, drift, magnitude = _exact_and_scales(a_piece, b_piece, fused, each_rounding)
        drift_squares += drift.square().sum().item()
        exact_squares += exact.square().sum().item()
        magnitude_squares += magnitude.square().sum().item()
        bound = output_rounding * exact.abs() + underflow
        bound += each_rounding * magnitude + step_rounding * drift.abs()
        for i, piece in enumerate(pieces):
            error = (piece.double() - exact).abs()
            error_squares[i] += error.square().sum().item()
            elements_right[i] &= bool((error <= bound).all())  # false for NaN
            if error.numel():
                worst[i] = worst[i].maximum((error / magnitude).where(error != 0, 0).max())

    exact_norm, magnitude_norm = math.sqrt(exact_squares), math.sqrt(magnitude_squares)
    errors = [math.sqrt(squares) for squares in error_squares]
    norm_bound = (
        output_rounding * exact_norm
        + (math.sqrt(k) * sum_rounding + input_rounding + step_rounding) * math.sqrt(drift_squares)
        + (2 * sum_rounding + input_rounding / math.sqrt(max(k, 1))) * magnitude_norm
        + run_rounding * (math.sqrt(drift_squares) + magnitude_norm / math.sqrt(max(k, 1)))
        + underflow * math.sqrt(entries[0].numel())
    )
    if torch_result is not None and elements_right[-1]:
        norm_bound = max(norm_bound, 2 * errors[-1])
    return [
        Verdict(right and error <= norm_bound, error / (exact_norm or 1.0), share)
        for right, error, share in zip(elements_right, errors, worst.tolist(), strict=True)
    ][: len(results)]


def spoil(out: torch.Tensor) -> torch.Tensor:
    """Fill it with what no right result holds: NaN, or for integers the least."""
    return out.fill_(math.nan if out.is_floating_point() else torch.iinfo(out.dtype).min)


def is_spoilt(out: torch.Tensor) -> bool:
    """Anywhere."""
    least = out.amin()
    return bool(least.isnan() if out.is_floating_point() else least == torch.iinfo(out.dtype).min)


def _judge_exactly(
    a: torch.Tensor, b: torch.Tensor, results: Sequence[torch.Tensor]
) -> list[Verdict]:
    verdicts = judge(a.double(), b.double(), [result.double() for result in results])
    return [verdict._replace(right=verdict.worst == 0) for verdict in verdicts]


def _all_pieces(
    a: torch.Tensor, b: torch.Tensor, fusion: Fusion, results: Sequence[torch.Tensor]
) -> _Pieces:
    if fusion.offsets is None:
        batch = results[0].shape[:-2]
        up = None if fusion.up is None else fusion.up.expand(*batch, -1, -1)
        fusion = fusion._replace(up=None, kept=(), scales=())
        fusion = fusion.map(lambda term: term.expand_as(results[0]))._replace(up=up)
        yield from _pieces(a.expand(*batch, -1, -1), b.expand(*batch, -1, -1), fusion, results)
    elif b.dim() == 2:
        for group, part in enumerate(group_slices(fusion.offsets.tolist(), len(b))):
            yield from _pieces(a[:, part], b[part], Fusion(), [x[group] for x in results])
    else:
        *parts, rest = group_slices([*fusion.offsets.tolist(), len(a)], len(a))
        for part, matrix in zip(parts, b, strict=True):
            yield from _pieces(a[part], matrix, Fusion(), [x[part] for x in results])
        nothing = b.new_empty(0, b.shape[2])
        yield from _pieces(a[rest, :0], nothing, Fusion(), [x[rest] for x in results])


def _pieces(
    a: torch.Tensor, b: torch.Tensor, fusion: Fusion, results: Sequence[torch.Tensor]
) -> _Pieces:
    """Halve the output's longest side until the float64 copies are small."""
    shape = results[0].shape
    *batch, m, n = shape
    depth = min(a.shape[-1], _PIECE_DEPTH)
    if math.prod(batch) * max(m * n, m * depth, depth * n) <= _PIECE_ELEMENTS:
        yield a, b, fusion, results
        return
    dim = max(range(-len(shape), 0), key=lambda d: shape[d])
    for half in range(2):

        def cut(tensor: torch.Tensor, half: int = half) -> torch.Tensor:
            return tensor.tensor_split(2, dim)[half]

        fused = fusion.map(cut)
        if dim == -2:  # there b and up have K
            yield from _pieces(cut(a), b, fused._replace(up=fusion.up), [*map(cut, results)])
        else:
            yield from _pieces(a if dim == -1 else cut(a), cut(b), fused, [*map(cut, results)])


def _exact_and_scales(
    a: torch.Tensor, b: torch.Tensor, fusion: Fusion, rounding: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The result, and how far it moves for each unit of relative error in AB, and in |A||B|.

    `rounding` is the most of the latter that there can be.
    """
    sums, magnitude = _exact_and_magnitude(a, b)
    if fusion.is_plain:
        return sums, sums, magnitude
    up_sums, up_magnitude = (
        (None, None) if fusion.up is None else _exact_and_magnitude(a, fusion.up)
    )
    fusion = fusion._replace(up=None).map(torch.Tensor.double)
    x = Fusion(fusion.addend, alpha=fusion.alpha, beta=fusion.beta).finish(sums, None)
    activated = x if fusion.activation is None else ACTIVATIONS[fusion.activation](x)

    def plus(scale: torch.Tensor, term: torch.Tensor | None, factor: float = 1) -> torch.Tensor:
        return scale if term is None or factor == 0 else scale + (factor * term).abs()

    def carried(scale: torch.Tensor, up_scale: torch.Tensor | None) -> torch.Tensor:
        scale = plus((fusion.alpha * scale).abs(), fusion.addend, fusion.beta)
        scale = scale if fusion.activation is None else _STEEPEST * scale
        if up_sums is not None and up_scale is not None:
            up = up_sums if fusion.up_addend is None else up_sums + fusion.up_addend
            up_scale = plus(up_scale.abs(), fusion.up_addend)
            scale = scale * (up.abs() + rounding * up_scale) + activated.abs() * up_scale
        return plus(scale, fusion.residual)

    return fusion.finish(sums, up_sums), carried(sums, up_sums), carried(magnitude, up_magnitude)


def _exact_and_magnitude(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """AB and |A||B| in float64."""
    exact = a.new_zeros((*a.shape[:-1], b.shape[-1]), dtype=torch.float64)
    magnitude = torch.zeros_like(exact)
    for a_part, b_part in zip(a.split(_PIECE_DEPTH, -1), b.split(_PIECE_DEPTH, -2), strict=True):
        a_part, b_part = a_part.double(), b_part.double()
        exact += a_part @ b_part
        magnitude += a_part.abs() @ b_part.abs()
    return exact, magnitude
