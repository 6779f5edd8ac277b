"""Every suite's mean and worst ratio, with short samples, for another GPU or another Triton."""

import argparse
import sys
from pathlib import Path

from bench import less_work, mixed, recording, untuned, weight_only
from triton_gemm.core.device import current_gpu
from triton_gemm.report import text
from triton_gemm.report.results import Run
from triton_gemm.report.summary import by_suite
from triton_gemm.tuning.timer import Pace
from triton_gemm.workloads import shapes

RECORDED_APART = weight_only.SUITE, *less_work.SUITES  # by benchmarks of their own
PACE = Pace(rounds=7, sample_ms=4, warm_ms=60)


def figures(run: Run) -> dict[str, float]:
    """A suite with a wrong or skipped shape has none."""
    found = {}
    for suite in by_suite(run):
        shapes_in_it = sum(result.case.suite == suite.name for result in run.results)
        if len(suite.comparisons) == shapes_in_it:
            found[f"{suite.name}: mean"] = round(suite.mean, 3)
            found[f"{suite.name}: worst"] = round(suite.comparisons[0].ratio, 3)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.means", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench-results/means.json"))
    args = parser.parse_args()
    if (device := current_gpu()) is None:
        parser.error("this needs a GPU")
    left_out = *mixed.REPEATING_SUITES, *RECORDED_APART
    cases = [case for case in shapes.suite("all") if case.suite not in left_out]
    cases += [case for name in mixed.MODEL_SUITES for case in mixed.SUITES[name].draw(mixed.SEED)]
    run, summary = (recording.new_run(device, seed=str(mixed.SEED)) for _ in range(2))
    with untuned.empty_store():
        run.results.extend(mixed.results(cases, device, PACE))
    summary.figures |= figures(run)
    summary.save(args.out)
    print(text.summary(run))
    return int(any(result.wrong for result in run.results))


if __name__ == "__main__":
    sys.exit(main())
