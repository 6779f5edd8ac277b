"""The script that records the suites: its targets and its resuming."""

from bench.run import resume
from bench.targets import targets
from triton_gemm.report import shapes
from triton_gemm.report.results import OURS, Entry, Result, Run


def run_with(ratios, **figures):
    results = [
        Result(case, [Entry(OURS, ratio is not None, 1e-3, ratio=ratio)])
        for case, ratio in zip(shapes.suite("large"), ratios, strict=True)
    ]
    return Run({"gpu": "test"}, timed=True, results=results, figures=figures)


def statuses(run):
    return {target.name: target.status for target in targets(run)}


def test_one_slow_shape_misses_its_target():
    found = statuses(run_with([1.01] * 11 + [0.94]))
    assert (found["large, geometric mean"], found["large, worst shape"]) == ("met", "MISSED")


def test_a_suite_with_a_wrong_result_meets_no_target():
    assert statuses(run_with([1.1] * 11 + [None]))["large, geometric mean"] == "not measured"


def test_host_time_is_held_to_torchs():
    run = run_with([1.0] * 12, **{"host us, aligned, torch": 15.0, "host us, aligned, ours": 15.1})
    assert statuses(run)["host time, aligned: torch's over ours"] == "MISSED"


def test_only_a_run_in_the_same_environment_resumes(tmp_path):
    saved, path = run_with([1.0] * 12), tmp_path / "run.json"
    saved.save(path)
    assert resume(path, Run({"gpu": "test"}, timed=True)) == saved
    assert resume(path, Run({"gpu": "other"}, timed=True)).results == []
