"""Restores float64's full rate on Hopper's tensor cores, which Triton 3.8 and later halve.

They multiply with `mma.m8n8k4`, which Hopper issues no faster than `m16n8k4`. Two of the first that
share b are exactly one of the second: each thread holds the same elements, in the same order. So
this joins them in the PTX, and no bit of a result changes.
"""

import re
from typing import NamedTuple

_OPCODE = "mma.sync.aligned.m{rows}n8k4.row.col.f64.f64.f64.f64"
HALF_RATE = _OPCODE.format(rows=8)
_REGISTERS = 6  # that it names, unless an operand is a constant
_JUMP = re.compile(r"^\S+:|\b(bra|brx|call|ret|exit)\b")  # or a place that is jumped to


class _Mma(NamedTuple):
    """The registers of d = a @ b + c."""

    line: int
    d: list[str]
    a: list[str]
    b: list[str]
    c: list[str]


def joined(ptx: str) -> str:
    """The first of a pair moves down to the second, unless a line between them depends on it."""
    lines, waiting = ptx.splitlines(), list[_Mma]()
    for number, line in enumerate(lines):
        code = line.partition("//")[0].strip()
        registers = re.findall(r"%\w+", code)
        is_mma = code.startswith(HALF_RATE) and len(registers) == _REGISTERS
        # An instruction's results come first. For any but an mma, all that it names may be results.
        written = registers[:2] if is_mma else registers
        waiting = [
            x
            for x in waiting
            if {*x.d}.isdisjoint(registers) and {*x.a, *x.b, *x.c}.isdisjoint(written)
        ] * (_JUMP.search(code) is None)
        if not is_mma:
            continue
        second = _Mma(number, registers[:2], registers[2:3], registers[3:4], registers[4:])
        if first := next((x for x in waiting if x.b == second.b), None):
            waiting.remove(first)
            operands = first.d + second.d, first.a + second.a, first.b, first.c + second.c
            listed = ", ".join("{" + ", ".join(each) + "}" for each in operands)
            lines[first.line], lines[number] = "", f"\t{_OPCODE.format(rows=16)} {listed};"
        else:
            waiting.append(second)
    return "\n".join(lines) + "\n"
