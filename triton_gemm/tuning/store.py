"""The tuning store: one JSON record a line, which writers append (docs/reference/store.md).

Appending never rewrites a finished record, so a killed writer can spoil one line at most, and
lines that this release cannot read stay as they are.
"""

import errno
import fcntl
import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from triton_gemm.core import files
from triton_gemm.core.device import Device
from triton_gemm.core.problem import DTYPE_NAMES, Problem
from triton_gemm.kernels.config import Config
from triton_gemm.runtime import TRITON_VERSION
from triton_gemm.version import __version__

FORMAT_VERSION = 1
_FILE_NAME = "store.jsonl"
_INVARIANT = "+invariant"  # ends the op of a record that was tuned in that mode
_MOST_COMPLAINTS = 100_000  # reading stops here, since each takes time and memory
_SMALLEST_BUCKET = 16  # the fewest rows that a tile has


class Key(NamedTuple):
    """Everything that identifies a tuned problem, except M."""

    gpu: str
    op: str
    dtype: str
    out_dtype: str
    precision: str
    layout: str  # of a, b and out
    alignment: tuple[int, ...]  # of a, b and out
    batch: tuple[int, ...]
    n: int
    k: int

    @classmethod
    def of(cls, problem: Problem, device: Device) -> "Key":
        return cls(
            gpu=device.name,
            op=problem.op + _INVARIANT * bool(problem.split_length),
            dtype=problem.dtype_name,
            out_dtype=DTYPE_NAMES[problem.out.dtype],
            precision=problem.precision or "",
            layout="".join(operand.layout for operand in problem.operands),
            alignment=tuple(operand.alignment for operand in problem.operands),
            batch=problem.batch,
            n=problem.n,
            k=problem.k,
        )


@dataclass(frozen=True)
class Record:
    key: Key
    m: int
    config: Config
    time_us: float
    triton: str
    date: str  # ISO 8601 in UTC, so later sorts later
    timings: tuple[tuple[Config, float], ...] = ()  # microseconds, the fastest config first
    release: str = ""  # of this package; 0.1 did not say
    torch_us: float | None = None  # timed beside `time_us`

    @classmethod
    def measured(
        cls,
        problem: Problem,
        device: Device,
        config: Config,
        time_us: float,
        timings: Mapping[Config, float] | None = None,
        torch_us: float | None = None,
    ) -> "Record":
        now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        key = Key.of(problem, device)
        ranked = sorted((timings or {}).items(), key=lambda timing: timing[1])
        rounded = tuple((timed, round(us, 2)) for timed, us in ranked)
        origin = TRITON_VERSION, now, rounded, __version__
        torch_us = torch_us and round(torch_us, 2)
        return cls(key, problem.m, config, round(time_us, 2), *origin, torch_us)

    @property
    def is_old(self) -> bool:
        return self.triton != TRITON_VERSION

    def to_line(self) -> str:
        key = self.key._asdict()
        sizes = {"m": self.m, "n": key.pop("n"), "k": key.pop("k")}
        result = {"config": str(self.config), "time_us": self.time_us}
        origin = {"triton": self.triton, "date": self.date}
        fields = {"version": FORMAT_VERSION, **key, **sizes, **result, **origin}
        if self.release:
            fields["release"] = self.release
        if self.torch_us:
            fields["torch_us"] = self.torch_us
        if self.timings:
            fields["timings"] = {str(config): us for config, us in self.timings}
        return json.dumps(fields)

    @classmethod
    def from_line(cls, line: str) -> "Record":
        """Raises `ValueError` with the cause."""
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            raise ValueError("it is not JSON") from None
        if not isinstance(fields, dict):
            raise ValueError("it is not a JSON object")

        def field(name: str, *kinds: type) -> Any:
            value = fields.get(name)
            if type(value) not in kinds or (
                isinstance(value, list) and any(type(item) is not int for item in value)
            ):
                raise ValueError(f"its {name!r} is {value!r}")
            return tuple(value) if isinstance(value, list) else value

        if field("version", int) != FORMAT_VERSION:
            raise ValueError(
                f"it has format version {fields['version']}; this release reads {FORMAT_VERSION}"
            )
        kinds = {"alignment": list, "batch": list, "n": int, "k": int}
        return cls(
            Key(*(field(name, kinds.get(name, str)) for name in Key._fields)),
            field("m", int),
            Config.parse(field("config", str)),
            field("time_us", float, int),
            field("triton", str),
            field("date", str),
            _read_timings(fields.get("timings")),
            str(fields.get("release", "")),
            field("torch_us", float, int, type(None)),
        )


def _read_timings(timings: Any) -> tuple[tuple[Config, float], ...]:
    """Timings are optional, so a record stays usable if they cannot be read."""
    try:
        return tuple((Config.parse(config), float(us)) for config, us in timings.items())
    except (AttributeError, TypeError, ValueError, OverflowError):
        return ()


def bucket(m: int) -> int:
    """The power of two that M rounds up to."""
    return max(_SMALLEST_BUCKET, 1 << (m - 1).bit_length())


