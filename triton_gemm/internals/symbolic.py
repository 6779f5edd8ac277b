"""Comparisons of sizes that a tracer may not know, such as the rows of `x[mask]`."""

from typing import Any

from torch import SymBool
from torch.compiler import is_dynamo_compiling


def surely(condition: Any) -> bool:
    """The condition, or False if it depends on data. Both answers must lead to a right result."""
    if not (isinstance(condition, SymBool) or is_dynamo_compiling()):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # it imports SymPy

    return guard_or_false(condition)


def may_equal(shape: Any, other: Any) -> bool:
    """For a check that is repeated when the product runs, with real sizes."""
    pairs = zip(shape, other, strict=False)
    return len(shape) == len(other) and not any(surely(x != y) for x, y in pairs)
