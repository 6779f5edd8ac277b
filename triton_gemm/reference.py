"""The float64 oracle, and the rule that says whether a result is right (docs/precision.md)."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

# The oracle works in pieces, so that checking needs little memory beside the operands.
_PIECE_ELEMENTS = 2**24
_PIECE_DEPTH = 4096


class Verdict(NamedTuple):
    right: bool
    error: float  # ||result - C|| / ||C||; NaN if the result holds one
    worst: float  # the largest element of |result - C| / (|A||B|), with 0/0 as 0; NaN likewise


def judge(
    a: torch.Tensor,
    b: torch.Tensor,
    results: Sequence[torch.Tensor],
    *,
    tf32: bool = False,
    torch_result: torch.Tensor | None = None,
) -> list[Verdict]:
    """Hold each result to the error rule for `a @ b`, both of two or more dimensions.

    With `torch_result`, twice its error in norm also passes.
    """
    entries = [*results] if torch_result is None else [*results, torch_result]
    batch, k = entries[0].shape[:-2], a.shape[-1]
    output = torch.finfo(entries[0].dtype)
    output_rounding = output.eps / 2
    underflow = output.smallest_normal * output.eps
    # A whole ulp for each addition, because tensor cores round toward zero.
    sum_rounding = 2.0**-52 if a.dtype == torch.float64 else 2.0**-23
    input_rounding = 2.0**-10 + 2.0**-22 if tf32 else 0.0

    exact_squares = magnitude_squares = 0.0
    error_squares = [0.0] * len(entries)
    elements_right = [True] * len(entries)
    worst = a.new_zeros(len(entries), dtype=torch.float64)
    a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    for a_piece, b_piece, pieces in _pieces(a, b, entries):
        exact, magnitude = _exact_and_magnitude(a_piece, b_piece)
        exact_squares += exact.square().sum().item()
        magnitude_squares += magnitude.square().sum().item()
        bound = output_rounding * exact.abs() + underflow
        bound += ((k + 16) * sum_rounding + input_rounding) * magnitude
        for i, piece in enumerate(pieces):
            error = (piece.double() - exact).abs()
            error_squares[i] += error.square().sum().item()
            elements_right[i] &= bool((error <= bound).all())  # false for NaN
            if error.numel():
                worst[i] = worst[i].maximum((error / magnitude).where(error != 0, 0).max())

    exact_norm, magnitude_norm = math.sqrt(exact_squares), math.sqrt(magnitude_squares)
    errors = [math.sqrt(squares) for squares in error_squares]
    norm_bound = (
        (output_rounding + math.sqrt(k) * sum_rounding + input_rounding) * exact_norm
        + (2 * sum_rounding + input_rounding / math.sqrt(max(k, 1))) * magnitude_norm
        + underflow * math.sqrt(entries[0].numel())
    )
    if torch_result is not None and elements_right[-1]:
        norm_bound = max(norm_bound, 2 * errors[-1])
    return [
        Verdict(right and error <= norm_bound, error / (exact_norm or 1.0), share)
        for right, error, share in zip(elements_right, errors, worst.tolist(), strict=True)
    ][: len(results)]


def _pieces(
    a: torch.Tensor, b: torch.Tensor, results: Sequence[torch.Tensor]
) -> Iterator[tuple[torch.Tensor, torch.Tensor, Sequence[torch.Tensor]]]:
    """Halve the output's longest side until the float64 copies are small."""
    shape = results[0].shape
    *batch, m, n = shape
    depth = min(a.shape[-1], _PIECE_DEPTH)
    if math.prod(batch) * max(m * n, m * depth, depth * n) <= _PIECE_ELEMENTS:
        yield a, b, results
        return
    dim = max(range(-len(shape), 0), key=lambda d: shape[d])
    for half in range(2):
        yield from _pieces(
            a if dim == -1 else a.tensor_split(2, dim)[half],
            b if dim == -2 else b.tensor_split(2, dim)[half],
            [result.tensor_split(2, dim)[half] for result in results],
        )


def _exact_and_magnitude(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """AB and |A||B| in float64."""
    exact = a.new_zeros((*a.shape[:-1], b.shape[-1]), dtype=torch.float64)
    magnitude = torch.zeros_like(exact)
    for a_part, b_part in zip(a.split(_PIECE_DEPTH, -1), b.split(_PIECE_DEPTH, -2), strict=True):
        a_part, b_part = a_part.double(), b_part.double()
        exact += a_part @ b_part
        magnitude += a_part.abs() @ b_part.abs()
    return exact, magnitude
