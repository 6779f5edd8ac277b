"""`triton-gemm store list`, `merge` and `prune`. They need no GPU."""

import argparse
import sys
from collections.abc import Sequence

from triton_gemm.core import files
from triton_gemm.report.text import table
from triton_gemm.tuning import upkeep
from triton_gemm.tuning.store import Record, Store, store_at, user_store

_HEADINGS = "gpu op shape dtype layout alignment batch config us triton date"
_DEFAULT = "default: the one in use"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    listing = add("list", "show the record that each problem uses")
    listing.add_argument("store", nargs="?", metavar="STORE", help=_DEFAULT)

    merging = add("merge", "add other stores' records to a store")
    merging.add_argument("sources", nargs="+", metavar="SOURCE", help="a store to read")
    merging.add_argument("--into", dest="store", metavar="STORE", help=_DEFAULT)

    pruning = add("prune", "remove the records that newer ones replace")
    pruning.add_argument("store", nargs="?", metavar="STORE", help=_DEFAULT)
    pruning.add_argument("--old", action="store_true", help="also those of other Triton releases")
    pruning.add_argument("--dry-run", action="store_true", help="only list what would go")


def run(args: argparse.Namespace) -> int:
    store = store_at(args.store) if args.store else user_store()
    if args.action == "merge":
        sources = [store_at(source).path for source in args.sources]
        try:
            added, present = upkeep.merge(sources, store)
        except OSError as error:
            raise ValueError(store.why_unwritable(error)) from None
        print(f"{added} lines added to {store.path}; {present} were there already")
    elif not args.store and not store.path.exists():
        print(f"0 records in {store.path}")
    elif args.action == "list":
        _list(_existing(store))
    else:
        _prune(_existing(store), old=args.old, dry_run=args.dry_run)
    return 0


def _existing(store: Store) -> Store:
    with files.reading(store.path, "the store "):
        return store


def _list(store: Store) -> None:
    records = store.records()
    current = records.current()
    _print_table(sorted(current, key=lambda record: (record.key, record.m)))
    others = len(records.all) - len(current)
    replaced = f", and {others} that they take the place of" if others else ""
    print(f"{len(current)} records in {store.path}{replaced}")
    for complaint in records.complaints:
        print(f"triton-gemm: warning: {complaint}", file=sys.stderr)


def _prune(store: Store, *, old: bool, dry_run: bool) -> None:
    removed, kept, backup = upkeep.prune(store, old=old, dry_run=dry_run)
    _print_table(removed)
    verb = "would be removed" if dry_run else "removed"
    print(f"{len(removed)} records {verb} from {store.path}, leaving {kept} lines")
    if backup:
        print(f"The store as it was is in {backup}")


def _print_table(records: Sequence[Record]) -> None:
    if records:
        print(table([_HEADINGS.split(), *map(_cells, records)]))


def _cells(record: Record) -> tuple[str, ...]:
    key = record.key
    widened = f"->{key.out_dtype}" if key.out_dtype != key.dtype else ""
    return (
        key.gpu,
        key.op,
        f"{record.m}x{key.n}x{key.k}",
        (key.precision if key.dtype == "fp32" else key.dtype) + widened,
        key.layout,
        ",".join(map(str, key.alignment)),
        "x".join(map(str, key.batch)) or "1",
        str(record.config),
        str(record.time_us),
        record.triton + (" (old)" if record.is_old else ""),
        record.date[:10],
    )
