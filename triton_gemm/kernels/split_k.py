"""The fix-up: adds up a tile whose K was split among programs, in one launch and in a fixed order.

Each program saves its partial sums in scratch memory and increments a counter. The last to arrive
adds them up. Nobody waits, so it does not matter which programs are on the GPU together.

A counter must start at zero, and the last program resets it (`runtime/counters.py`).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_gemm.core.operand import SCRATCH
from triton_gemm.core.problem import Problem
from triton_gemm.kernels.launch import ABSENT, COUNTERS, Argument, Pointer
from triton_gemm.kernels.stream_k import StreamK

_LOADS_IN_FLIGHT = tl.constexpr(64)  # elements for each thread


class Workspace(NamedTuple):
    """A kernel's `workspace` argument, and what its launch must ask for."""

    argument: Argument = ABSENT
    scratch_bytes: int = 0
    counters: int = 0


def workspace(
    problem: Problem, stream_k: StreamK, pieces: int, size: int, dtype: torch.dtype
) -> Workspace:
    """A split tile has `pieces` slots, each with a counter and `size` elements for every split."""
    start, slots = problem.scratch_bytes, stream_k.split_tiles * pieces * (stream_k.splits > 1)
    pointers = Pointer(COUNTERS, torch.int32, True), Pointer(SCRATCH, dtype, True, start)
    return Workspace(pointers, start + slots * stream_k.splits * size * dtype.itemsize, slots)


@triton.jit
def fix_up(
    partials: tl.tuple,
    offsets: tl.tuple,
    memory: tl.tuple,
    slot: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    per_thread: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """Add one split to its tile. Only the last program to arrive gets the totals, with True.

    `offsets` gives each element of each accumulator a place of its own.
    """
    size: tl.constexpr = partials[0].numel + (partials[1].numel if len(partials) > 1 else 0)
    # Widened last: a 64-bit `splits * size` would hold two registers through the main loop.
    counter, saved = memory[0] + slot, memory[1] + (slot * splits).to(tl.int64) * size
    all_others = splits - 1

    is_last = False
    if per_thread >= _LOADS_IN_FLIGHT and split == 0:  # if it is last, it need save nothing
        is_last = tl.atomic_add(counter, 0, sem="acquire") == all_others
    if not is_last:
        for i in tl.static_range(len(partials)):
            tl.store(saved + split * size + offsets[i], partials[i])
        tl.debug_barrier()  # one thread counts for all
        is_last = tl.atomic_add(counter, 1, sem="acq_rel") == all_others

    if is_last:
        tl.store(counter, 0)
        # Addition commutes, so either of the first two splits may start from its registers.
        own = tl.where(split < 2, split, -1)
        partials = [tl.where(split < 2, mine, 0) for mine in partials]
        at_once: tl.constexpr = max(1, _LOADS_IN_FLIGHT // per_thread)
        for first in range(0, splits, at_once):
            for j in tl.static_range(at_once):
                wanted = (first + j < splits) & (first + j != own)
                partials = _add_saved(partials, offsets, saved + (first + j) * size, wanted)
    return partials, is_last


@triton.jit
def _add_saved(
    partials: tl.tuple, offsets: tl.tuple, saved: tl.tensor, wanted: tl.tensor
) -> tl.tuple:
    totals = ()
    for i in tl.static_range(len(partials)):
        totals += (partials[i] + tl.load(saved + offsets[i], wanted, 0, cache_modifier=".cg"),)
    return totals
