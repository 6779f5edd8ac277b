"""The bundles of values that the parts of the Gluon kernel hand to each other."""

from typing import Any, NamedTuple


class Schedule(NamedTuple):
    """A scheduler's run-time arguments."""

    stream_k: Any
    first_tile: Any  # of this launch chunk
    batch: Any
    order: Any  # `scheduler.order_of`
    edges: Any  # `edges.argument`
    offsets: Any  # `groups.argument`
    rows: Any  # of a


class Work(NamedTuple):
    """A work unit: a whole tile, or one split of it along K."""

    tile: Any  # its number
    split: Any
    first_step: Any
    last_step: Any
    exists: Any  # 1 or 0; a grouped launch counts tiles for the worst offsets, so some are spare
    group: Any  # what the scheduler's `locate` passes on to its `place` and `source`


class Tile(NamedTuple):
    matrix: Any  # the index in each batch dimension
    row: Any  # of its top left corner
    col: Any
    end: Any  # the row at which its matrix or group ends


class Source(NamedTuple):
    """Where one step's blocks lie in the operands."""

    tile: Tile
    step: Any
    matrix: Any
    depth: Any  # the coordinate along K


class Operands(NamedTuple):
    """TMA descriptors. With a gate, one side has a second one for `up`."""

    a: Any
    b: Any  # for each accumulator


class Results(NamedTuple):
    """Where results go. A tensor has a TMA descriptor for each width of epilogue subtile."""

    out: Any  # or a `Strided`, where TMA cannot store it
    outputs: Any  # the epilogue's extra outputs, such as pre-activations
    staged: Any  # the epilogue's input that TMA loads
    workspace: Any  # for split tiles
    mirror: Any  # of a symmetric product: out again, for subtiles that are stored transposed
    strided: Any  # and as a `Strided`, for those that cross the diagonal


class Buffers(NamedTuple):
    """One consumer's shared memory for its epilogue."""

    subtiles: Any  # for each width
    landed: Any  # a barrier for each subtile of the staged input


class SplitOperands(NamedTuple):
    """The run-time arguments of the main loop for float32."""

    routes: Any  # the guard's choice for each tile
    a_statistics: Any
    b_statistics: Any
