"""Benchmark results as values and as versioned JSON (docs/reference/report.md gives the format)."""

import json
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from triton_gemm import runtime
from triton_gemm.core import files
from triton_gemm.core.device import Device
from triton_gemm.core.problem import PRECISIONS
from triton_gemm.report.decoding import Amount, Share, decode
from triton_gemm.version import __version__
from triton_gemm.workloads.case import Case

FORMAT = "triton-gemm-results"
# Each version added fields whose defaults say "not measured", so one decoder reads them all.
FORMAT_VERSION = 4
BASELINE = "torch"
OURS = "triton_gemm"
INVARIANT = "batch-invariant"  # our kernels in batch-invariant mode
INDUCTOR = "inductor"
CUBLASLT = "cublaslt"  # its fastest algorithm
# Those after the first run on request. The values are what a report calls them.
RIVALS = {BASELINE: "cuBLAS", INDUCTOR: "Inductor", CUBLASLT: "cuBLASLt"}
LADDER_SUITE = "ladder"
RUNG = "cuda "  # the prefix of each CUDA ladder kernel's name
TORCH_TF32 = "torch tf32"
# The ways to multiply float32, and what a report calls them. Ours are values of `precision`.
ROUTES = {BASELINE: "cuBLAS", TORCH_TF32: "cuBLAS TF32"} | {name: name for name in PRECISIONS}

_ENDING = b"\n ]\n}\n"


@dataclass
class Entry:
    """One contender on one case. The speeds are None if it was wrong, or nothing was timed."""

    name: str
    right: bool
    error: float | None  # in norm, against float64; None if not finite
    config: str | None = None
    source: str | None = None
    time_us: Amount | None = None
    tflops: Amount | None = None
    gb_per_s: Amount | None = None
    ratio: Amount | None = None  # the baseline's time over this one
    host_us: Amount | None = None
    spread: Amount | None = None  # the samples' interquartile range over their median
    counters: dict[str, float] = field(default_factory=dict)  # see counters.py

    @property
    def wrong(self) -> bool:
        """torch never counts as wrong: it is the baseline even where it breaks the error rule."""
        return not self.right and self.name != BASELINE


@dataclass
class Trial:
    """One float32 route on one kind of input. See accuracy.py."""

    kind: str
    route: str
    right: bool
    worst: float | None  # the largest element of |result - C| / (|A||B|); None if not finite
    config: str | None = None
    time_us: Amount | None = None
    ratio: Amount | None = None  # torch's float32 time over this one, on the same data

    @property
    def wrong(self) -> bool:
        return not self.right and self.route not in (BASELINE, TORCH_TF32)


@dataclass
class Sweep:
    """What the tuner measured for a case, at an earlier time."""

    source: str  # "store" or "table"
    triton: str
    timings: dict[str, Amount]  # microseconds for each config


@dataclass
class Nearby:
    """Rows of a recording that were not measured, estimated from a result at a nearby length."""

    rows: int
    calls: int
    share: Share
    their_us: Amount  # the mean for one call, as are the next two
    our_us: Amount
    enabled_us: Amount  # ours where `tg.enable()` takes the row, and otherwise theirs


@dataclass
class Result:
    case: Case
    entries: list[Entry] = field(default_factory=list)
    noise: Amount | None = None  # how far the baseline's ratio to itself was from 1
    skipped: str | None = None
    sweep: Sweep | None = None
    left_out: dict[str, str] = field(default_factory=dict)  # why a contender has no entry
    trials: list[Trial] = field(default_factory=list)
    why_left: str | None = None  # to torch, by `tg.enable()`; empty if that takes it
    share: Share | None = None  # of the recording's estimated time
    nearby: Nearby | None = None

    def entry(self, name: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.name == name), None)

    def timed(self, name: str) -> Entry | None:
        """The contender's entry, if it has a speed that may be shown."""
        return next((e for e in self.entries if e.name == name and e.time_us and not e.wrong), None)

    @property
    def ratio(self) -> float | None:
        return next((e.ratio for e in self.entries if e.name == OURS and e.right), None)

    @property
    def routes(self) -> list[str]:
        return [route for route in ROUTES if any(trial.route == route for trial in self.trials)]

    @property
    def wrong(self) -> bool:
        """Whether a kernel of this project was wrong."""
        ours = [entry for entry in self.entries if entry.name not in RIVALS]
        return any(entry.wrong for entry in ours) or any(trial.wrong for trial in self.trials)


