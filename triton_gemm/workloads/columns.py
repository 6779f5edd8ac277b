"""What a shapes file's columns mean, under the names that other tools give them."""

import functools
import re
from collections.abc import Sequence

from triton_gemm.core.problem import PRECISIONS
from triton_gemm.workloads.case import dtype_name

OURS = ("m", "n", "k", "dtype", "layout", "batch", "op", "suite", "count", "out_dtype", "strides")


def _of(tensors: str, words: str) -> str:
    """A pattern for `word_tensor` and `tensor_word`."""
    return rf"(?:{words})_?(?:{tensors})|(?:{tensors})_?(?:{words})"


_TYPE = "dtype|type|data_?type|element|precision"
_MEANINGS = {
    "batch": r"b|bs|bsz|(?:n|num)?_?batch(?:es)?(?:_?(?:size|sz|count|cnt|num|dim))?",
    "maybe_dtype": "(?:act|activation|input)?_?type|precision|prec",  # or a label, such as "relu"
    "maybe_tf32": _of("compute|math", f"{_TYPE}|mode"),
    "a_type": _of("a|lhs|x|i|in|inputs?|src|act|activations?", _TYPE),
    "b_type": _of("b|rhs|w|wei|weights?", _TYPE),
    "out_dtype": _of("c|d|o|y|out|output|dst|result", _TYPE),
    "dtype": r"data_?type|elem(?:ent)?_?type|dtypes|" + _of("ab|torch|operands?", _TYPE),
}
_TRANSPOSED = "(?:is_?)?(?:t|tr|trans|transposed?|adj|adjoint)"
_TRANSPOSE = re.compile(
    _of("a|b|ab|a_b|x|y|w|lhs|rhs", f"{_TRANSPOSED}|op|layout|order|(?:row|col)?_?major")
    + "|trans|transpose[ds]?|order|(?:row|col|column)_?major"
)
_GROUPS = re.compile(r"l|g|(?:n|num)_?(?:group|expert)s?|groups|experts|group_?count")
_SEQUENCE = re.compile(r"seq(?:uence)?(?:_?len(?:gth)?)?")
_LIKE_A_DTYPE = re.compile(
    r"(?:torch\.)?(?:b?float|[bt]?fp?|u?int|[iu]|complex)\d.*|e\dm\d.*|cuda_[rc]_.*"
    "|half|single|float|double|[hsdcz]"
)


def meanings(header: Sequence[str]) -> list[str | None]:
    """Each column's meaning, or None if it is ignored. Raises `ValueError` for an ambiguous one."""
    if repeated := [name for name in OURS if header.count(name) > 1]:
        raise ValueError(f"the header has column {repeated[0]} twice")
    refuse_the_ambiguous(tuple(header))
    found = [name if name in OURS else _meaning(name) for name in header]
    # Beside an operand's type, d_type is the type of the output D.
    if "d_type" in header and not {"dtype", "a_type"} & set(found):
        found[header.index("d_type")] = "dtype"
    if "batch" in header:  # then another, such as a model's batch size, is something else
        found = [None if x == "batch" != name else x for name, x in zip(header, found, strict=True)]
    if len(batches := [name for name, x in zip(header, found, strict=True) if x == "batch"]) > 1:
        raise ValueError(f"columns {' and '.join(batches)} may each be the batch; name one batch")
    return found


def _meaning(name: str) -> str | None:
    return next((x for x, pattern in _MEANINGS.items() if re.fullmatch(pattern, name)), None)


@functools.lru_cache
def refuse_the_ambiguous(names: tuple[str, ...]) -> None:
    """Raise `ValueError` if one of these columns could be read in more than one way."""
    for name in names:
        _check(name, names)


def _check(name: str, header: Sequence[str]) -> None:
    if _TRANSPOSE.fullmatch(name) and "layout" not in header:
        raise ValueError(
            f"column {name} transposes an operand, but the file does not say whether its matrices "
            "are row-major or, as in BLAS, column-major. Add a column layout with a letter for a "
            "and one for b: n for row-major, or t for transposed. For a column-major list, swap m "
            "and n, and give b's letter first"
        )
    if _GROUPS.fullmatch(name) and "batch" not in header:
        raise ValueError(
            f"column {name} may count matrices or groups. If so, rename it batch, with op grouped "
            "for groups; if not, give it another name"
        )
    if name == "b" and "a" in header:
        raise ValueError(
            "columns a and b may describe the operands. Give their type in a column dtype, and "
            "their order in a column layout"
        )
    may_be_the_batch = _meaning(name) == "batch" and "batch" not in header
    if may_be_the_batch and any(map(_SEQUENCE.fullmatch, header)):
        raise ValueError(
            f"beside a sequence length, column {name} may be a model's batch, which m includes. "
            "If it counts matrices, rename it batch; if not, give it another name"
        )


def fields(cells: Sequence[tuple[str, str, str]]) -> tuple[dict[str, str], list[str]]:
    """From a row's (name, meaning, cell) triples: `Case.parse`'s arguments, and unread columns."""
    unread, found = [], {}
    types: dict[str, dict[str, str]] = {"a": {}, "b": {}, "out": {}}  # each by the column's name
    for name, meaning, cell in cells:
        if meaning == "maybe_tf32" and "tf32" in cell.lower():
            types["a"][name] = types["b"][name] = "tf32"
        elif meaning == "maybe_tf32" or (meaning == "maybe_dtype" and not _is_a_dtype(cell)):
            unread.append(name)
        elif meaning in ("dtype", "maybe_dtype"):
            types["a"][name], _, second = dtype_name(cell).partition("*")
            types["b"][name] = second or types["a"][name]
        elif meaning in ("a_type", "b_type", "out_dtype"):
            types[meaning.partition("_")[0]][name] = dtype_name(cell)
        else:
            found[meaning] = cell
    a, b, out = map(_agreed, types.values())
    if b and not a:
        raise ValueError(f"column {next(iter(types['b']))} gives b's type alone; add a_type")
    if a:
        found["dtype"] = "*".join(dict.fromkeys(filter(None, (a, b))))
    return found | ({"out_dtype": out} if out else {}), unread


def _is_a_dtype(cell: str) -> bool:
    return cell.lower() in PRECISIONS or bool(_LIKE_A_DTYPE.fullmatch(cell.lower()))


def _agreed(types: dict[str, str]) -> str:
    """The one type that these columns give, or nothing. A precision refines `fp32`."""
    distinct = set(types.values())
    if len(distinct) > 1 and distinct <= set(PRECISIONS):
        distinct.discard("fp32")
    if len(distinct) > 1:
        given = " but ".join(f"{name} is {dtype!r}" for name, dtype in types.items())
        raise ValueError(f"one tensor has two types: {given}")
    return next(iter(distinct), "")
