"""The bundles of values that the parts of the Gluon kernel hand to each other."""

from typing import Any, NamedTuple


class Schedule(NamedTuple):
    """A scheduler's run-time arguments."""

    stream_k: Any
    first_tile: Any  # of this launch
    batch: Any
    order: Any  # `scheduler.tile_order`
    edges: Any  # `edges.argument`
    offsets: Any  # of groups
    rows: Any  # of a


class Work(NamedTuple):
    """A work unit: a whole tile, or one split of it along K."""

    tile: Any  # its number
    split: Any
    first_step: Any
    last_step: Any
    exists: Any  # 1 or 0; the host allows for more tiles of groups than there may be
    group: Any  # whatever the scheduler's `locate` has found out for its other functions


class Tile(NamedTuple):
    matrix: Any  # the index in each batch dimension
    row: Any  # the first
    col: Any
    end: Any  # the row at which its matrix or group ends


class Source(NamedTuple):
    """Where one step's blocks lie in the operands."""

    tile: Tile
    step: Any
    matrix: Any
    depth: Any


class Operands(NamedTuple):
    """TMA descriptors. With a gate, one side has a second one for `up`."""

    a: Any
    b: Any  # for each accumulator


class Results(NamedTuple):
    """The first three have a TMA descriptor for each width of subtile."""

    out: Any  # or a `Strided`, where TMA cannot store it
    outputs: Any  # for each of the epilogue's
    staged: Any  # the epilogue's input that TMA loads
    workspace: Any  # for split tiles


class Buffers(NamedTuple):
    """One consumer's shared memory for its epilogue."""

    subtiles: Any  # for each width
    landed: Any  # a barrier for each subtile of the staged input


class SplitOperands(NamedTuple):
    """The run-time arguments of the main loop for float32."""

    routes: Any  # each tile's
    a_statistics: Any
    b_statistics: Any
