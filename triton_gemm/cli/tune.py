"""`triton-gemm tune`."""

import argparse
import sys
import time
from collections.abc import Sequence

import torch

from triton_gemm import runtime
from triton_gemm.cli.cases import add_many, dry_run, read_many
from triton_gemm.device import Device, current_gpu
from triton_gemm.report.case import Case
from triton_gemm.tuning import selection
from triton_gemm.tuning.search import Step, TuningError
from triton_gemm.tuning.store import Store, user_store
from triton_gemm.tuning.sweep import Sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_many(parser)
    parser.add_argument(
        "--force", action="store_true", help="measure again what the store already holds"
    )


def run(args: argparse.Namespace) -> int:
    cases = read_many(args)
    if args.dry_run:
        return dry_run(cases)
    device = None if runtime.INTERPRETING else current_gpu()
    if device is None:
        raise ValueError(
            "tune needs an NVIDIA GPU of sm_80 or later, with TRITON_INTERPRET unset; "
            "--dry-run, explain and bench work without one"
        )
    with Sweep(device, torch.device("cuda", torch.cuda.current_device())) as sweep:
        return tune_all(cases, device, sweep, user_store(), force=args.force)


def tune_all(
    cases: Sequence[Case], device: Device, sweep: Sweep, store: Store, *, force: bool
) -> int:
    """Each winner is saved at once and saved shapes are passed over, so a rerun resumes."""
    try:
        store.check_writable()
    except OSError as error:
        cause = f"cannot write to the store {store.path}: {error.strerror}"
        raise ValueError(f"{cause}; set TRITON_GEMM_STORE to another file") from None
    print(f"Tuning on {device.name} into {store.path}", flush=True)

    counts = dict.fromkeys(("tuned", "already tuned", "skipped", "failed"), 0)
    for number, case in enumerate(cases, 1):
        progress = _Progress(f"[{number}/{len(cases)}] {case}")
        status, detail = _tune_one(case, device, sweep, store, progress, force=force)
        counts[status] += 1
        progress.finish(f"{status}: {detail}")
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    return int(counts["failed"] > 0 or counts["skipped"] == len(cases))


def _tune_one(
    case: Case, device: Device, sweep: Sweep, store: Store, progress: "_Progress", *, force: bool
) -> tuple[str, str]:
    if case.unsupported:
        return "skipped", case.unsupported
    problem = case.problem()
    for record in selection.legal_records(problem, device, store.records()):
        if record.m == problem.m and not record.is_old and not force:
            return "already tuned", str(record.config)
    start = time.perf_counter()
    try:
        record, timed, rejected = sweep.tune(problem, progress.show)
    except TuningError as error:
        return "failed", str(error)
    store.save(record)
    return "tuned", (
        f"{record.config}, {record.time_us:.1f} us, "
        f"{problem.flops / record.time_us / 1e6:.1f} TFLOPS "
        f"(best of {timed} in {time.perf_counter() - start:.1f} s)"
        + "".join(f"\n  left out: {config} {cause}" for config, cause in rejected.items())
    )


class _Progress:
    """One line that updates in a terminal; in a log, a line for each stage."""

    _ERASE_LINE = "\r\x1b[K"

    def __init__(self, label: str) -> None:
        self._label, self._stage = label, ""

    def show(self, step: Step) -> None:
        if sys.stderr.isatty():
            text = f"{self._ERASE_LINE}{self._label} {step.stage} {step.done}/{step.total}"
            print(text, end="", file=sys.stderr, flush=True)
        elif step.stage != self._stage:
            print(f"{self._label} {step.stage}", file=sys.stderr, flush=True)
        self._stage = step.stage

    def finish(self, text: str) -> None:
        if sys.stderr.isatty():
            print(self._ERASE_LINE, end="", file=sys.stderr, flush=True)
        print(f"{self._label} {text}", flush=True)
