"""The `triton-gemm` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence

from triton_gemm.cli import bench, cases, explain, info, precompile, report, run, store, tune
from triton_gemm.version import __version__

_COMMANDS = {
    "run": (run, "run a Python program under tg.enable(), and print the summary"),
    "tune": (tune, "measure configs and save the winners"),
    "bench": (bench, "check results, then benchmark against torch"),
    "report": (report, "rebuild a report from saved results; needs no GPU"),
    "explain": (explain, "show the config that a shape gets, and why"),
    "store": (store, "list, merge or prune tuning stores"),
    "precompile": (precompile, "build the shapes' kernels ahead of their first call"),
    "info": (info, "show the versions, the GPU and the store"),
}
_AFTER_INTERRUPT = {
    "tune": " Finished shapes are saved. Run it again to resume.",
    "bench": " Finished shapes are saved.",
}
_INTERRUPTED = 130
_BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(sys.argv[1:] if argv is None else argv)
    if args.command == "run":  # the program's errors are its own
        return args.run(args)
    try:
        if "shapes" in args and args.dry_run:
            print(*cases.read_many(args), sep="\n", flush=True)
            return 0
        return args.run(args)
    except BrokenPipeError:  # as after `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError) as error:
        print(f"triton-gemm: {error}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        print(f"\nInterrupted.{_AFTER_INTERRUPT.get(args.command, '')}", file=sys.stderr)
        return _INTERRUPTED


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="triton-gemm", description="Tune matrix products, and benchmark them against torch."
    )
    parser.add_argument("--version", action="version", version=f"triton-gemm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        # An abbreviation that works today could clash with a later flag.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=module.run, argv=argv)
        module.add_arguments(command)

    args, rest = parser.parse_known_args(argv)  # `rest` has any shapes that follow an option
    if "shapes" in args and not any(word.startswith("-") for word in rest):
        args.shape += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return args
