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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from triton_gemm import runtime
from triton_gemm.cli.cases import add_limits, add_many, read_many
from triton_gemm.cli.progress import Progress
from triton_gemm.core.device import PRESETS, Device, current_gpu
from triton_gemm.core.problem import Problem
from triton_gemm.precompile import background
from triton_gemm.report import display
from triton_gemm.tuning import relevance, selection
from triton_gemm.tuning.search import Step, TuningError
from triton_gemm.tuning.store import Record, Records, Store, user_store
from triton_gemm.tuning.sweep import Sweep
from triton_gemm.tuning.workbench import TOO_LARGE, why_too_large
from triton_gemm.workloads.agenda import LENGTHS, Agenda, Row
from triton_gemm.workloads.case import Case
from triton_gemm.workloads.ranks import Rank

_STATUSES = ("tuned", "already tuned", "skipped", "failed")
_UNCHOSEN = "at other lengths"
_OVER_BUDGET = "left for lack of time"


class Limits(NamedTuple):
    deadline: float = math.inf  # a value of `time.monotonic`
    memory_bytes: float = math.inf
    gpu_lock: Path | None = None  # held by whichever process is measuring on this GPU
    rank: Rank = Rank()
    lengths: float = LENGTHS


class _OutOfTime(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_many(parser)
    parser.add_argument("--force", action="store_true", help="measure stored shapes again")
    add_limits(parser)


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
    limits = Limits(deadline, gpu.total_memory, lock, rank, args.lengths)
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

    agenda = agenda_for(rank, cases, device, limits.lengths)
    rows = agenda.rows[rank.number :: rank.world_size]
    unchosen = 0 if rank.number else len(agenda.everything) - len(agenda.rows)
    counts = Counter(dict.fromkeys(_STATUSES, 0) | {_UNCHOSEN: unchosen, _OVER_BUDGET: 0})
    tuner = _Tuner(device, sweep, store, force, limits)
    for done, row in enumerate(rows):
        progress = Progress(f"{who}[{done + 1}/{len(rows)}] {row.case}")
        tuner.compile_ahead(rows[done : done + background.LOOKAHEAD])
        status, detail = tuner.tune(row.case, progress)
        counts[status] += 1
        if detail:
            progress.finish(f"{status}: {detail}")
    print(f"{who}{_summary(counts)}\n", end="", flush=True)

    # torchrun kills the other ranks as soon as one exits with an error, so they end together.
    totals = rank.add_up(counts)
    if totals and rank.number == 0:
        print(f"all ranks: {_summary(totals)}", flush=True)
    if rank.number == 0 and any(case.count for case in cases):
        print(_coverage(agenda.everything, device, store.records()), flush=True)
    final = totals or counts
    all_skipped = 0 < final["skipped"] == sum(final.values()) - final[_UNCHOSEN]
    return int(final["failed"] > 0 or all_skipped)


def agenda_for(rank: Rank, cases: Sequence[Case], device: Device, lengths: float) -> Agenda:
    """Ranks must agree on it, whatever their GPUs. A record serves a shape in every suite."""
    device = PRESETS["h100"] if rank.world_size > 1 else device
    return Agenda.of([replace(case, suite="") for case in cases], device, lengths)


def _coverage(rows: Sequence[Row], device: Device, records: Records) -> str:
    def is_served(case: Case) -> bool:
        return next(selection.choices(case.problem(), device, records)).source == "store"

    served = [x for x in rows if not x.case.unsupported_on(device) and is_served(x.case)]
    return (
        f"The store serves {len(served):,} of {display.counted(len(rows), 'shape')}, which take "
        f"{display.part(sum(row.share for row in served))} of the estimated GPU time."
    ) + " The others run untuned; --lengths tunes more." * (len(served) < len(rows))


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

    def compile_ahead(self, rows: Sequence[Row]) -> None:
        if not self._is_late():
            problems = (row.case.problem() for row in rows if not self._why_skipped(row.case))
            new = (problem for problem in problems if not self._record_of(problem))
            background.compile_ahead(new, self.device, to_tune=True)

    def tune(self, case: Case, progress: Progress) -> tuple[str, str]:
        """Returns a status, and the detail to print beside it, if any."""
        if cause := self._why_skipped(case):
            return "skipped", cause
        if record := self._record_of(problem := case.problem()):
            return "already tuned", str(record.config)
        if self._is_late():
            return _OVER_BUDGET, ""
        try:
            with _exclusive_gpu(self.limits.gpu_lock, progress):
                return "tuned", self._measure(problem, progress)
        except _OutOfTime:
            return _OVER_BUDGET, "run it again to go on"
        except TuningError as error:
            return "skipped" if str(error).startswith(TOO_LARGE) else "failed", str(error)

    def _why_skipped(self, case: Case) -> str | None:
        memory_bytes = self.limits.memory_bytes
        return case.unsupported_on(self.device) or why_too_large(case.problem(), memory_bytes)

    def _record_of(self, problem: Problem) -> Record | None:
        for record in selection.legal_records(problem, self.device, self.store.records()):
            is_usable = record.m == problem.m and not (record.is_old or self.force)
            is_usable &= bool(record.release)  # 0.1 did not time torch
            if is_usable and not relevance.is_outdated(record, problem, self.device):
                return record
        return None

    def _measure(self, problem: Problem, progress: Progress) -> str:
        def announce(step: Step) -> None:
            if self._is_late():
                raise _OutOfTime
            progress.show(step)

        if self._is_late():
            raise _OutOfTime
        start = time.perf_counter()
        record, timed, rejected = self.sweep.tune(problem, announce)
        self.store.save(record)
        self.has_tuned = True
        versus = f", {record.torch_us / record.time_us:.2f}x torch" if record.torch_us else ""
        return (
            f"{record.config}, {record.time_us:.1f} us, "
            f"{problem.flops / record.time_us / 1e6:.1f} TFLOPS{versus} "
            f"(best of {timed} in {time.perf_counter() - start:.1f} s)"
            + "".join(f"\n  left out: {config} {cause}" for config, cause in rejected.items())
        )

    def _is_late(self) -> bool:
        """The first search may overrun, or reruns with a short budget would never get anywhere."""
        return self.has_tuned and time.monotonic() >= self.limits.deadline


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
