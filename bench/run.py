"""Runs the suites with an empty tuning store, and prints each target beside its figure.

A run that was stopped resumes, if the code, the versions and the GPU are the same.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from bench import recording, untuned
from bench.figures import MEASUREMENTS
from bench.means import RECORDED_APART
from bench.targets import (
    CUBLASLT_SUITES,
    INDUCTOR_CASES,
    INVARIANT_CASES,
    LADDER_CASE,
    as_table,
    exit_status,
    none_wrong,
    programmes,
    targets,
)
from triton_gemm import modes, runtime
from triton_gemm.cli.bench import Additions, benchmark_all
from triton_gemm.core.call import Call
from triton_gemm.core.device import Device, current_gpu
from triton_gemm.report import contenders, text
from triton_gemm.report.contenders import Contender
from triton_gemm.report.results import CUBLASLT, INDUCTOR, INVARIANT, LADDER_SUITE, Run
from triton_gemm.workloads import shapes
from triton_gemm.workloads.agenda import Agenda
from triton_gemm.workloads.case import Case


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.run", description=__doc__)
    parser.add_argument(
        "--suite",
        action="append",
        choices=shapes.suites(),
        help="default: all but those with a benchmark of their own, with Inductor",
    )
    parser.add_argument(
        "--only-suites", action="store_true", help="leave out host, compiling and tuning times"
    )
    parser.add_argument("--out", type=Path, default=Path("bench-results/suites.json"))
    parser.add_argument("--show", type=Path, metavar="RESULTS", help="print a saved run; no GPU")
    args = parser.parse_args()
    try:
        if args.show:
            run = show(args.show)
        else:
            suites = args.suite or [x for x in shapes.suites() if x not in RECORDED_APART]
            run = measure(suites, args.out, inductor=not args.suite, figures=not args.only_suites)
    except ValueError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        print("\nInterrupted. Run it again to resume.", file=sys.stderr)
        return 130
    found = list(targets(run))
    print(f"\n{as_table(found)}")
    return 0 if args.show else exit_status([*found, none_wrong(x.wrong for x in run.results)])


def show(path: Path) -> Run:
    run = Run.load(path)
    print(f"Recorded on {run.date}: {text.heading(run)}")
    print(*(text.rows(result, timed=run.timed) for result in run.results), sep="\n")
    print(f"\n{text.summary(run)}")
    return run


def measure(suites: list[str], path: Path, *, inductor: bool, figures: bool) -> Run:
    device = current_gpu()
    if device is None or runtime.INTERPRETING:
        raise ValueError("this needs a GPU; --show bench/results/h100.json prints the recorded run")
    run = resume(path, recording.new_run(device))
    finished = {result.case for result in run.results}
    cases = [case for name in suites for case in shapes.suite(name)]
    with untuned.empty_store():
        left = [row for row in Agenda.of(cases, device).everything if row.case not in finished]
        untuned.compile_choices((row.problem for row in left if row.problem), device)
        additions = {case: _additions(case, inductor=inductor) for case in cases}
        benchmark_all(left, additions, device, run, path, line_up=_line_up)
        for prefix, measurement in MEASUREMENTS.items():
            if figures and not any(name.startswith(prefix) for name in run.figures):
                run.figures |= {name: round(value, 3) for name, value in measurement().items()}
                run.save(path)
    return run


def _additions(case: Case, *, inductor: bool) -> Additions:
    is_compiled = inductor and (case in INDUCTOR_CASES or case.suite == contenders.FUSED_SUITE)
    rivals = (INDUCTOR,) * is_compiled + (CUBLASLT,) * (case.suite in CUBLASLT_SUITES)
    return Additions(
        case.suite == LADDER_SUITE, case == LADDER_CASE, rivals, programmes().get(case)
    )


def _line_up(case: Case, calls: Sequence[Call], device: Device, *, cuda: bool) -> list[Contender]:
    """The usual contenders, and batch-invariant mode on the shapes that have a target for it."""
    found = contenders.line_up(case, calls, device, cuda=cuda)
    if case in INVARIANT_CASES:
        with modes.batch_invariant():
            found.append(contenders.ours(INVARIANT, calls, case.precision))
    return found


def resume(path: Path, fresh: Run) -> Run:
    if path.exists() and (saved := Run.load(path)).environment == fresh.environment:
        print(f"Resuming {path}, which has {len(saved.results)} results; delete it to start anew.")
        return saved
    return fresh


if __name__ == "__main__":
    sys.exit(main())
