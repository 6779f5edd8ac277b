"""The cost model, against timings from an H100 that it was not fitted to."""

from dataclasses import replace
from statistics import geometric_mean
from unittest import mock

import pytest

from bench import draws, survey
from tests.support import H100, legal_configs, problem
from triton_gemm import kernels
from triton_gemm.core.device import PRESETS
from triton_gemm.kernels.hopper.gluon.traits import _work_out, traits_of
from triton_gemm.tuning import cost_model, formula
from triton_gemm.tuning.features import Sizes
from triton_gemm.workloads import shapes


def test_the_choice_is_near_the_best_on_shapes_that_it_has_not_seen():
    scores = survey.scores("held-out")
    assert len(scores) == 100
    assert geometric_mean(scores) >= 0.96
    assert min(scores) >= 0.80


def test_the_choice_is_near_the_best_for_quantised_weights():
    """The fit has seen these shapes, so this shows only that its weights suit the formula."""
    scores = survey.scores("packed")
    assert len(scores) == 420
    assert geometric_mean(scores) >= 0.97
    assert min(scores) >= 0.80


def test_neither_the_fit_nor_the_table_has_seen_them():
    seen = [*draws.fitting_cases(), *shapes.suite("all")]
    sides = {(case.m, case.n, case.k) for case in seen}
    assert not [case for case in draws.held_out_cases() if (case.m, case.n, case.k) in sides]


def test_predictions_are_near_the_measured_times():
    ratios = [choice.predicted_us / choice.measured_us for choice in survey.choices("held-out")]
    assert geometric_mean(max(ratio, 1 / ratio) for ratio in ratios) < 1.15


@pytest.mark.parametrize("device", PRESETS.values(), ids=PRESETS)
def test_problems_of_one_kind_share_a_table_and_each_gets_its_legal_configs(device):
    for case in [*draws.held_out_cases(), *shapes.suite("batched")]:
        lowered = case.problem()
        ranked = list(cost_model.predictions(lowered, device))
        assert {config for config, _ in ranked} == set(legal_configs(lowered, device))
        assert all(0 < us < 1e7 for _, us in ranked)


@pytest.mark.parametrize("shape", ["1x1x1", f"{2**40}x{2**40}x{2**40}", f"1x1x{2**40}"])
def test_extreme_sizes_overflow_nothing(shape, recwarn):
    assert all(0 < us < float("inf") for _, us in cost_model.predictions(problem(shape), H100))
    assert not recwarn


@pytest.mark.parametrize(("k", "layout"), [(4096, "nt"), (1003, "nn"), (512, "tn")])
def test_a_ranking_does_not_depend_on_which_m_came_before(k, layout, monkeypatch):
    problems = [problem(f"{m}x776x{k}", layout=layout) for m in (40, 1, 7, 31, 129, 255, 3001)]
    in_turn = [list(cost_model.predictions(lowered, H100)) for lowered in problems]
    monkeypatch.setattr(cost_model, "_MAX_RANKINGS", 0)  # each is forgotten at the next
    cost_model._rankings.clear()
    assert [list(cost_model.predictions(lowered, H100)) for lowered in problems] == in_turn


@pytest.mark.parametrize("layout", ["nn", "tn"])
def test_rounding_m_up_keeps_the_cost_of_a_copy(layout):
    sizes = Sizes.of(problem("1001x8x1001", layout=layout))
    assert sizes.m == 1024
    assert sizes.copied_bytes == 2 * 2 * 1024 * (1024 if layout == "nn" else 1001)


def test_a_sweep_of_m_seldom_evaluates_the_formula():
    with mock.patch.object(formula, "estimate", wraps=formula.estimate) as estimate:
        for m in range(2, 4096, 13):
            next(cost_model.predictions(problem(f"{m}x1048x1064"), H100))
    assert 0 < estimate.call_count <= 12


def test_a_gluon_kernels_traits_depend_on_no_size():
    """So problems of one kind share it."""
    fused = [replace(case, m=case.m + 1, n=case.n - 8) for case in shapes.suite("fused")]
    for case in [*draws.held_out_cases(), *shapes.suite("fused"), *fused]:
        for family, (lowered, *_), _ in kernels.routes(case.problem(), H100):
            for config in family.space(lowered, H100)[::7] if family.name == "gluon" else ():
                assert traits_of(lowered, H100, config) == _work_out(lowered, H100, config)
