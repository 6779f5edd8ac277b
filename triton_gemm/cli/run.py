"""`triton-gemm run`: an unchanged Python program, under `tg.enable()`."""

import argparse
import atexit
import builtins
import contextlib
import importlib.machinery
import importlib.util
import multiprocessing
import os
import sys
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from triton_gemm import override
from triton_gemm.core.problem import PRECISIONS
from triton_gemm.override.tallies import summary
from triton_gemm.workloads.ranks import Rank
from triton_gemm.workloads.recording import record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--record FILE] [--precision NAME] (SCRIPT | -m MODULE) [ARG ...]"
    parser.add_argument("--record", metavar="FILE", help="also write its products to a shapes file")
    parser.add_argument("--precision", choices=PRECISIONS, help="of its float32 products")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    # Everything from the program's name on is the program's, even if it looks like our options.
    parser.add_argument("program", nargs=argparse.REMAINDER, help="its name and its arguments")
    parser.set_defaults(refuse=parser.error)


def run(args: argparse.Namespace) -> int:
    """The program's `SystemExit` passes through."""
    sys.argv = args.program[args.program[:1] == ["--"] :]
    if not sys.argv:
        args.refuse("name a script, or a module after -m")
    if cause := _why_not_found(sys.argv[0], is_module=args.is_module):
        args.refuse(cause)
    # The program goes on after its last line, until its threads and exit handlers have ended.
    ending = contextlib.ExitStack()
    atexit.register(ending.close)
    try:
        override.enable(precision=args.precision)
        if args.record:
            ending.enter_context(record(args.record))
    except (RuntimeError, OSError, ValueError) as error:
        args.refuse(str(error))
    ending.callback(_print_summary, os.getpid())
    vars(multiprocessing.current_process())["_config"][__name__] = _Inherited(args.precision)

    try:
        main = _module(sys.argv[0]) if args.is_module else _script(sys.argv[0])
        # `runpy` would put our `__main__` back, and the program's exit handlers could not pickle.
        sys.modules["__main__"] = main
        exec(_code_of(main), vars(main))
    except Exception as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # the program's alone
        frames = None if isinstance(error, SyntaxError) else frames
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _why_not_found(name: str, *, is_module: bool) -> str | None:
    """It sets the path as Python would, and runs none of the program, not even its package."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
    if not is_module:
        return None if os.path.isfile(name) else f"there is no script {name!r}"
    package = name.partition(".")[0]
    return None if package and importlib.util.find_spec(package) else f"there is no module {name!r}"


def _script(path: str) -> ModuleType:
    path = os.path.abspath(path)
    return _main(path, importlib.machinery.SourceFileLoader("__main__", path))


def _module(name: str) -> ModuleType:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(name := f"{name}.__main__")
    if not (spec and spec.origin):
        raise SystemExit(f"triton-gemm run: there is no module {name!r}")
    sys.argv[0] = spec.origin
    return _main(spec.origin, spec.loader, __spec__=spec, __package__=spec.parent)


def _main(path: str, loader: Any, **attributes: Any) -> ModuleType:
    main = ModuleType("__main__")
    vars(main).update(attributes, __file__=path, __loader__=loader, __builtins__=builtins)
    return main


def _code_of(main: Any) -> CodeType:
    if main.__spec__:
        return main.__loader__.get_code(main.__spec__.name)
    return main.__loader__.source_to_code(main.__loader__.get_data(main.__file__), main.__file__)


class _Inherited(NamedTuple):
    """`multiprocessing` pickles a process's settings for each child that it spawns."""

    precision: str | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _enable_in_a_child, tuple(self)


def _enable_in_a_child(precision: str | None) -> _Inherited:
    override.enable(precision=precision)
    atexit.register(lambda: _print_summary(os.getpid()) if summary().rows else None)
    return _Inherited(precision)


def _print_summary(process: int) -> None:
    if os.getpid() == process and Rank.current().number == 0:  # not in a forked child
        print(f"\n{summary()}", file=sys.stderr)
