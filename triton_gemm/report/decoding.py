"""From parsed JSON to dataclasses, checking each value against its annotation."""

import functools
import inspect
import reprlib
import sys
import typing
from typing import Annotated, Any

# A measured time, rate or ratio. The limits keep sums and logarithms of them finite.
Amount = Annotated[float, "amount"]
Share = Annotated[float, "share"]
_SMALLEST, _LARGEST = 1e-15, 1e15

_SCALARS: dict[Any, tuple[str, typing.Callable[[Any], bool]]] = {
    str: ("text", lambda x: type(x) is str),
    bool: ("true or false", lambda x: type(x) is bool),
    int: ("a whole number from 0 to 2^63", lambda x: type(x) is int and 0 <= x <= 2**63),
    float: ("a finite number", lambda x: type(x) in (int, float) and abs(x) <= sys.float_info.max),
    Share: ("a number from 0 to 1", lambda x: type(x) in (int, float) and 0 <= x <= 1),
    Amount: (
        f"0 or a number from {_SMALLEST:g} to {_LARGEST:g}",
        lambda x: type(x) in (int, float) and (x == 0 or _SMALLEST <= x <= _LARGEST),
    ),
}


def decode(kind: Any, value: Any, where: str = "") -> Any:
    """`value` as a `kind`. Raises `ValueError` with the place, such as `results[3].case.m`."""

    def require(holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{where or 'it'} is {reprlib.repr(value)}, but must be {expected}")

    if kind in _SCALARS:
        expected, accepts = _SCALARS[kind]
        require(accepts(value), expected)
        return value
    container, parts = typing.get_origin(kind), typing.get_args(kind)
    if type(None) in parts:
        return None if value is None else decode(parts[0], value, where)
    if container is list:
        require(type(value) is list, "a list")
        return [decode(parts[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    require(type(value) is dict, "an object")
    if container is dict:
        return {key: decode(parts[1], item, f"{where}[{key!r}]") for key, item in value.items()}

    kinds, required = _fields(kind)
    if unknown := sorted(value.keys() - kinds.keys()):
        raise ValueError(f"{where or 'it'} has the unknown field {reprlib.repr(unknown[0])}")
    if missing := [name for name in required if name not in value]:
        raise ValueError(f"{where or 'it'} lacks {missing[0]!r}")
    prefix = f"{where}." if where else ""
    return kind(**{name: decode(kinds[name], item, prefix + name) for name, item in value.items()})


@functools.cache
def _fields(kind: Any) -> tuple[dict[str, Any], list[str]]:
    """Each field's annotation, and the names of those with no default."""
    parameters = inspect.signature(kind).parameters
    required = [name for name, field in parameters.items() if field.default is field.empty]
    return typing.get_type_hints(kind, include_extras=True), required