@dataclass
class Ceilings:
    """The limits of the roofline, as ceilings.py measures them."""

    gb_per_s: Amount | None = None
    tflops: dict[str, Amount] = field(default_factory=dict)  # by `Case.dtype`


@dataclass
class Run:
    environment: dict[str, str]
    timed: bool
    date: str = field(default_factory=lambda: f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}")
    results: list[Result] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)  # of no one case, such as host time
    ceilings: Ceilings = field(default_factory=Ceilings)
    rows: int | None = None  # that were asked for; `results` may have fewer

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that an interruption never leaves half a file."""
        head = {"format": FORMAT, "version": FORMAT_VERSION, **vars(self)}
        del head["results"]  # they go last, one a line, so that `saving` can add to them
        opening = json.dumps(head, indent=1, default=asdict).removesuffix("\n}")
        lines = b",".join(map(_line, self.results))
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_bytes(f'{opening},\n "results": ['.encode() + lines + _ENDING)
        draft.replace(path)

    @contextmanager
    def saving(self, path: Path) -> Iterator[Callable[[Result], None]]:
        """Save, and give a function that adds a result to the run and to the file.

        Each result is one short write over the closing brackets, so the file stays valid JSON.
        """
        self.save(path)
        with path.open("r+b", buffering=0) as file:

            def add(result: Result) -> None:
                addition = (b"," if self.results else b"") + _line(result) + _ENDING
                place = file.seek(-len(_ENDING), os.SEEK_END)
                if place + len(addition) > files.MAX_BYTES:
                    raise OSError(f"{path} has reached its size limit; bench fewer shapes at once")
                if file.write(addition) != len(addition):
                    os.pwrite(file.fileno(), _ENDING, place)
                    file.truncate(place + len(_ENDING))
                    raise OSError(f"there is no room for more results in {path}")
                self.results.append(result)

            yield add

    @classmethod
    def load(cls, path: Path) -> "Run":
        """Raises `ValueError` with the cause."""
        try:
            with path.open("rb") as file:
                document = json.loads(files.read(file).decode("utf-8-sig"))
            if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
                raise ValueError(f"its format is not {FORMAT}")
            if (version := document.pop("version", None)) not in range(1, FORMAT_VERSION + 1):
                raise ValueError(
                    f"it is version {version!r}; this release reads 1 to {FORMAT_VERSION}"
                )
            if "results" not in document:
                raise ValueError("it lacks 'results'")
            run = decode(cls, {"date": "an unknown date"} | document)
            return _with_precisions(run) if version < 4 else run
        except OSError as error:
            cause = error.strerror
        except MemoryError:
            cause = "there is too little memory"
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            cause = f"it is not JSON ({error})"
        except ValueError as error:
            cause = str(error)
        raise ValueError(f"cannot read results from {path}: {cause}")


def _with_precisions(run: Run) -> Run:
    """Before version 4, a shape that ran as "ieee" beside the CUDA ladder was saved as fp32."""
    for result in run.results:
        has_rungs = any(entry.name.startswith(RUNG) for entry in result.entries)
        if result.case.dtype == "fp32" and (has_rungs or result.case.suite == LADDER_SUITE):
            result.case = replace(result.case, dtype="ieee")
            if peak := run.ceilings.tflops.get("fp32"):
                run.ceilings.tflops["ieee"] = peak
    return run


def _line(result: Result) -> bytes:
    return f"\n  {json.dumps(asdict(result, dict_factory=_stored))}".encode()


def environment(device: Device | None) -> dict[str, str]:
    return {
        "gpu": "none" if device is None else device.name,
        "triton_gemm": __version__,
        "torch": str(torch.__version__),
        "triton": runtime.TRITON_VERSION,
        "cuda": torch.version.cuda or "none",
        "python": platform.python_version(),
        "launcher": runtime.launcher_name(),
    }


def _stored(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """A case's variants are for `precompile`, and none of them is measured."""
    return {name: value for name, value in fields if name != "variants"}
