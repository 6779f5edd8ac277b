"""The `triton-gemm` command: its arguments. Each subcommand has a module of its own."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from triton_gemm.cli import bench, describe, tune
from triton_gemm.device import PRESETS
from triton_gemm.report import shapes
from triton_gemm.report.case import Case
from triton_gemm.version import __version__

_INTERRUPTED = 130
_BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args = _parse(argv)
    try:
        if args.command == "info":
            return describe.info()
        cases = _cases(args)
        if args.command == "explain":
            return describe.explain(cases[0], args.gpu)
        if args.dry_run:
            print(*cases, sep="\n", flush=True)
            return 0
        if args.command == "tune":
            return tune.run(cases, force=args.force)
        return bench.run(cases, args.out, argv, cuda=args.cuda, counters=args.counters)
    except BrokenPipeError:  # as after `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError) as error:
        print(f"triton-gemm: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        resume = " Run it again to resume." if args.command == "tune" else ""
        print(f"\nInterrupted. Finished shapes are saved.{resume}", file=sys.stderr)
        return _INTERRUPTED


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)  # argparse leaves the shapes that follow an option
    if args.command in ("tune", "bench") and not any(word.startswith("-") for word in rest):
        args.shape += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return args


def _cases(args: argparse.Namespace) -> list[Case]:
    fields = {name: getattr(args, name) for name in ("dtype", "layout", "batch", "op")}
    given = {name: value for name, value in fields.items() if value is not None}
    cases = [Case.parse_shape(shape, **given) for shape in args.shape]
    if args.command == "explain":
        return cases
    if given and args.suite and not (args.shape or args.shapes):
        raise ValueError(f"--{next(iter(given))} refines a SHAPE or a shapes file, not a suite")
    cases += [case for name in args.suite for case in shapes.suite(name)]
    cases += [case for path in args.shapes for case in shapes.read_shapes(path, **given)]
    if not cases:
        raise ValueError(f"{args.command} needs a SHAPE (MxNxK), --suite NAME or --shapes FILE")
    return cases


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="triton-gemm", description="Tune matrix products, and race them against torch."
    )
    parser.add_argument("--version", action="version", version=f"triton-gemm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, shape_count: str | int | None) -> argparse.ArgumentParser:
        # An abbreviation that works today could clash with a later flag.
        added = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if shape_count is not None:
            added.add_argument("shape", nargs=shape_count, metavar="SHAPE", help="MxNxK")
            added.add_argument("--dtype", help="fp16, bf16 (default), fp32, tf32 or fp64")
            added.add_argument(
                "--layout", help="a then b, each n (row-major) or t (transposed); default nt"
            )
            added.add_argument("--batch", help="the number of matrices; default 1")
            added.add_argument("--op", help="mm (default) or bmm")
        if shape_count == "*":
            added.add_argument(
                "--suite",
                action="append",
                default=[],
                metavar="NAME",
                help=f"{', '.join(shapes.suites())} or all",
            )
            added.add_argument(
                "--shapes",
                action="append",
                default=[],
                type=Path,
                metavar="FILE",
                help="CSV with columns m, n, k and optionally dtype, layout, batch, op, suite",
            )
            added.add_argument("--dry-run", action="store_true", help="only list the problems")
        return added

    command("tune", "measure configs and save the winners", "*").add_argument(
        "--force", action="store_true", help="measure again what the store already holds"
    )
    race = command("bench", "check results, then race against torch", "*")
    race.add_argument(
        "--out", type=Path, metavar="DIR", help="for results.json; default bench-results/TIME"
    )
    race.add_argument("--cuda", action="store_true", help="add the CUDA ladder to fp32 races")
    race.add_argument("--counters", action="store_true", help="add Nsight Compute's counters")
    command("explain", "show the config that a shape gets, and why", 1).add_argument(
        "--gpu", choices=PRESETS, type=str.lower, help="default: this machine's, or else h100"
    )
    command("info", "show the versions, the GPU and the store", None)
    return parser
