"""Finds the functions that need not run again, since their steps follow from values we can see.

Such a function names only torch's pointwise operators, `math`'s, and plain values. One that calls a
helper, or reads an object's attribute, might do anything, and so is traced at every call.
"""

import builtins
import dis
import functools
import math
from types import CodeType, FunctionType, NoneType
from typing import Any

import torch
from torch.nn import functional

from triton_gemm.fused import spellings
from triton_gemm.fused.recording import CASTS

PLAIN_TYPES = frozenset([float, int, bool, str, NoneType, torch.dtype])
_STATELESS = frozenset(map(id, (torch, torch.nn, functional, math, abs, min, max, float)))
_ATTRIBUTES = {
    *spellings.SPELLINGS, *CASTS, "logsigmoid", "nn", "functional",
    "dtype", "float16", "float32", "pi", "inf",
}  # fmt: skip


def outside_values(function: Any) -> list[Any] | None:
    """Its code and all that it reads beside its arguments, or None if that cannot be known."""
    if type(function) is not FunctionType or (names := _globals_of(function.__code__)) is None:
        return None
    known = function.__globals__
    try:
        values = [known[name] if name in known else vars(builtins)[name] for name in names]
        for cell in function.__closure__ or ():
            values.append(cell.cell_contents)
    except (KeyError, ValueError):  # it has no value yet
        return None
    values += function.__defaults__ or ()
    if function.__kwdefaults__:
        values += function.__kwdefaults__.values()
    for x in values:
        if type(x) not in PLAIN_TYPES and id(x) not in _STATELESS:
            return None
    return [function.__code__, *values]


@functools.lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> tuple[str, ...] | None:
    """None if it reads any other attribute, writes outside itself, or makes a function."""
    names = []
    for x in dis.get_instructions(code):
        if x.opname == "LOAD_GLOBAL":
            names.append(x.argval)
        elif x.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if x.argval not in _ATTRIBUTES:
                return None
        elif x.opcode in dis.hasname or x.opname in (
            "STORE_DEREF",
            "DELETE_DEREF",
            "MAKE_FUNCTION",
        ):
            return None
    return tuple(dict.fromkeys(names))
