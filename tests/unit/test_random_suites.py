"""The suites of `bench.mixed`, which are drawn from a seed and never tuned."""

import pytest

from bench import draws, means, mixed
from bench.invented import invented_run
from triton_gemm.report.results import OURS, Entry
from triton_gemm.workloads import shapes


@pytest.mark.parametrize(("name", "count"), [("layers", 80), ("prefill", 64)])
def test_a_seed_gives_its_own_shapes_and_none_is_in_the_table(name, count):
    draw = mixed.SUITES[name].draw
    cases = list(draw(mixed.SEED))
    assert len(cases) == count
    assert cases == list(draw(mixed.SEED)) != list(draw(mixed.SEED + 1))
    tuned = {(x.m, x.n, x.k) for x in shapes.suite("all")}
    assert not tuned & {(x.m, x.n, x.k) for x in cases}


def test_prefill_has_eight_projections_at_ragged_lengths():
    cases = list(draws.prefill_cases(0))
    assert len({(x.n, x.k) for x in cases}) == 8
    assert all(64 <= x.m <= 3000 for x in cases)
    assert sum(x.m % 8 != 0 for x in cases) > len(cases) / 2


@pytest.mark.parametrize(
    ("ratios", "states"),
    [
        ([1.3, 0.95], ["met", "met"]),
        ([1.3, 0.92], ["met", "MISSED"]),
        ([1.1, 1.0], ["MISSED", "met"]),
        ([1.3, None], ["not measured", "not measured"]),
    ],
)
def test_targets(ratios, states):
    assert [x.status for x in mixed.targets(mixed.SUITES["layers"], ratios)] == states


@pytest.mark.parametrize(
    ("ratios", "states"),
    [
        ([0.89] * 3 + [2], ["met", "met"]),
        ([0.89] * 4, ["met", "MISSED"]),
        ([0.79], ["MISSED", "met"]),
    ],
)
def test_the_mixed_products_may_have_three_near_misses(ratios, states):
    assert [x.status for x in mixed.targets(mixed.SUITES["mixed"], ratios)] == states


def test_a_suite_with_a_wrong_result_has_no_mean():
    run = invented_run(24)
    whole = means.figures(run)
    spoilt = run.results[0]
    assert whole[f"{spoilt.case.suite}: worst"] <= whole[f"{spoilt.case.suite}: mean"]
    spoilt.entries[1] = Entry(OURS, False, None)
    assert means.figures(run) == {
        name: value for name, value in whole.items() if name.partition(":")[0] != spoilt.case.suite
    }
