"""Which tiles and steps each program of a cluster takes.

A cluster takes work units in turn. Its programs have neighbouring tiles, which share the
operands' blocks, or splits of one tile along K, or both. A rank's low bits number the neighbours,
and the rest the split.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from triton_gemm.kernels.hopper.cluster import ptx
from triton_gemm.kernels.hopper.gluon.blocks import compute_now
from triton_gemm.kernels.scheduler import locate_tile


class Schedule(NamedTuple):
    """The kernel's run-time arguments. See `geometry.Geometry`."""

    first_unit: Any  # of this launch chunk
    end_unit: Any
    clusters: Any  # not %nclusterid, which stays stale when a graph's node is given another grid
    order: Any  # of the work units, for `locate_tile`
    width: Any
    last_row: Any  # edge tiles shift back to these, inside the result (`hopper/edges.py`)
    last_col: Any
    sharing_bits: Any  # log2 of the neighbours in a cluster
    row_bits: Any  # log2 of those that lie down the rows
    splits: Any
    splits_inverse: Any  # 2^16 / splits, rounded up; a division takes over 100 clocks
    split_steps: Any
    longer_splits: Any  # how many splits have one more step
    stages: Any
    stage_bytes: Any
    buffers: Any


class Member(NamedTuple):
    """A program's part in its cluster."""

    neighbour: Any
    split: Any
    first_step: Any
    steps: Any


@gluon.jit
def this_member(schedule: Schedule) -> Member:
    rank = ptx.read("%cluster_ctarank")
    split = rank >> schedule.sharing_bits
    first_step = split * schedule.split_steps + gl.minimum(split, schedule.longer_splits)
    steps = schedule.split_steps + (split < schedule.longer_splits).to(gl.int32)
    return Member(rank - (split << schedule.sharing_bits), split, first_step, steps)


@gluon.jit
def rank_of(neighbour: gl.tensor, split: gl.tensor, schedule: Schedule) -> gl.tensor:
    return (split << schedule.sharing_bits) + neighbour


@gluon.jit
def place_in_cluster(member: Member, schedule: Schedule) -> gl.tuple:
    """Neighbours are numbered down the rows, and then along the width."""
    across = member.neighbour >> schedule.row_bits
    return member.neighbour - (across << schedule.row_bits), across


@gluon.jit
def first_unit(schedule: Schedule) -> gl.tensor:
    return schedule.first_unit + ptx.read("%clusterid.x")


@gluon.jit
def locate(unit: gl.tensor, member: Member, schedule: Schedule, traits: gl.constexpr) -> gl.tuple:
    """The row and column of the program's tile, counted in tiles. Past the end they are junk."""
    order = [x.to(gl.uint32) for x in schedule.order]  # unsigned division is shorter
    _, first, second = locate_tile(unit.to(gl.uint32), order, False)
    # Rasterisation groups run down the result as it lies in memory.
    down, across = (second, first) if traits.out_transposed else (first, second)
    my_down, my_across = place_in_cluster(member, schedule)
    across = across.to(gl.int32) << (schedule.sharing_bits - schedule.row_bits)
    return (down.to(gl.int32) << schedule.row_bits) + my_down, across + my_across


@gluon.jit
def corner(tile: gl.tuple, schedule: Schedule, traits: gl.constexpr) -> gl.tuple:
    """In elements. A neighbour that has no tile of its own repeats the last, or stores nothing."""
    row = gl.minimum(tile[0] * traits.block_m, schedule.last_row)
    col = gl.minimum(tile[1] * schedule.width, schedule.last_col)
    # Or the compiler would sink the divisions to where they delay a load or a store.
    return compute_now(row), compute_now(col)
