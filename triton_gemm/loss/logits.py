"""A chunk of tokens' logits: the product that makes them, and what its epilogue leaves."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from triton_gemm import dispatch
from triton_gemm.core.call import Call
from triton_gemm.core.operand import round_up
from triton_gemm.epilogues import softmax
from triton_gemm.epilogues.description import REDUCED_COLS, Epilogue
from triton_gemm.kernels import cross_entropy as kernels
from triton_gemm.kernels.cross_entropy import Statistics
from triton_gemm.runtime.public import run_once

# Each further chunk reads the weight again, and reads and writes its gradient's sums.
CHUNK_BYTES = 410 * 2**20
CHUNK_UNIT = 128  # tokens, a tile's side
_LN_2 = math.log(2)


class Options(NamedTuple):
    smoothing: float
    softcap: float | None
    temperature: float
    mode: int  # as in `modes.active`

    @property
    def scalars(self) -> dict[str, float | None]:
        """As `softmax.logits_of` takes them."""
        scale = (self.softcap or 1) / (self.temperature * _LN_2)
        return {"scale": scale, "inverse_cap": self.softcap and 1 / self.softcap}


def chunk_size(tokens: int, bytes_for_each: int) -> int:
    """The chunks are as even as whole tiles allow."""
    most = max(CHUNK_BYTES // bytes_for_each // CHUNK_UNIT, 1) * CHUNK_UNIT
    count = (tokens + most - 1) // most
    return (tokens + count * CHUNK_UNIT - 1) // (count * CHUNK_UNIT) * CHUNK_UNIT


class Logits:
    """One buffer serves each chunk in turn. Its rows are padded to whole blocks."""

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Options
    ) -> None:
        self.x, self.weight, self.target = x.contiguous(), weight.contiguous(), target.contiguous()
        self.bias, self.options = None if bias is None else bias.contiguous(), options
        (self.vocabulary, self.width), pitch = weight.shape, round_up(len(weight), REDUCED_COLS)
        self.blocks = pitch // REDUCED_COLS
        self.size = chunk_size(len(x), max(pitch * x.itemsize, self.width * torch.float32.itemsize))
        self.buffer = x.new_empty(min(self.size, len(x)), pitch)
        self._variant = {"has_bias": bias is not None, "has_cap": options.softcap is not None}

    def chunks(self) -> Iterator[slice]:
        count = len(self.x)
        return (slice(first, min(first + self.size, count)) for first in range(0, count, self.size))

    def of(self, chunk: slice) -> Tensor:
        """What the chunk's epilogue has stored."""
        return self.buffer[: chunk.stop - chunk.start, : self.vocabulary]

    def new_statistics(self) -> Statistics:
        return Statistics(
            *(self.x.new_empty(len(self.x), dtype=torch.float32) for _ in Statistics._fields)
        )

    def store_exponentials(self, chunk: slice, statistics: Statistics) -> Tensor:
        """It fills in the chunk's statistics, and returns each block's shift."""
        epilogue = softmax.exponentials(**self._variant, has_smoothing=self.options.smoothing > 0)
        count = chunk.stop - chunk.start
        reductions = tuple(
            self.x.new_empty(self.blocks, count, dtype=torch.float32) for _ in epilogue.reductions
        )
        self._multiply(chunk, epilogue, (), reductions)
        run_once(
            kernels.reduce_blocks, (triton.cdiv(count, kernels.TOKENS.value),),
            reductions, self.x[chunk], self.weight, self.bias, self.target[chunk],
            Statistics(*(x[chunk] for x in statistics)), count, self.blocks, self.width,
            **self.options.scalars, num_warps=kernels.WARPS,
        )  # fmt: skip
        return reductions[0]

    def store_gradient(self, chunk: slice, log_sum: Tensor, share: Tensor, weights: Tensor) -> None:
        """Each vector has an element for each token of the chunk. The first two are `losses`'s."""
        smoothing = self.options.smoothing
        at_target = (smoothing - smoothing / self.vocabulary) - share
        columns = log_sum[:, None], at_target[:, None], weights[:, None]
        self._multiply(chunk, softmax.gradient(**self._variant), columns, ())

    def losses(self, found: Statistics) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's loss, the log of its sum in bits, and 1 less its target's probability."""
        log_others = found.others.log2()
        margin = (found.shift - found.target_logit + log_others) * _LN_2
        log_sum = torch.logaddexp2(found.shift + log_others, found.target_logit)
        losses = torch.nn.functional.softplus(margin)
        if self.options.smoothing:
            uniform = (log_sum - found.total / self.vocabulary) * _LN_2
            losses = losses * (1 - self.options.smoothing) + uniform * self.options.smoothing
        return losses, log_sum, margin.sigmoid()

    def _multiply(
        self, chunk: slice, epilogue: Epilogue, columns: tuple[Tensor, ...],
        reductions: tuple[Tensor, ...],
    ) -> None:  # fmt: skip
        """A ragged last block is a product of its own, so the rest needs no masks and suits TMA."""
        named = self.options.scalars | {"smoothing": self.options.smoothing / self.vocabulary}
        scalars, size = tuple(named[name] for name in epilogue.scalars), self.vocabulary
        whole = size - size % REDUCED_COLS
        for first, end in ((0, whole), (whole, size)):
            if first < end:
                target = self.target[chunk, None] - first if first else self.target[chunk, None]
                bias = () if self.bias is None else (self.bias[first:end],)
                blocks = (x[first // REDUCED_COLS : -(-end // REDUCED_COLS)] for x in reductions)
                tensors = self.x[chunk], self.weight[first:end].T, target, *columns, *bias, *blocks
                out = self.of(chunk)[:, first:end]
                dispatch.multiply(
                    Call(tensors, out, scalars, "matmul", epilogue, self.options.mode)
                )
