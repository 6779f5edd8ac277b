"""Kinds of float32 data, from the ordinary to those that are hardest for fp16x3."""

from collections.abc import Callable

import torch

Pair = tuple[torch.Tensor, torch.Tensor]
# Given `torch.randn` or `torch.rand`, it returns new random matrices of the sizes of a and b.
_Draw = Callable[[Callable[..., torch.Tensor]], Pair]


def _uniform(draw: _Draw) -> Pair:
    a, b = draw(torch.rand)
    return 2 * a - 1, 2 * b - 1


def _relu(draw: _Draw) -> Pair:
    a, b = draw(torch.randn)
    return a.relu(), b.relu()


def _all_positive(draw: _Draw) -> Pair:
    a, b = draw(torch.rand)
    return 1 - a, 1 - b  # never 0


def _opposed_scales(draw: _Draw) -> Pair:
    """Every term of a sum matters, though a row of a and a column of b each span 24 decades."""
    a, b = draw(torch.randn)
    scales = torch.logspace(-12, 12, len(b), dtype=a.dtype, device=a.device)
    return a * scales, b / scales[:, None]


def _heavy_tails(draw: _Draw) -> Pair:
    """Log-normal magnitudes, with random signs."""
    (a, b), (a_signs, b_signs) = draw(torch.randn), draw(torch.randn)
    return (3 * a).exp().copysign(a_signs), (3 * b).exp().copysign(b_signs)


def _outliers_on_zeros(draw: _Draw) -> Pair:
    """Each row of a has an element that dwarfs the rest, and adds nothing to any sum."""
    a, b = draw(torch.randn)
    middle = slice(len(b) // 2, len(b) // 2 + 1)
    a[:, middle] *= 1e8
    b[middle] = 0
    return a, b


def _sparse(draw: _Draw) -> Pair:
    (a, b), (a_lots, b_lots) = draw(torch.randn), draw(torch.rand)
    return a.where(a_lots < 0.05, 0), b.where(b_lots < 0.05, 0)


def _triangular(draw: _Draw) -> Pair:
    """Both are lower triangular, so sums have every length, down to one term and none."""
    a, b = draw(torch.randn)
    return a.tril(), b.tril()


def _softmax(draw: _Draw) -> Pair:
    """Peaked rows of attention weights, times values."""
    a, b = draw(torch.randn)
    return (5 * a).softmax(-1), b


def _cancellation(draw: _Draw) -> Pair:
    """The second half of each sum cancels the first, up to noise of 1e-4."""
    (a, b), (_, rest) = draw(torch.randn), draw(torch.randn)
    half = len(b) // 2
    a[:, half : 2 * half] = a[:, :half]
    b[half : 2 * half] = -b[:half]
    b[2 * half :] = 0
    return a, b + 1e-4 * rest


def _far_exponents(draw: _Draw) -> Pair:
    a, b = draw(torch.randn)
    return 1e30 * a, 1e-30 * b


KINDS: dict[str, Callable[[_Draw], Pair]] = {
    "normal": lambda draw: draw(torch.randn),
    "uniform": _uniform,
    "relu": _relu,
    "all-positive": _all_positive,
    "opposed scales": _opposed_scales,
    "heavy tails": _heavy_tails,
    "outliers on zeros": _outliers_on_zeros,
    "sparse": _sparse,
    "triangular": _triangular,
    "softmax": _softmax,
    "cancellation": _cancellation,
    "far exponents": _far_exponents,
}


def operands(
    kind: str, m: int, n: int, k: int, *, device: torch.device | str, seed: int = 0
) -> Pair:
    """Row-major float32 a and b. A seed gives the same values on one type of device."""
    if kind not in KINDS:
        raise ValueError(f"there is no kind of input {kind!r}; choose from {', '.join(KINDS)}")
    generator = torch.Generator(device).manual_seed(seed)
    settings = {"generator": generator, "device": generator.device, "dtype": torch.float32}
    return KINDS[kind](lambda sample: (sample((m, k), **settings), sample((k, n), **settings)))
