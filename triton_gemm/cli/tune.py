"""`triton-gemm tune`."""

import argparse
import fcntl
import math
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from triton_gemm import runtime
from triton_gemm.cli import agenda
from triton_gemm.cli.cases import add_many, read_many
from triton_gemm.cli.progress import Progress
from triton_gemm.core.device import Device, current_gpu
from triton_gemm.core.problem import Problem
from triton_gemm.tuning import relevance, selection
from triton_gemm.tuning.search import Step, TuningError
from triton_gemm.tuning.store import Store, user_store
from triton_gemm.tuning.sweep import Sweep
from triton_gemm.workloads.case import Case
from triton_gemm.workloads.ranks import Rank

_STATUSES = ("tuned", "already tuned", "skipped", "failed")
_SERVED = "served by a nearby M"
_OVER_BUDGET = "left for lack of time"
_TOO_LARGE = "it does not fit the GPU"  # the start of the sweep's out-of-memory message


class Limits(NamedTuple):
    deadline: float = math.inf  # a value of `time.monotonic`
    memory_bytes: float = math.inf
    gpu_lock: Path | None = None  # held by whichever process is measuring on this GPU
    rank: Rank = Rank()


class _OutOfTime(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_many(parser)
    parser.add_argument("--force", action="store_true", help="measure stored shapes again")
    parser.add_argument(
        "--budget",
        type=_seconds,
        default=math.inf,
        metavar="SECONDS",
        help="stop after this long; the costliest shapes come first",
    )


def run(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + args.budget
    cases = read_many(args)
    rank = Rank.current()
    if rank.local is None:  # a scheduler may set RANK for a job in which this command runs once
        rank = Rank()
    elif torch.cuda.is_available():
        torch.cuda.set_device(rank.local % torch.cuda.device_count())
    device = None if runtime.INTERPRETING else current_gpu()
    if device is None:
        raise ValueError(
            "tune needs an NVIDIA GPU of sm_80 or later, with TRITON_INTERPRET unset; "
            "--dry-run, explain and bench work without one"
        )
    where = torch.device("cuda", torch.cuda.current_device())
    gpu = torch.cuda.get_device_properties(where)
    lock = Path(tempfile.gettempdir(), f"triton-gemm-{os.getuid()}-{gpu.uuid}.lock")
    limits = Limits(deadline, gpu.total_memory, lock, rank)
    with Sweep(device, where) as sweep:
        return tune_all(cases, device, sweep, user_store(), force=args.force, limits=limits)


def tune_all(
    cases: Sequence[Case],
    device: Device,
    sweep: Sweep,
    store: Store,
    *,
    force: bool,
    limits: Limits | None = None,
) -> int:
    """Save each winner at once and skip the shapes already saved, so that a rerun resumes."""
    limits = limits or Limits()
    rank = limits.rank
    try:
        with store.locked():  # fail now, not after the first search
            pass
    except OSError as error:
        raise ValueError(store.why_unwritable(error)) from None
    who = f"rank {rank.number} of {rank.world_size}: " if rank.world_size > 1 else ""
    print(f"{who}Tuning on {device.name} into {store.path}\n", end="", flush=True)

    jobs, served, unsupported = agenda.plan(cases, device, rank)
    counts = Counter(dict.fromkeys(_STATUSES, 0) | {_SERVED: served, _OVER_BUDGET: 0})
    for case in unsupported:
        counts["skipped"] += 1
        Progress(f"{who}{case}").finish(f"skipped: {case.unsupported_on(device)}")
    tuner = _Tuner(device, sweep, store, force, limits)
    for number, job in enumerate(jobs, 1):
        progress = Progress(f"{who}[{number}/{len(jobs)}] {job.case}")
        status, detail = tuner.tune(job.problem, progress)
        counts[status] += 1
        if detail:
            progress.finish(f"{status}: {detail}")
    print(f"{who}{_summary(counts)}\n", end="", flush=True)

    # torchrun kills the other ranks as soon as one exits with an error, so they end together.
    totals = rank.add_up(counts)
    if totals and rank.number == 0:
        print(f"all ranks: {_summary(totals)}", flush=True)
    final = totals or counts
    all_skipped = 0 < final["skipped"] == sum(final.values()) - final[_SERVED]
    return int(final["failed"] > 0 or all_skipped)


def _summary(counts: dict[str, int]) -> str:
    return ", ".join(f"{n} {status}" for status, n in counts.items() if n or status in _STATUSES)


@dataclass
class _Tuner:
    device: Device
    sweep: Sweep
    store: Store
    force: bool
    limits: Limits
    has_tuned: bool = False

    def tune(self, problem: Problem, progress: Progress) -> tuple[str, str]:
        """Returns a status, and the detail to print beside it, if any."""
        for record in selection.legal_records(problem, self.device, self.store.records()):
            is_usable = record.m == problem.m and not (record.is_old or self.force)
            is_usable &= bool(record.release)  # 0.1 did not time torch
            if is_usable and not relevance.is_outdated(record, problem, self.device):
                return "already tuned", str(record.config)
        needed = sum(spec.span_bytes for spec in problem.specs())
        if needed > self.limits.memory_bytes:
            return "skipped", f"{_TOO_LARGE}: its tensors take {needed / 2**30:,.0f} GiB"
        if self._is_late():
            return _OVER_BUDGET, ""
        try:
            with _exclusive_gpu(self.limits.gpu_lock, progress):
                return "tuned", self._measure(problem, progress)
        except _OutOfTime:
            return _OVER_BUDGET, "run it again to go on"
        except TuningError as error:
            return "skipped" if str(error).startswith(_TOO_LARGE) else "failed", str(error)

    def _measure(self, problem: Problem, progress: Progress) -> str:
        def announce(step: Step) -> None:
            # The first search may overrun, or reruns with a short budget would never get anywhere.
            if self.has_tuned and self._is_late():
                raise _OutOfTime
            progress.show(step)

        if self._is_late():
            raise _OutOfTime
        start = time.perf_counter()
        record, timed, rejected = self.sweep.tune(problem, announce)
        self.store.save(record)
        self.has_tuned = True
        return (
            f"{record.config}, {record.time_us:.1f} us, "
            f"{problem.flops / record.time_us / 1e6:.1f} TFLOPS "
            f"(best of {timed} in {time.perf_counter() - start:.1f} s)"
            + "".join(f"\n  left out: {config} {cause}" for config, cause in rejected.items())
        )

    def _is_late(self) -> bool:
        return time.monotonic() >= self.limits.deadline


@contextmanager
def _exclusive_gpu(lock: Path | None, progress: Progress) -> Iterator[None]:
    """Processes that share a GPU take turns, or each would time the other's kernels."""
    if lock is None:
        yield
        return
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress.show(Step("waiting for another tuner on this GPU", 0, 1))
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, but got {text!r}")
    return seconds
