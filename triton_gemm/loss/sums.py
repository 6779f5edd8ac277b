"""A 16-bit gradient that is summed over chunks of tokens in float32, and rounded once."""

from collections.abc import Iterator

import torch
from torch import Tensor

from triton_gemm import dispatch
from triton_gemm.core.call import Call
from triton_gemm.epilogues.builtin import PLAIN
from triton_gemm.epilogues.softmax import OWNER

_ADDING = PLAIN.but(adds_to_out=True, owner=OWNER)
_ROUNDING = PLAIN.but(inputs=("addend",), owner=OWNER)
FEWEST_TO_OVERLAY = 2**24  # elements; below that, the launches cost more than the memory is worth
_FREE_SHARE, _ROW_UNIT = 64, 128


class Sums:
    """Sums and result side by side would take six bytes an element. These take four.

    The first half of the rows have their sums in the result's own memory, after a few free rows.
    The last chunk's product fills in the free rows first. That frees the sums of twice as many
    rows, which it fills in next, and so on. With 1,024 free rows of 64,000:

        rows of the result    0 to 1,024        1,024 to 3,072    3,072 to 7,168    ...
        their sums lie in     1,024 to 3,072    3,072 to 7,168    7,168 to 15,360   ...
    """

    def __init__(self, like: Tensor, mode: int) -> None:
        self.result, self._mode = like.new_empty(like.shape), mode
        rows = len(like)
        self._free = -(-rows // (_FREE_SHARE * _ROW_UNIT)) * _ROW_UNIT
        overlaid = max(rows - self._free, 0) // (2 * _ROW_UNIT) * _ROW_UNIT
        self.split = overlaid if like.numel() >= FEWEST_TO_OVERLAY else 0
        self._panels: tuple[Tensor, ...] = ()

    def panels(self) -> tuple[Tensor, ...]:
        """The sums of the rows before `split`, and of the others."""
        return self._panels or tuple(x.zero_() for x in self._allocate())

    def add(self, left: Tensor, right: Tensor) -> None:
        """`left @ right`."""
        epilogue = _ADDING if self._panels else PLAIN
        parts = left[: self.split], left[self.split :]
        for part, sums in zip(parts, self._panels or self._allocate(), strict=True):
            if len(part):
                call = Call((part, right), sums, epilogue=epilogue, mode=self._mode)
                dispatch.multiply(call._replace(out_dtype=torch.float32))

    def finish(self, left: Tensor, right: Tensor, scale: Tensor | None) -> None:
        """Adds the last product, and writes the result. A `scale` takes a pass of its own."""
        if scale is not None:
            self.add(left, right)
            for rows, sums in self._in_a_safe_order():
                torch.mul(sums, scale, out=self.result[rows])
        elif self._panels:
            for rows, sums in self._in_a_safe_order():
                call = Call((left[rows], right, sums), self.result[rows], epilogue=_ROUNDING)
                dispatch.multiply(call._replace(mode=self._mode))
        else:
            dispatch.multiply(Call((left, right), self.result, mode=self._mode))
        self._panels = ()

    def _in_a_safe_order(self) -> Iterator[tuple[slice, Tensor]]:
        """Rows of the result, with their sums."""
        (early, late), done = self._panels, 0
        while done < self.split:
            rows = slice(done, done := min(self._free + 2 * done, self.split))
            yield rows, early[rows]
        yield slice(self.split, None), late

    def _allocate(self) -> tuple[Tensor, ...]:
        rows, cols = self.result.shape
        late = self.result.new_empty(rows - self.split, cols, dtype=torch.float32)
        early = late[:0]
        if self.split:
            overlaid = self.result[self._free : self._free + 2 * self.split]
            early = overlaid.view(self.split, 2 * cols).view(torch.float32)
        self._panels = early, late
        return self._panels
