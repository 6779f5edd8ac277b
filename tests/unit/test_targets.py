"""The script that records the suites: its targets and its resuming."""

import math

import pytest

from bench import enabled, epilogues, less_work, quantized_models, training
from bench.run import resume
from bench.targets import exit_status, programmes, targets
from triton_gemm.report.results import BASELINE, OURS, Entry, Result, Run, Trial
from triton_gemm.workloads import shapes


def run_with(ratios, **figures):
    results = [
        Result(case, [Entry(OURS, ratio is not None, 1e-3, ratio=ratio)])
        for case, ratio in zip(shapes.suite("large"), ratios, strict=True)
    ]
    return Run({"gpu": "test"}, timed=True, results=results, figures=figures)


def statuses(run):
    return {target.name: target.status for target in targets(run)}


def test_one_slow_shape_misses_its_target():
    found = statuses(run_with([1.05] * 11 + [0.97]))
    assert (found["large, geometric mean"], found["large, worst shape"]) == ("met", "MISSED")


def test_a_miss_does_not_end_as_a_crash_does():
    assert exit_status(targets(run_with([1.05] * 12))) == 0
    assert exit_status(targets(run_with([1.05] * 11 + [0.97]))) == 3


@pytest.mark.parametrize(
    ("benchmark_module", "figure", "right", "wrong"),
    [
        (enabled, "GPT-2, float32 training: difference", 1e-6, 1e-3),
        (epilogues, "mask, 4096x4096x4096: error", 1e-3, math.nan),
        (less_work, "one NaN: 512x512x512", 1.5, 0),
        (less_work, "complex, drawn: 2048x2048x2048", 3.5, 0),
        (quantized_models, "Decoding in int4, batch 1: logits", 0.01, 0.1),
        (training, "Llama-1B's gated MLP: gradient error", 0.7, 3),
    ],
)
def test_a_wrong_result_ends_as_a_crash_does(benchmark_module, figure, right, wrong):
    assert exit_status(benchmark_module.targets({figure: right})) == 0
    assert exit_status(benchmark_module.targets({figure: wrong})) == 1


def test_a_suite_with_a_wrong_result_meets_no_target():
    assert statuses(run_with([1.1] * 11 + [None]))["large, geometric mean"] == "not measured"


def test_the_float32_targets_hold_each_kind_and_need_only_what_is_tried():
    results = [
        Result(
            case,
            trials=[
                Trial(kind, route, True, 1e-7, ratio=2.9 if kind == "relu" else 4.0)
                for kind, routes in programme.items()
                for route in (BASELINE, *routes)
            ],
        )
        for case, programme in programmes().items()
    ]

    def unmet():
        found = statuses(Run({}, timed=True, results=results))
        names = [name for name in found if name.startswith(("fp32 ", "fp32:"))]
        return {name: found[name] for name in names if found[name] != "met"}

    assert unmet() == {"fp32 on normal, uniform, relu, geometric mean": "MISSED"}
    results[-1].trials[-1].right = False
    assert unmet()["fp32 on opposed scales, worst shape"] == "not measured"
    assert unmet()["fp32: inputs with an error past its limit"] == "MISSED"


def test_host_time_is_held_to_torchs():
    run = run_with([1.0] * 12, **{"host us, aligned, torch": 15.0, "host us, aligned, ours": 15.1})
    assert statuses(run)["host time, aligned: torch's over ours"] == "MISSED"


def test_only_a_run_in_the_same_environment_resumes(tmp_path):
    saved, path = run_with([1.0] * 12), tmp_path / "run.json"
    saved.save(path)
    assert resume(path, Run({"gpu": "test"}, timed=True)) == saved
    assert resume(path, Run({"gpu": "other"}, timed=True)).results == []
