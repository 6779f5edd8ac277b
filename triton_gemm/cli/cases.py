"""The arguments that name products, which several subcommands share."""

import argparse
import sys
import warnings
from pathlib import Path

from triton_gemm.workloads import shapes
from triton_gemm.workloads.case import Case


def add_one(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", nargs=1, metavar="SHAPE", help="MxNxK")
    _add_fields(parser)


def add_many(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", nargs="*", metavar="SHAPE", help="MxNxK")
    _add_fields(parser)
    parser.add_argument(
        "--suite",
        action="append",
        default=[],
        metavar="NAME",
        help=f"{', '.join(shapes.suites())} or all",
    )
    parser.add_argument(
        "--shapes",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="CSV with columns m, n, k and optionally dtype, layout, batch, op, suite, count",
    )
    parser.add_argument("--dry-run", action="store_true", help="only list the problems")


def read_one(args: argparse.Namespace) -> Case:
    return Case.parse_shape(args.shape[0], **_given_fields(args))


def read_many(args: argparse.Namespace) -> list[Case]:
    given = _given_fields(args)
    cases = [Case.parse_shape(shape, **given) for shape in args.shape]
    if given and args.suite and not (args.shape or args.shapes):
        raise ValueError(f"--{next(iter(given))} refines a SHAPE or a shapes file, not a suite")
    cases += [case for name in args.suite for case in shapes.suite(name)]
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always")
        cases += [case for path in args.shapes for case in shapes.read_shapes(path, **given)]
    for doubt in doubts:
        print(f"triton-gemm: warning: {doubt.message}", file=sys.stderr)
    if not cases:
        raise ValueError(f"{args.command} needs a SHAPE (MxNxK), --suite NAME or --shapes FILE")
    return cases


def _add_fields(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", help="fp16, bf16 (default), fp32, tf32, ieee, fp64, e4m3, e5m2 or int8"
    )
    parser.add_argument(
        "--layout", help="a then b, each n (row-major) or t (transposed); default nt"
    )
    parser.add_argument("--batch", help="the number of matrices; default 1")
    parser.add_argument(
        "--op",
        help="mm (default), bmm, grouped, or such as linear+bias+gelu, gated+silu and scaled+row",
    )


def _given_fields(args: argparse.Namespace) -> dict[str, str]:
    fields = {name: getattr(args, name) for name in ("dtype", "layout", "batch", "op")}
    return {name: value for name, value in fields.items() if value is not None}
