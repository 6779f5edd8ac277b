"""What a call asks for beside the product, and the eager torch code that means the same."""

import functools
import itertools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}

UNSCALED = 1.0

_DOUBLE, _BITS = struct.Struct("2d"), struct.Struct("2q")


class Fusion(NamedTuple):
    """`activation(alpha * a @ b + beta * addend) * (a @ up + up_addend) + residual`.

    The first four are tensors, or their `TensorSpec`s. `up` has b's shape, and the other three
    broadcast to the result's. Any may be None. `scales` and `offsets` change the product itself,
    to that of `scaled_mm` or `grouped_mm`.
    """

    addend: Any = None
    residual: Any = None
    up: Any = None
    up_addend: Any = None
    activation: str | None = None
    alpha: float = UNSCALED
    beta: float = UNSCALED
    # For backward, these take the activation's argument, and then its factor if there is an `up`.
    kept: tuple[Any, ...] = ()
    scales: tuple[Any, ...] = ()  # of a and b
    fast_accum: bool = False
    offsets: Any = None

    @property
    def terms(self) -> tuple[Any, ...]:
        return self[:4]

    @property
    def inputs(self) -> list[Any]:
        """All the tensors that it reads."""
        return [x for x in (*self[:4], *self.scales, self.offsets) if x is not None]

    @property
    def is_plain(self) -> bool:
        absent = self.addend is self.residual is self.up is self.activation is self.offsets is None
        return absent and self.alpha == 1 and not (self.kept or self.scales)

    def map(self, function: Callable[[Any], Any]) -> "Fusion":
        """With `function` of each term that is not None."""
        return self.with_terms(*[None if term is None else function(term) for term in self[:4]])

    def map_all(self, function: Callable[[Any], Any]) -> "Fusion":
        """Of the scales and the offsets too."""
        offsets = None if self.offsets is None else function(self.offsets)
        scales = tuple(map(function, self.scales))
        return self.map(function)._replace(scales=scales, offsets=offsets)

    def with_terms(self, *terms: Any) -> "Fusion":
        return Fusion._make((*terms, *self[4:]))

    def supplies(self) -> tuple[Any, ...]:
        """For each `Slot` from `ADDEND` on: a tensor, None, or the bits of a float64.

        The first four are the terms.
        """
        scalars = _BITS.unpack(_DOUBLE.pack(self.alpha, self.beta))
        kept, scales = (*self.kept, None, None)[:2], self.scales or (None, None)
        return (*self[:4], *kept, *scalars, *scales, self.offsets)

    def finish(self, sums: torch.Tensor, up_sums: torch.Tensor | None) -> torch.Tensor:
        """The result, from `a @ b` and `a @ up`."""
        if self.alpha != 1:
            sums = sums * self.alpha
        if self.addend is not None and self.beta != 0:
            sums = torch.add(sums, self.addend, alpha=self.beta)
        if up_sums is not None and self.up_addend is not None:
            up_sums = up_sums + self.up_addend
        for kept, values in zip(self.kept, (sums, up_sums), strict=False):
            kept.copy_(values)
        if self.activation is not None:
            sums = ACTIVATIONS[self.activation](sums)
        if up_sums is not None:
            sums = sums * up_sums
        return sums if self.residual is None else sums + self.residual


def group_slices(offsets: list[int], size: int) -> list[slice]:
    """Each offset counts as no less than 0 and those before it, and as no more than `size`."""
    ends = itertools.accumulate((min(end, size) for end in offsets), max, initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))
