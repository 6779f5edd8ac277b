"""Kinds of float32 data, from the ordinary to those that are hardest for fp16x3."""

from collections.abc import Callable
from typing import NamedTuple

import torch

Pair = tuple[torch.Tensor, torch.Tensor]


class _Source(NamedTuple):
    """Draws random matrices of the sizes of a and b."""

    m: int
    n: int
    k: int
    generator: torch.Generator

    def normal(self) -> Pair:
        return self._draw(torch.randn)

    def uniform(self) -> Pair:
        """From 0 to 1."""
        return self._draw(torch.rand)

    def _draw(self, sample: Callable[..., torch.Tensor]) -> Pair:
        m, n, k, generator = self
        a, b = (
            sample(shape, generator=generator, device=generator.device, dtype=torch.float32)
            for shape in ((m, k), (k, n))
        )
        return a, b


def _uniform(source: _Source) -> Pair:
    a, b = source.uniform()
    return 2 * a - 1, 2 * b - 1


def _relu(source: _Source) -> Pair:
    a, b = source.normal()
    return a.relu(), b.relu()


def _all_positive(source: _Source) -> Pair:
    a, b = source.uniform()
    return 1 - a, 1 - b  # never 0


def _opposed_scales(source: _Source) -> Pair:
    """Every term of a sum matters, though a row of a and a column of b each span 24 decades."""
    a, b = source.normal()
    scales = torch.logspace(-12, 12, source.k, dtype=a.dtype, device=a.device)
    return a * scales, b / scales[:, None]


def _heavy_tails(source: _Source) -> Pair:
    """Log-normal magnitudes, with random signs."""
    (a, b), (a_signs, b_signs) = source.normal(), source.normal()
    return (3 * a).exp().copysign(a_signs), (3 * b).exp().copysign(b_signs)


def _outliers_on_zeros(source: _Source) -> Pair:
    """Each row of a has an element that dwarfs the rest, and adds nothing to any sum."""
    a, b = source.normal()
    middle = slice(source.k // 2, source.k // 2 + 1)
    a[:, middle] *= 1e8
    b[middle] = 0
    return a, b


def _sparse(source: _Source) -> Pair:
    (a, b), (a_lots, b_lots) = source.normal(), source.uniform()
    return a.where(a_lots < 0.05, 0), b.where(b_lots < 0.05, 0)


def _triangular(source: _Source) -> Pair:
    """Both are lower triangular, so sums have every length, down to one term and none."""
    a, b = source.normal()
    return a.tril(), b.tril()


def _softmax(source: _Source) -> Pair:
    """Peaked rows of attention weights, times values."""
    a, b = source.normal()
    return (5 * a).softmax(-1), b


def _cancellation(source: _Source) -> Pair:
    """The second half of each sum cancels the first, up to noise of 1e-4."""
    (a, b), (_, rest) = source.normal(), source.normal()
    half = source.k // 2
    a[:, half : 2 * half] = a[:, :half]
    b[half : 2 * half] = -b[:half]
    b[2 * half :] = 0
    return a, b + 1e-4 * rest


def _far_exponents(source: _Source) -> Pair:
    a, b = source.normal()
    return 1e30 * a, 1e-30 * b


KINDS: dict[str, Callable[[_Source], Pair]] = {
    "normal": _Source.normal,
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
    return KINDS[kind](_Source(m, n, k, torch.Generator(device).manual_seed(seed)))