class Records:
    """An immutable view of a store, and what in it could not be read."""

    def __init__(self, records: Iterable[Record] = (), complaints: Iterable[str] = ()) -> None:
        self.all = tuple(records)
        self.complaints = tuple(complaints)
        self._by_bucket: dict[tuple[Key, int], list[Record]] = {}
        # Sort by content alone, so that the order of merged lines cannot matter.
        for record in sorted(
            self.all, key=lambda r: (not r.is_old, r.date, str(r.config)), reverse=True
        ):
            self._by_bucket.setdefault((record.key, bucket(record.m)), []).append(record)

    @classmethod
    def read(cls, path: Path) -> "Records":
        """Never raises: a call must not fail over its store."""
        try:
            with path.open("rb") as file:
                return cls.parse(files.read(file).decode("utf-8-sig", errors="replace"), path)
        except FileNotFoundError:
            return cls()
        except OSError as error:
            return cls(complaints=[f"{path} cannot be read: {error.strerror}"])
        except MemoryError:
            return cls(complaints=[f"{path} cannot be read: there is too little memory"])

    @classmethod
    def parse(cls, text: str, path: Path) -> "Records":
        records, complaints = [], []
        for number, line in enumerate(text.splitlines(), 1):
            if line.strip() and not line.lstrip().startswith("#"):
                try:
                    records.append(Record.from_line(line))
                except ValueError as error:
                    complaints.append(f"line {number} of {path} is skipped: {error}")
                if len(complaints) > _MOST_COMPLAINTS:
                    cause = f"over {_MOST_COMPLAINTS:,} of its lines are not records"
                    return cls(records, [f"{path} is read only up to line {number}: {cause}"])
        return cls(records, complaints)

    def current(self) -> list[Record]:
        """For each problem, the record that `near` puts first."""
        buckets = self._by_bucket.values()
        return list({(r.key, r.m): r for ranked in buckets for r in reversed(ranked)}.values())

    def near(self, key: Key, m: int) -> list[Record]:
        """The records in M's bucket: the nearest M first, then this Triton's, then the newest."""
        return sorted(self._by_bucket.get((key, bucket(m)), ()), key=lambda r: abs(r.m - m))

    def serving(self, problem: Problem, device: Device) -> list[Record]:
        """`near`, and then for a batch-invariant problem those tuned outside that mode."""
        key = Key.of(problem, device)
        found = self.near(key, problem.m)
        if problem.split_length:
            found += self.near(key._replace(op=problem.op), problem.m)
        return found


class Store:
    """A store file, reread whenever it has changed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._unsaved: list[Record] = []
        self._stamp: object = None
        self._records = Records()

    def records(self) -> Records:
        """The same object for as long as the content is the same."""
        with self._lock:
            stamp = (self._file_stamp(), len(self._unsaved))
            if stamp != self._stamp:
                saved = Records.read(self.path)
                self._records = Records((*saved.all, *self._unsaved), saved.complaints)
                self._stamp = stamp
            return self._records

    def save(self, record: Record) -> None:
        """Append the record. On `OSError` it still serves this process."""
        try:
            with self.locked() as file:
                append_lines(file, f"{record.to_line()}\n".encode())
        except OSError:
            with self._lock:
                self._unsaved.append(record)
            raise

    def why_unwritable(self, error: OSError) -> str:
        cause = f"cannot write to the store {self.path}: {error.strerror}"
        return f"{cause}; set TRITON_GEMM_STORE to another file"

    @contextmanager
    def locked(self) -> Iterator[BinaryIO]:
        """The file, made if need be and open for appending, with no other writer at work."""
        if not self.path.is_absolute():  # it starts with a `~` that could not be expanded
            raise OSError(errno.ENOENT, "there is no home folder")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # the kernel releases it if we are killed
            files.check_size(file)
            yield file

    def _file_stamp(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


def append_lines(file: BinaryIO, lines: bytes) -> None:
    """Append on a fresh line, even if a killed writer left the last one unfinished."""
    size = file.seek(0, os.SEEK_END)
    if lines and size and os.pread(file.fileno(), 1, size - 1) != b"\n":
        lines = b"\n" + lines
    if size + len(lines) > files.MAX_BYTES:  # a larger store could not be read at all
        raise OSError(errno.EFBIG, "it has reached its size limit; `triton-gemm store prune` helps")
    file.write(lines)


_stores: dict[str, Store] = {}


def user_store() -> Store:
    """The store that `TRITON_GEMM_STORE` names, or the one in the user's cache folder."""
    if named := os.environ.get("TRITON_GEMM_STORE"):
        return store_at(named)
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return store_at(os.path.join(cache, "triton_gemm", _FILE_NAME))


def store_at(name: str) -> Store:
    """The store in a file, or in a folder's `store.jsonl`."""
    path = os.path.expanduser(name)
    path = path if path.partition(os.sep)[0] == "~" else os.path.abspath(path)
    if name.endswith(os.sep) or os.path.isdir(path):
        path = os.path.join(path, _FILE_NAME)
    return _stores.get(path) or _stores.setdefault(path, Store(Path(path)))
