"""Reads the files of PyTorch's TunableOp, whose format `torch/cuda/tunable.py` defines.

They describe cuBLAS's column-major product, which is the transpose of ours: its A is our b.
"""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from triton_gemm.core.files import printable
from triton_gemm.workloads import variants
from triton_gemm.workloads.case import Case
from triton_gemm.workloads.spreadsheet import Line

_DTYPES = {
    "Half": "fp16", "BFloat16": "bf16", "float": "fp32", "Float": "fp32", "tf32": "tf32",
    "double": "fp64", "c10::complex<float>": "complex64",
    "Float8_e4m3fn": "e4m3", "Float8_e5m2": "e5m2",
}  # fmt: skip
_FIRST_CELL = re.compile(r'[\s"]*(Validator\b|\w+TunableOp_)')
_OPERATOR = re.compile(r"(Gemm|GemmAndBias|GemmStridedBatched|ScaledGemm)TunableOp_(.+)_[NT][NT]")
# Older releases of torch write no leading dimensions.
_PARAMETERS = re.compile(
    r"(?P<b_layout>[ntc])(?P<a_layout>[ntc])_(?P<n>\d+)_(?P<m>\d+)_(?P<k>\d+)(?:_B_(?P<batch>\d+))?"
    r"(?:_ld_(?P<b>\d{1,18})_(?P<a>\d{1,18})_(?P<out>\d{1,18}))?"
    r"(?:_rw_(?P<by_rows>[01]))?(?:_bias_(?P<bias>\w+))?"
)


class _Unsupported(Exception):
    """A sound row, of a kind that our kernels do not take."""


def is_its_file(lines: Sequence[Line]) -> bool:
    """For lines that are neither blank nor comments."""
    return bool(lines and _FIRST_CELL.match(lines[0].text))


def read(path: Path, lines: Sequence[Line]) -> list[Case]:
    """Each product once. Raises `ValueError` with line and cause."""
    found: dict[Case, str] = {}  # with their variants
    left_out: Counter[str] = Counter()
    for number, text in lines:
        operator, parameters, *_ = *re.split(r'[\s",;]+', text.strip('" \t')), ""
        if operator == "Validator":
            continue
        try:
            case = _case(operator, parameters)
            found[case] = variants.cell([found.get(case, ""), case.variants])
        except _Unsupported as kind:
            left_out[printable(str(kind))] += 1
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    kinds = ", ".join(f"{kind} ({count})" for kind, count in left_out.items())
    if not found:
        others = f" that we take, only {kinds}" * bool(kinds)
        raise ValueError(f"{path} is a TunableOp file with no products{others}")
    if kinds:
        warnings.warn(f"{path}: these kinds of product are left out: {kinds}", stacklevel=3)
    return [replace(case, variants=named) for case, named in found.items()]


def _case(operator: str, parameters: str) -> Case:
    if not (named := _OPERATOR.fullmatch(operator)):
        raise ValueError(f"{operator[:80]!r} is no TunableOp, such as GemmTunableOp_Half_TN")
    if not (given := _PARAMETERS.fullmatch(parameters)):
        raise ValueError(f"{parameters[:80]!r} is no TunableOp's sizes, such as tn_1536_24_640")
    kind, names = named[1], re.findall(r"Float8_[^_]+|[^_]+", named[2])
    if len(names) != (3 if kind == "ScaledGemm" else 1):
        raise ValueError(f"{operator[:80]!r} has the wrong number of dtypes")
    if unknown := [name for name in names if name not in _DTYPES]:
        raise _Unsupported(unknown[0])

    dtype, *others = map(_DTYPES.__getitem__, names)
    op, out_dtype = "bmm" if given["batch"] else "mm", ""
    if others:
        of_b, out_dtype = others
        dtype = "*".join(dict.fromkeys((dtype, of_b)))
        op = "scaled+row" if given["by_rows"] == "1" else "scaled+tensor"
        op += "+bias" * (given["bias"] not in (None, "None"))
        if out_dtype in ("e4m3", "e5m2"):
            raise _Unsupported("FP8 results")

    layout = (given["a_layout"] + given["b_layout"]).replace("c", "t")  # a conjugate is free
    fields = {name: given[name] for name in "mnk"} | {"batch": given["batch"] or "1", "op": op}
    fields |= {"dtype": dtype, "layout": layout, "out_dtype": out_dtype}
    case = Case.parse(**fields, strides=_strides(Case.parse(**fields), given))
    return replace(case, variants="bias" if kind == "GemmAndBias" else "plain" * (not others))


def _strides(case: Case, given: re.Match[str]) -> str:
    """Of the tensors whose rows are padded. A batch's matrices are taken to follow each other."""
    shapes = {"a": (case.m, case.k), "b": (case.k, case.n), "out": (case.m, case.n)}
    words = []
    for (name, shape), layout in zip(shapes.items(), case.layout + "n", strict=True):
        count, length = shape if layout == "n" else shape[::-1]
        if count > 1 and (pitch := int(given[name] or length)) != length:
            if pitch < length:
                raise ValueError(f"the leading dimension {pitch} is under its side of {length}")
            steps = [count * pitch] * (case.batch > 1) + [pitch, 1][:: 1 if layout == "n" else -1]
            words.append(f"{name}={'x'.join(map(str, steps))}")
    return " ".join(words)
