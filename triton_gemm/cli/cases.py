"""The arguments that name products, which several subcommands share."""

import argparse
import math
import sys
import warnings
from functools import partial
from pathlib import Path

from triton_gemm.workloads import agenda, shapes
from triton_gemm.workloads.case import Case

# The options that refine a shape, with their help. Each is an argument of `Case.parse`.
_FIELDS = {
    "dtype": "fp16, bf16 (default), fp32, tf32, ieee, fp64, complex64, e4m3, int8, bf16*int4...",
    "layout": "a then b, each n (row-major) or t (transposed); default nt",
    "batch": "the number of matrices; default 1",
    "op": "mm (default), bmm, symmetric, grouped, or as linear+bias+gelu, gated+silu, scaled+row",
}


def add_shape(parser: argparse.ArgumentParser, nargs: int | str = 1) -> None:
    parser.add_argument("shape", nargs=nargs, metavar="SHAPE", help="MxNxK")
    for name, meaning in _FIELDS.items():
        parser.add_argument(f"--{name}", help=meaning)


def add_many(parser: argparse.ArgumentParser) -> None:
    add_shape(parser, nargs="*")
    repeatable = partial(parser.add_argument, action="append", default=[])
    repeatable("--suite", metavar="NAME", help=f"{', '.join(shapes.suites())} or all")
    columns = "m, n, k and optionally dtype, layout, batch, op, suite, count"
    repeatable("--shapes", type=Path, metavar="FILE", help=f"CSV with columns {columns}")
    parser.add_argument("--dry-run", action="store_true", help="only list the problems")


def add_limits(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--budget",
        type=_seconds,
        default=math.inf,
        metavar="SECONDS",
        help="stop after this long; the costliest shapes come first",
    )
    parser.add_argument(
        "--lengths",
        type=_lengths,
        default=agenda.LENGTHS,
        metavar="N",
        help="how many lengths of each recorded layer to measure, or all; default %(default)s",
    )


def read_many(args: argparse.Namespace) -> list[Case]:
    given = given_fields(args)
    cases = [Case.parse_shape(shape, **given) for shape in args.shape]
    if given and args.suite and not (args.shape or args.shapes):
        raise ValueError(f"--{next(iter(given))} refines a SHAPE or a shapes file, not a suite")
    cases += [case for name in args.suite for case in shapes.suite(name)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cases += [case for path in args.shapes for case in shapes.read_shapes(path, **given)]
    for warning in caught:
        print(f"triton-gemm: warning: {warning.message}", file=sys.stderr)
    if not cases:
        raise ValueError(f"{args.command} needs a SHAPE (MxNxK), --suite NAME or --shapes FILE")
    return cases


def given_fields(args: argparse.Namespace) -> dict[str, str]:
    return {name: value for name in _FIELDS if (value := getattr(args, name)) is not None}


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, but got {text!r}")
    return seconds


def _lengths(text: str) -> float:
    if text != "all" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0 or all, but got {text!r}")
    return math.inf if text == "all" else int(text)
