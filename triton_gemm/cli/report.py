"""`triton-gemm report`. It needs no GPU."""

import argparse
import sys
from pathlib import Path

from triton_gemm.core.files import printable
from triton_gemm.report import text
from triton_gemm.report.changes import Changes
from triton_gemm.report.results import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, metavar="RESULTS.json", help="as bench saves it")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: beside RESULTS.json")
    parser.add_argument(
        "--against", type=Path, metavar="OLD.json", help="show the changes since an earlier run"
    )


def run(args: argparse.Namespace) -> int:
    record = Run.load(args.results)
    changes = Changes.between(Run.load(args.against), record) if args.against else None
    origin = f"{record.environment.get('gpu', 'an unknown GPU')}, {record.date}"
    print(printable(f"A recorded run, not measured now: {origin}"))
    print(text.summary(record))
    if changes:
        print(f"\n{text.changes(changes)}")
    return 0 if write(record, args.out or args.results.parent, changes) else 1


def write(record: Run, folder: Path, changes: Changes | None = None) -> bool:
    """False if a library is missing, as it may be in a checkout that was never installed."""
    try:
        from triton_gemm.report.render import write_report  # other commands need no matplotlib
    except ModuleNotFoundError as error:
        print(f"The report is left out: it needs matplotlib and jinja2 ({error}).", file=sys.stderr)
        return False
    for path in write_report(record, folder, changes):
        print(f"Saved {path}")
    return True
