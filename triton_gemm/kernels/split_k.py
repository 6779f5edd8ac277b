"""Adds up a tile whose K was cut among programs, in one launch and in a fixed order.

Each program saves its sums in scratch memory and counts itself in. The last to arrive adds them
up. Nobody waits, so it does not matter which programs are on the GPU together.

A counter must start at zero, and the last program puts it back (`runtime/counters.py`).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from triton_gemm.kernels.launch import Argument, Constant, Pointer, Slot
from triton_gemm.kernels.stream_k import Shares

_LOADS_IN_FLIGHT = tl.constexpr(64)  # sums for each thread


class Workspace(NamedTuple):
    """A kernel's `scratch` argument, and what its launch must ask for."""

    argument: Argument = Constant(None)
    scratch_bytes: int = 0
    counters: int = 0


def workspace(
    shares: Shares, sharers: int, size: int, dtype: torch.dtype, start: int = 0
) -> Workspace:
    """A cut tile has `sharers` slots, each with a counter and `size` sums for every part."""
    slots = shares.cut_tiles * sharers if shares.parts > 1 else 0
    pointers = Pointer(Slot.COUNTERS, torch.int32, True), Pointer(Slot.SCRATCH, dtype, True, start)
    return Workspace(pointers, start + slots * shares.parts * size * dtype.itemsize, slots)


@triton.jit
def combine(
    sums: tl.tuple,
    offsets: tl.tuple,
    scratch: tl.tuple,
    slot: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    sums_per_thread: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """Hand in one part. Returns the tile's totals and True to the last program, else False.

    `sums` has a tensor for each accumulator, and `offsets` gives each element a place of its own.
    """
    size: tl.constexpr = sums[0].numel + (sums[1].numel if len(sums) > 1 else 0)
    # Widened last: a 64-bit `parts * size` would hold two registers through the main loop.
    counter, saved = scratch[0] + slot, scratch[1] + (slot * parts).to(tl.int64) * size
    all_others = parts - 1

    is_last = False
    if sums_per_thread >= _LOADS_IN_FLIGHT and part == 0:  # asking is quicker than saving so many
        is_last = tl.atomic_add(counter, 0, sem="acquire") == all_others
    if not is_last:
        for i in tl.static_range(len(sums)):
            tl.store(saved + part * size + offsets[i], sums[i])
        tl.debug_barrier()  # one thread counts for all
        is_last = tl.atomic_add(counter, 1, sem="acq_rel") == all_others

    if is_last:
        tl.store(counter, 0)
        # Addition commutes, so either of the first two parts may start from its registers.
        kept = tl.where(part < 2, part, -1)
        sums = [tl.where(part < 2, mine, 0) for mine in sums]
        at_once: tl.constexpr = max(1, _LOADS_IN_FLIGHT // sums_per_thread)
        for first in range(0, parts, at_once):
            for j in tl.static_range(at_once):
                wanted = (first + j < parts) & (first + j != kept)
                sums = _add_saved(sums, offsets, saved + (first + j) * size, wanted)
    return sums, is_last


@triton.jit
def _add_saved(sums: tl.tuple, offsets: tl.tuple, saved: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    totals = ()
    for i in tl.static_range(len(sums)):
        totals += (sums[i] + tl.load(saved + offsets[i], wanted, 0, cache_modifier=".cg"),)
    return totals
