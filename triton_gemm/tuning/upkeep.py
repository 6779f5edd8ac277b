"""Merging and pruning stores. Both work on raw lines, so what they do not understand survives."""

import codecs
import contextlib
import fcntl
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from triton_gemm import kernels
from triton_gemm.core import files
from triton_gemm.tuning.store import Record, Store, append_lines


class Pruned(NamedTuple):
    removed: list[Record]
    kept_lines: int
    backup: Path | None


def merge(sources: Sequence[Path], store: Store) -> tuple[int, int]:
    """Append the lines that the store lacks. Returns the counts of new and of existing lines."""
    offered: dict[bytes, None] = {}
    for source in sources:
        offered |= dict.fromkeys(_store_lines(_read(source), source))
    with store.locked() as file:
        file.seek(0)
        present = set(_store_lines(file.read(), store.path))
        new = [line for line in offered if line not in present]
        append_lines(file, b"".join(line + b"\n" for line in new))
    return len(new), len(offered) - len(new)


def prune(store: Store, *, old: bool, dry_run: bool) -> Pruned:
    """Remove each record that a newer one replaces and, with `old`, those of other Tritons."""
    if dry_run:
        kept, removed = _sort_out(_read(store.path), old=old)
        return Pruned(removed, len(kept), None)
    with store.locked() as file:
        file.seek(0)
        content = file.read()
        kept, removed = _sort_out(content, old=old)
        if not removed:
            return Pruned(removed, len(kept), None)
        # A writer may be waiting for this file's lock, and would lose its record if a new file
        # took the name. So it is rewritten in place, and a copy guards against a crash.
        backup = store.path.with_name(f"{store.path.name}.bak")
        with backup.open("wb") as copy:
            copy.write(content)
            copy.flush()
            os.fsync(copy.fileno())
        # SMB shares refuse a second descriptor while the lock is held, so turn off O_APPEND here.
        fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) & ~os.O_APPEND)
        file.seek(0)
        file.writelines(kept)
        file.truncate()
    return Pruned(removed, len(kept), backup)


def _read(path: Path) -> bytes:
    with files.reading(path, "the store ") as file:
        return files.read(file)


def _store_lines(content: bytes, path: Path) -> list[bytes]:
    lines = [line for line in content.removeprefix(codecs.BOM_UTF8).splitlines() if line.strip()]
    data = [line for line in lines if not line.lstrip().startswith(b"#")]
    if data and not any(line.startswith(b'{"') or _understood(line) for line in data):
        raise ValueError(f"{path} is not a store: none of its lines is a record")
    return lines


def _sort_out(content: bytes, *, old: bool) -> tuple[list[bytes], list[Record]]:
    """The lines that stay, and the records that go."""
    lines = content.splitlines(keepends=True)
    records = {place: record for place, line in enumerate(lines) if (record := _understood(line))}
    by_age = sorted(records.items(), key=lambda item: (item[1].date, str(item[1].config)))
    newest = {(r.key, r.m, r.triton): place for place, r in by_age if not (old and r.is_old)}
    going = records.keys() - newest.values()
    kept = [line for place, line in enumerate(lines) if place not in going]
    return kept, [records[place] for place in sorted(going)]


def _understood(line: bytes) -> Record | None:
    """The line's record, if this release knows all its fields and its kernel.

    Otherwise a later release may have written it, for a product that only looks the same here.
    """
    with contextlib.suppress(ValueError):
        text = line.decode("utf-8-sig")
        record = Record.from_line(text)
        known = json.loads(text).keys() <= json.loads(record.to_line()).keys()
        if known and record.config.kernel in kernels.FAMILIES:
            return record
    return None
