"""Benchmark results as values and as versioned JSON (docs/performance.md gives the format)."""

import json
import os
import platform
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path

import torch

from triton_gemm import runtime
from triton_gemm.device import Device
from triton_gemm.report.case import Case
from triton_gemm.version import __version__

FORMAT = "triton-gemm-results"
FORMAT_VERSION = 1
BASELINE = "torch"
OURS = "triton_gemm"


@dataclass
class Entry:
    """One contender on one case. The speeds are None if it was wrong, or nothing was timed."""

    name: str
    right: bool
    error: float | None  # in norm, against float64; None if not finite
    config: str | None = None
    source: str | None = None
    time_us: float | None = None
    tflops: float | None = None
    gb_per_s: float | None = None
    ratio: float | None = None  # the baseline's time over this one
    host_us: float | None = None
    spread: float | None = None  # the samples' interquartile range over their median
    counters: dict[str, float] = field(default_factory=dict)  # see counters.py


@dataclass
class Result:
    case: Case
    entries: list[Entry] = field(default_factory=list)
    noise: float | None = None  # how far the baseline's ratio to itself was from 1
    skipped: str | None = None

    @property
    def ratio(self) -> float | None:
        return next((entry.ratio for entry in self.entries if entry.name == OURS), None)

    @property
    def wrong(self) -> bool:
        return any(not entry.right for entry in self.entries if entry.name != BASELINE)


@dataclass
class Run:
    environment: dict[str, str]
    timed: bool
    date: str = field(default_factory=lambda: f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}")
    results: list[Result] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)  # measurements of no one case

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that an interruption leaves the last whole one."""
        document = {"format": FORMAT, "version": FORMAT_VERSION, **asdict(self)}
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        draft.write_text(json.dumps(document, indent=1) + "\n")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            document = json.loads(path.read_text(encoding="utf-8-sig"))
            if document.pop("format") != FORMAT:
                raise ValueError(f"its format is not {FORMAT}")
            if (version := document.pop("version")) != FORMAT_VERSION:
                raise ValueError(f"it is version {version}; this release reads {FORMAT_VERSION}")
            results = [
                Result(Case(**r.pop("case")), [Entry(**e) for e in r.pop("entries")], **r)
                for r in document.pop("results")
            ]
            return cls(results=results, **document)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"cannot read results from {path}: {error}") from None

    def ratios(self, suite: str) -> list[float]:
        return [r.ratio for r in self.results if r.case.suite == suite and r.ratio is not None]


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
